"""Commands that read a file and run no model: `questions` and `score`."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deepcontrol.console import printable

app = typer.Typer()

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
_PATH = "as a dotted path such as a.b.0. By default it is found by its name."
QuestionField = Annotated[str | None, typer.Option(metavar="PATH", help=f"The question's field, {_PATH}")]
AnswerField = Annotated[str | None, typer.Option(metavar="PATH", help=f"The gold answer's field, {_PATH}")]
PredictionField = Annotated[str | None, typer.Option(metavar="PATH", help=f"The prediction's field, {_PATH}")]
LABELS = {"em": "EM", "f1": "F1", "strict_em": "strict EM", "strict_f1": "strict F1"}
SHOWN = 10


@app.command()
def questions(
    file: Annotated[str, typer.Argument(help="A file, hf://datasets/OWNER/NAME/FILE or OWNER/NAME:SPLIT.")],
    question_field: QuestionField = None,
    answer_field: AnswerField = None,
    as_json: AsJson = False,
) -> None:
    """Show a question file as training and evaluation read it."""
    from deepcontrol_core.questions import read_questions

    found = read_questions(file, question_field, answer_field)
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
    prediction_field: PredictionField = None,
    answer_field: AnswerField = None,
    question_field: QuestionField = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Add the strict scores that training rewards.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score predictions by exact match and F1, each from 0 to 1."""
    from deepcontrol_core.predictions import read_predictions
    from deepcontrol_core.scores import exact_match, f1
    from deepcontrol_core.strict_scores import strict_em, strict_f1

    totals: defaultdict[str, float] = defaultdict(float)
    count = 0
    for said, answers, question in read_predictions(
        predictions, prediction_field, answer_field, question_field
    ):
        totals["em"] += exact_match(said, answers)
        totals["f1"] += f1(said, answers)
        if strict:
            totals["strict_em"] += strict_em(said, answers)
            totals["strict_f1"] += strict_f1(said, answers, question)
        count += 1
    means = {name: total / count for name, total in totals.items()}
    if as_json:
        print(json.dumps(means | {"count": count}))
    else:
        scores = "  ".join(f"{LABELS[name]} {mean:.4f}" for name, mean in means.items())
        print(f"{scores}  over {count:,} predictions")
