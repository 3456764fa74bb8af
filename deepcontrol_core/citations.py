"""An answer's citations, and the answer that says that the documents have none."""

import re
from collections.abc import Sequence

from deepcontrol_core.records import Question, Shown, Trajectory
from deepcontrol_core.scores import contains_answer, normalize

NO_ANSWER = "Not in the documents"
# A space must come first, so that the answer `sys.argv[1]` keeps its index.
_CITATIONS = re.compile(r"(?<=\S)\s(?:[ ,]{0,2}\[\d{1,4}(?:, ?\d{1,4}){0,9}\]){1,10}\.?$")


def split_citations(answer: str) -> tuple[str, tuple[int, ...]]:
    """Splits `Paris [2][3]` into the answer and its ids."""
    if not (found := _CITATIONS.search(answer)):
        return answer, ()
    return answer[: found.start()], tuple(dict.fromkeys(map(int, re.findall(r"\d+", found[0]))))


def with_citations(answer: str, ids: Sequence[int]) -> str:
    return f"{answer} {''.join(f'[{number}]' for number in ids)}".rstrip()


def abstains(answer: str | None) -> bool:
    return normalize(answer or "") == normalize(NO_ANSWER)


def is_unanswerable(answers: Sequence[str]) -> bool:
    """Whether a question's gold answers say that the right reply is to abstain."""
    return any(map(abstains, answers))


def cited(trajectory: Trajectory) -> dict[int, list[Shown]]:
    """Returns what was shown under each id that the answer cites: the hit, and its expansions."""
    shown = trajectory.shown
    ids = trajectory.turns[-1].ids if trajectory.answer else ()
    return {number: [item for item in shown if number in (item.number, item.parent)] for number in ids}


def supports(item: Shown, question: Question) -> bool:
    """Whether a text is a labelled supporting passage, or holds a gold answer."""
    return item.corpus_id in question.supporting_ids or contains_answer(
        f"{item.title} {item.text}", question.golden_answers
    )


def citation_precision(trajectory: Trajectory) -> float | None:
    """Returns the share of the cited ids that support the gold answer, or None if none is cited."""
    question = trajectory.request.question
    right = [any(supports(item, question) for item in items) for items in cited(trajectory).values()]
    return sum(right) / len(right) if right else None
