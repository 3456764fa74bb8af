"""The error analysis: each episode gets the first outcome whose rule fits. docs/evaluation.md states them."""

from collections.abc import Iterable, Iterator

from deepcontrol.evaluation.folder import Row
from deepcontrol_core.citations import is_unanswerable
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.protocol import ACTIONS
from deepcontrol_core.scores import contains_answer, is_yes_or_no
from deepcontrol_core.settings import ProtocolSettings

OUTCOMES = {
    "correct": "Correct",
    "correct_searched_on": "Correct, but searched on after it had the evidence",
    "malformed": "Malformed",
    "searched_on": "Searched on after it had the evidence",
    "misread": "Seen, but answered wrongly",
    "too_few_searches": "Answered without enough searching",
    "not_retrieved": "Evidence never retrieved",
    "not_expanded": "Retrieved, but not expanded",
    "not_in_corpus": "Gold answer not found in the corpus",
    "undetermined": "Wrong, cause unknown",
}
PARTLY_SHOWN = ("tree", "evidence")  # the protocols under which a search retrieves more than it shows
PROMPT = -1  # the turn of passages that came with the question
PROBED_ANSWERS, PROBED_SOURCES = 3, 20  # bound the search of the corpus for a gold answer


def answer_seen(row: Row) -> int | None:
    """The first turn whose observation held a gold answer."""
    texts = ((turn, f"{item['title']} {item['text']}") for turn, item in _shown(row))
    return next((turn for turn, text in texts if contains_answer(text, row["golden_answers"])), None)


async def locate_answer(row: Row, retriever: Retriever, protocol: ProtocolSettings) -> Row:
    """Returns whether a gold answer was shown, was retrieved, and can be found in the corpus at all.

    Passages that stayed closed are not in a trajectory, so its searches are run again. If they hold no
    answer, the corpus is searched for the answer itself: a paraphrase is not the retriever's miss.
    """

    async def finds_answer(queries: Iterable[str], k: int) -> bool:
        for query in dict.fromkeys(queries):
            passages = (passage for hit in await retriever.search(query, k) for passage in hit.passages)
            if any(contains_answer(f"{p.title} {p.text}", row["golden_answers"]) for p in passages):
                return True
        return False

    seen = answer_seen(row)
    retrieved = seen is not None
    if protocol.kind in PARTLY_SHOWN and not row["em"] and not retrieved:
        retrieved = await finds_answer((step["query"] for step in row["steps"]), protocol.top_k)
    in_corpus: bool | None = retrieved or None
    if protocol.kind != "direct" and not row["em"] and not retrieved:
        answers = row["golden_answers"][:PROBED_ANSWERS]
        in_corpus = await finds_answer([*answers, f"{row['question']} {answers[0]}"], PROBED_SOURCES)
    return {"answer_seen": seen, "answer_retrieved": retrieved, "answer_in_corpus": in_corpus}


def retrieved_ids(row: Row) -> set[str]:
    listed = (corpus_id for step in row["steps"] for corpus_id in step["corpus_ids"])
    return {*listed, *(item["corpus_id"] for _, item in _shown(row))}


def labelled_datasets(rows: Iterable[Row]) -> set[str]:
    """Those whose `supporting_ids` name passages of the corpus that was searched, and not of another."""
    return {row["data_source"] for row in rows if retrieved_ids(row) & set(row["supporting_ids"])}


def outcome(row: Row, kind: str, labelled: set[str]) -> str:
    wanted = set(row["supporting_ids"]) if row["data_source"] in labelled else set()
    seen: int | None = None  # the turn by which it had all the evidence
    retrieved: bool | None = None
    in_corpus: bool | None = None
    if wanted:
        first = {item["corpus_id"]: turn for turn, item in reversed(list(_shown(row)))}
        seen = max(first[passage] for passage in wanted) if wanted <= first.keys() else None
        retrieved, in_corpus = wanted <= retrieved_ids(row), True
        if kind == "evidence" and answer_seen(row) is None and not is_yes_or_no(row["golden_answers"]):
            seen = None  # The excerpts left the answer out.
    elif not (is_yes_or_no(row["golden_answers"]) or is_unanswerable(row["golden_answers"])):
        seen = row["answer_seen"] if "answer_seen" in row else answer_seen(row)
        retrieved = row.get("answer_retrieved", None if kind in PARTLY_SHOWN else False)
        in_corpus = row.get("answer_in_corpus")
    if not row["steps"] and not row.get("given"):
        retrieved = False
    searched_on = seen is not None and any(step["turns"][0] > seen for step in row["steps"])

    if row.get("judged", row["em"]):
        return "correct_searched_on" if searched_on else "correct"
    if row["prediction"] is None and any(turn["action"] == "malformed" for turn in row["turns"]):
        return "malformed"
    if seen is not None:
        return "searched_on" if searched_on else "misread"
    if retrieved is None or not row["turns"]:
        return "undetermined"
    if retrieved:
        return "not_expanded"
    needed = max(len(wanted), 1) if "search" in ACTIONS[kind] else 0
    if row["prediction"] is not None and len(row["steps"]) < needed:
        return "too_few_searches"
    if in_corpus is None:
        return "undetermined"
    return "not_retrieved" if in_corpus else "not_in_corpus"


def question_kind(row: Row) -> str:
    """By the passages that a question needs where its file says, else by its data set."""
    count = len(row["supporting_ids"])
    return f"{count} passage{'s' * (count > 1)}" if count else row["data_source"]


def _shown(row: Row) -> Iterator[tuple[int, Row]]:
    yield from ((PROMPT, item) for item in row.get("given", ()))
    for index, turn in enumerate(row["turns"]):
        yield from ((index, item) for item in turn["shown"])
