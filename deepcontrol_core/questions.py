"""Question files in the layouts that people have: FlashRAG, Search-R1, verl, HotpotQA, MuSiQue, SQuAD."""

import logging
import re
from pathlib import Path
from typing import Any

from deepcontrol_core import hub
from deepcontrol_core.bundles import contexts, unnest
from deepcontrol_core.errors import UserError
from deepcontrol_core.records import Question
from deepcontrol_core.tables import read_rows
from deepcontrol_core.tables.cells import Row, as_id, as_text, as_texts, first_of, require, unflatten
from deepcontrol_core.tables.files import inner_name

ID = ("id", "_id", "question_id", "qid")
QUESTION = ("question", "query", "prompt")
ANSWER_LISTS = ("golden_answers", "answers", "possible_answers", "answer_aliases", "aliases")
ANSWERS = (*ANSWER_LISTS[:3], "answer", "golden_answer", "ground_truth", "reward_model")
COLUMNS = (*QUESTION, *ANSWERS, *ID)

_OTHER_PROTOCOL = re.compile(r"<(answer|search|think|tool_call)>")
_SPREADSHEET_DAMAGE = re.compile(r"#(DIV/0!|N/A|NAME\?|NUM!|REF!|VALUE!)|\d\.\d+E\+\d\d")

logger = logging.getLogger(__name__)


def read_questions(source: str | Path) -> list[Question]:
    """Every question of a file or a Hugging Face data set, in order."""
    if hub.is_name(str(source)):
        name, paths = hub.fetch(str(source))
    else:
        name, paths = inner_name(Path(source)).stem, [Path(source).expanduser()]
    questions: list[Question] = []
    unanswerable = 0
    for path in paths:
        for place, row in unnest(read_rows(path, COLUMNS)):
            if row.get("is_impossible") is True or row.get("answerable") is False:
                unanswerable += 1
            elif "unasked" not in row:
                questions.append(
                    Question(
                        id=as_id(place, first_of(row, ID)) or str(len(questions)),
                        question=_question(place, row),
                        golden_answers=golden_answers(place, row),
                        data_source=as_text(place, row.get("data_source")) or name,
                        supporting_ids=_supporting_ids(place, row),
                    )
                )
    if unanswerable:
        logger.warning("%s: left out %d questions that it marks as unanswerable.", source, unanswerable)
    if not questions:
        raise UserError(f"{source} holds no questions. Give rows with `question` and `golden_answers`.")
    return questions


def golden_answers(place: str, row: Row) -> tuple[str, ...]:
    """A row's accepted answers, of which it must have one."""
    require(place, row, ANSWERS)
    main = next((name for name in ANSWERS if first_of(row, [name]) is not None), ANSWERS[0])
    answers = []
    for name in (main, "answer_aliases", "aliases"):
        answers += _answers(place, _listed(row.get(name)) if name in ANSWER_LISTS else row.get(name))
    if isinstance(cell := row.get(main), str):
        if _SPREADSHEET_DAMAGE.fullmatch(cell.strip()):
            raise UserError(
                f"{place}: a spreadsheet has turned the answer into {cell!r}. Format that column as text "
                "and type it again, or write it in a JSON list if it is meant."
            )
        answers += re.findall(r"^\s*(-?\d+)\.0\s*$", cell)  # "2.0" is a version, or 2 as pandas saves it
    if not answers:
        raise UserError(f"{place}: the answer is empty, so nothing can be scored. Add it or remove the row.")
    return tuple(dict.fromkeys(answers))


def _listed(value: Any) -> Any:
    """A column of lists may also be typed as `a|b`."""
    value = unflatten(value)
    return value.split("|") if isinstance(value, str) else value


def _answers(place: str, value: Any) -> list[str]:
    value = unflatten(value)
    if isinstance(value, list):
        nested = (_answers(place, v) if isinstance(v, list | dict) else [as_text(place, v)] for v in value)
        return [answer for answers in nested for answer in answers if answer]
    if isinstance(value, dict):  # verl's ground_truth and target, SQuAD's text, TriviaQA's value and aliases
        names = [name for name in ("ground_truth", "target", "text", "value", "aliases") if name in value]
        if names:
            return [answer for name in names for answer in _answers(place, value[name])]
    return as_texts(place, value)


def _question(place: str, row: Row) -> str:
    require(place, row, QUESTION)
    extra = row.get("extra_info")
    value = first_of(row, QUESTION[:2]) or (extra.get("question") if isinstance(extra, dict) else None)
    question = as_text(place, value) or _inside_prompt(place, unflatten(row.get("prompt")))
    if not question:
        raise UserError(f"{place}: the question is empty. Add it or remove the row.")
    return question


def _inside_prompt(place: str, prompt: Any) -> str:
    """The question alone: another tool's instructions would contradict ours."""
    if isinstance(prompt, list):
        asked = [m.get("content") for m in prompt if isinstance(m, dict) and m.get("role") == "user"]
        prompt = asked[-1] if asked else None
    question = as_text(place, prompt).rpartition("Question:")[2]
    question = re.sub(r"\n\s*Answer:$", "", question).strip()
    if tag := _OTHER_PROTOCOL.search(question):
        raise UserError(
            f"{place}: cannot tell the question from the instructions about {tag[0]} in its prompt. "
            "Add a `question` column."
        )
    return question


def _supporting_ids(place: str, row: Row) -> tuple[str, ...]:
    if "supporting_ids" in row:
        return tuple(as_id(place, item) for item in as_texts(place, _listed(row["supporting_ids"])))
    return tuple(dict.fromkeys(context.id for context in contexts(place, row) if context.supports))
