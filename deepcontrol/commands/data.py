"""Commands that read a file and run no model: `questions` and `score`."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deepcontrol.console import printable
from deepcontrol_core.errors import UserError

app = typer.Typer()

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
PREDICTION = ("prediction", "pred")
SHOWN = 10


@app.command()
def questions(
    file: Annotated[str, typer.Argument(help="A file, hf://datasets/OWNER/NAME/FILE or OWNER/NAME:SPLIT.")],
    as_json: AsJson = False,
) -> None:
    """Show a question file as training and evaluation read it."""
    from deepcontrol_core.questions import read_questions

    found = read_questions(file)
    if as_json:
        print(json.dumps([asdict(question) for question in found]))
        return
    for question in found[:SHOWN]:
        print(printable(f"{question.id}: {question.question}\n    {' | '.join(question.golden_answers)}"))
    if len(found) > SHOWN:
        print(f"... and {len(found) - SHOWN:,} more; --json prints them all")
    sources = Counter(question.data_source for question in found)
    counts = ", ".join(f"{name}: {count:,}" for name, count in sources.items())
    print(printable(f"{len(found):,} questions ({counts})"))


@app.command()
def score(
    predictions: Annotated[Path, typer.Argument(help="Rows with `prediction` and `golden_answers`.")],
    as_json: AsJson = False,
) -> None:
    """Score predictions by exact match and F1, each from 0 to 1."""
    from deepcontrol_core.questions import COLUMNS, golden_answers
    from deepcontrol_core.scores import exact_match, f1
    from deepcontrol_core.tables import read_rows
    from deepcontrol_core.tables.cells import as_text, first_of, require

    matches = overlap = 0.0
    count = 0
    for place, row in read_rows(predictions, (*PREDICTION, *COLUMNS)):
        require(place, row, PREDICTION)
        said, answers = as_text(place, first_of(row, PREDICTION)), golden_answers(place, row)
        matches += exact_match(said, answers)
        overlap += f1(said, answers)
        count += 1
    if not count:
        raise UserError(f"{predictions} holds no rows. Give rows with `prediction` and `golden_answers`.")
    if as_json:
        print(json.dumps({"em": matches / count, "f1": overlap / count, "count": count}))
    else:
        print(f"EM {matches / count:.4f}  F1 {overlap / count:.4f}  over {count:,} predictions")
