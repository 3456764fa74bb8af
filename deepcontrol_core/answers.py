"""The gold answers of a row. A structure or a marker in their place is understood or refused."""

import re
from typing import Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.fields import Fields, how_to_name, reading_field
from deepcontrol_core.prompts import PROTOCOL_MARK, as_chat, said_by
from deepcontrol_core.tables.cells import Row, as_text, make_row, unflatten

# These names say that a field holds the truth, whereas `answer` may also be some system's output.
GOLD = (
    "golden_answers",
    "possible_answers",
    "ground_truth",
    "reference",
    "reward_model",
    "reward_spec",
    "ground_truths",
    "golden_answer",
    *(
        f"{kind}_{noun}"
        for kind in ("gold", "ground_truth", "reference", "expected", "correct", "true")
        for noun in ("answers", "answer", "output")
    ),
    "gold",
    "target",
)
PLAIN = ("answers", "answer")
ANSWERS = (*GOLD, *PLAIN)
ALIASES = ("answer_aliases", "aliases")
CHOICES = ("choices", "options")

_INNER = ("ground_truth", "target", "text", "value", "aliases")  # as in verl, SQuAD and TriviaQA
_PLURAL = ("answers", "aliases", "truths")
_BAR = re.compile(r"(?<!<)\|(?!>)")  # A column of lists may be typed as `a|b`.
_JOINER = "<|answer_split|>"
_NO_ANSWER = re.compile(
    r"[\[<(]?(?:no[ _-]?answer(?: present| found| available)?|unanswerable|not answerable|cannot ?answer"
    r"|insufficient information)[\]>)]?\.?",
    re.IGNORECASE,
)
_SPREADSHEET_DAMAGE = re.compile(r"#(DIV/0!|N/A|NAME\?|NUM!|REF!|VALUE!)|\d\.\d+E\+\d\d")
_PLACEHOLDER = re.compile(r"N/A|n/a|nan|NaN|NULL|<NA>|\\N|TBD|TODO|\[object Object\]")
_MARKER = re.compile(rf"{PROTOCOL_MARK.pattern}|<\|\w+\|>|<sep>|\[SEP\]|\|\|\||\n#### ")
_BROKEN_STRUCTURE = re.compile(
    r"""(?:array\()?[\[{]+\s*['"].*|\[[^,\]]*,[^\]]*\]|\{[^,:]*[,:].*\}""", re.DOTALL
)
# pandas saves 2 as "2.0" in a column with gaps, and a date with a time of day.
_PANDAS_SPELLING = re.compile(r"(-?\d+)\.0|(\d{4}-\d\d-\d\d)[ T]00:00:00")


def golden_answers(place: str, row: Row, fields: Fields) -> tuple[str, ...]:
    """Returns a row's accepted answers. A row that is marked as unanswerable has none, and is counted."""
    answers: list[str] = []
    fields.used.update(("is_impossible", "answerable"))
    if not _flagged_unanswerable(row):
        answers = [answer for answer in _chosen(place, row, fields) if not _NO_ANSWER.fullmatch(answer)]
    if not answers:
        fields.unanswerable.append(place)
    return tuple(dict.fromkeys(answers))


def _flagged_unanswerable(row: Row) -> bool:
    """Reads the flags of SQuAD 2.0 and MuSiQue, which a CSV spells as text."""
    impossible, answerable = (str(row.get(name)).lower() for name in ("is_impossible", "answerable"))
    return impossible in ("true", "1") or answerable in ("false", "0")


def _chosen(place: str, row: Row, fields: Fields) -> list[str]:
    """Returns the answers of the one field that holds them, or of the first of several that agree."""
    usual = ("messages",) if "messages" in row and row.keys().isdisjoint(ANSWERS) else ANSWERS
    found = fields.find(place, row, "answer", usual)
    read = {path: _field_answers(place, path, value) for path, value in found.items()}
    filled = [path for path in read if read[path]]
    if not filled:
        path = next(iter(found))
        fields.used.add(path)
        if not _is_empty_list(found[path]):
            with reading_field("answer", path):
                raise UserError(f"{place}: the answer is empty. Add it or remove the row.")
        return []
    main, answers = filled[0], read[filled[0]]
    folded = {answer.casefold() for answer in answers}
    for path, others in read.items():
        # A gap in the gold column is never filled from a column that may be a system's output.
        is_gap = not others and path in GOLD and main in PLAIN
        if is_gap or (others and folded.isdisjoint(map(str.casefold, others))):
            raise UserError(
                f"{place}: both {main!r} ({answers[0][:40]!r}) and {path!r} ({''.join(others[:1])[:40]!r}) "
                f"could be the gold answer. {how_to_name('answer', example=path if is_gap else main)}"
            )
    fields.used.add(main)
    if "answer" in fields.named:
        return answers
    _refuse_choice_labels(place, row, main, answers)
    fields.used.update(ALIASES)
    return answers + [
        alias for name in ALIASES if name in row for alias in _field_answers(place, name, row[name])
    ]


def _refuse_choice_labels(place: str, row: Row, path: str, answers: list[str]) -> None:
    name = next((name for name in CHOICES if row.get(name)), None)
    if name and re.fullmatch(r"[A-Ja-j0-9]", answers[0]):
        choices = unflatten(row[name])
        if not (isinstance(choices, list) and answers[0] in map(str, choices)):
            raise UserError(
                f"{place}: {answers[0]!r} in {path!r} seems to point to one of the {name!r}, which the model "
                f"would not see. Write the answer itself. {how_to_name('answer')}"
            )


def _is_empty_list(value: Any) -> bool:
    """An empty list says that there is no answer, whereas an empty cell may be an oversight."""
    value = unflatten(value)
    if isinstance(value, dict):
        return any(_is_empty_list(value[name]) for name in _INNER if name in value)
    return value == []


def _field_answers(place: str, path: str, value: Any) -> list[str]:
    with reading_field("answer", path):
        if chat := as_chat(value):
            value = said_by(place, chat, "assistant")
        if path.endswith(_PLURAL) and isinstance(unflatten(value), str):
            return [answer for item in _BAR.split(value) for answer in _answers(place, item)]
        try:
            return _answers(place, value)
        except RecursionError:
            raise UserError(f"{place}: the answer is nested too deeply. Give a list of strings.") from None


def _answers(place: str, value: Any, in_list: bool = False) -> list[str]:
    """Text inside a list is meant as it stands, unless it spells out a whole list of strings."""
    parsed = unflatten(value)
    if not in_list or (isinstance(parsed, list) and parsed and all(isinstance(item, str) for item in parsed)):
        value = parsed
    if isinstance(value, list):
        return [answer for item in value for answer in _answers(place, item, in_list=True)]
    if isinstance(value, dict):
        inner = make_row(value)
        if names := [name for name in _INNER if name in inner]:
            return [answer for name in names for answer in _answers(place, inner[name], in_list)]
    if isinstance(value, bool):  # A model answers such a question with yes or no.
        return [str(value), "yes" if value else "no"]
    answers = [part.strip() for part in as_text(place, value).split(_JOINER) if part.strip()]
    for answer in [*answers]:
        if (marker := _MARKER.search(answer)) and marker[0] != answer:
            raise UserError(
                f"{place}: the answer holds the marker {marker[0].strip()!r}. List the answers alone."
            )
        if not in_list:
            _refuse_doubtful(place, answer)
            if plain := _PANDAS_SPELLING.fullmatch(answer):
                answers.append(plain[1] or plain[2])
    return answers


def holds_marker(answer: str) -> bool:
    """Whether a question file with this answer would be refused, or would read as several answers."""
    return bool(_MARKER.search(answer)) or _JOINER in answer


def _refuse_doubtful(place: str, cell: str) -> None:
    if _SPREADSHEET_DAMAGE.fullmatch(cell):
        problem = (
            f"a spreadsheet has turned the answer into {cell!r}. Format that column as text and retype it"
        )
    elif _PLACEHOLDER.fullmatch(cell):
        problem = f"{cell!r} seems to stand for a missing answer. Add the answer or remove the row"
    elif _BROKEN_STRUCTURE.fullmatch(cell):
        problem = f"{cell[:60]!r} seems to be a list or an object, but cannot be read as one. Correct it"
    else:
        return
    raise UserError(f'{place}: {problem}, or write it in a JSON list, as in ["..."], if it is meant.')
