"""Files of predictions beside their gold answers."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from deepcontrol_core.answers import golden_answers
from deepcontrol_core.errors import UserError
from deepcontrol_core.fields import Fields, how_to_name, reading_field
from deepcontrol_core.questions import COLUMNS, ID, question_of
from deepcontrol_core.tables.cells import Row, as_text

PREDICTION = ("prediction", "pred", "output.pred")


class Prediction(NamedTuple):
    text: str  # empty where the system gave no answer
    golden_answers: tuple[str, ...]
    question: str  # empty where the file has none


def read_predictions(
    path: Path,
    prediction_field: str | None = None,
    answer_field: str | None = None,
    question_field: str | None = None,
) -> Iterator[Prediction]:
    """Yields each prediction of a file, which must hold at least one. The fields are dotted paths."""
    fields = Fields(
        path, {"prediction": prediction_field, "answer": answer_field, "question": question_field}
    )
    fields.used.update(ID)
    is_empty = True
    for place, row in fields.rows([path], ("prediction", "answer", *PREDICTION, *COLUMNS)):
        text = _predicted(place, row, fields)
        has_question = question_field or (row.get("question") and isinstance(row["question"], str))
        question = question_of(place, row, fields)[1] if has_question else ""
        if answers := golden_answers(place, row, fields):
            is_empty = False
            yield Prediction(text, answers, question)
    fields.report()
    if is_empty:
        raise UserError(f"{path} holds no rows. Give rows with `prediction` and `golden_answers`.")


def _predicted(place: str, row: Row, fields: Fields) -> str:
    texts: dict[str, str] = {}  # the first field that holds each text
    for path, value in fields.find(place, row, "prediction", PREDICTION).items():
        fields.used.add(path)
        with reading_field("prediction", path):
            if text := as_text(place, value):
                texts.setdefault(text, path)
    if len(texts) > 1:
        one, other, *_ = texts.values()
        raise UserError(
            f"{place}: both {one!r} and {other!r} could be the prediction. "
            f"{how_to_name('prediction', example=one)}"
        )
    return next(iter(texts), "")
