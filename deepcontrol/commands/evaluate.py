"""`evaluate`, `compare` and `report`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from deepcontrol.commands.agent import Config, Model
from deepcontrol.commands.data import AnswerField, AsJson, QuestionField
from deepcontrol.console import printable, say, warn

app = typer.Typer()

Runs = Annotated[list[Path], Argument(metavar="RUN...", help="Runs' or evaluations' folders.")]


@app.command()
def evaluate(
    model: Model,
    more: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to change.")] = None,
    questions: Annotated[
        list[str] | None,
        Option(metavar="FILE...", help="Question files, benchmarks such as nq, or `paper` for all seven."),
    ] = None,
    out: Annotated[Path | None, Option(help="By default, a folder named after the set-up.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Score a fixed sample of each data set.")] = None,
    endpoint: Annotated[
        str | None, Option(help="An OpenAI-compatible base URL that serves the model.")
    ] = None,
    config: Config = None,
    question_field: QuestionField = None,
    answer_field: AnswerField = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, with intervals and every trajectory. The same command again resumes."""
    from deepcontrol.evaluation import run, tables

    # An option takes one value, so the further files of `--questions a b` arrive among the overrides.
    files = [word for word in more or () if questions and ("=" not in word or Path(word).is_file())]
    overrides = [word for word in more or () if word not in files]
    files = [*(questions or ()), *files]
    try:
        evaluation = run.evaluate(
            model,
            files,
            overrides,
            out=out,
            limit=limit,
            endpoint=endpoint,
            config=config,
            question_field=question_field,
            answer_field=answer_field,
        )
    except KeyboardInterrupt:
        say("Stopped. The same command resumes.")
        raise
    results = evaluation.results
    if as_json:
        print(json.dumps(results | {"folder": str(evaluation.path)}))
    else:
        shown = [tables.score_table, tables.outcome_table, tables.depth_table]
        shown += [tables.trust_table] * bool(results["trust"])
        print(printable("\n\n".join(tables.as_text(table(results)) for table in shown)))
    say(f"The results and trajectories are in {evaluation.path}")
    if results["failed"]:
        raise typer.Exit(1)


@app.command()
def compare(runs: Runs, as_json: AsJson = False) -> None:
    """Test each evaluated run against the first, question by question, with seeds pooled."""
    from deepcontrol.evaluation import comparison, tables

    result = comparison.compare(runs)
    for system in result["systems"]:
        if len(system["seeds"]) > 1:
            say(f"Pooled as seeds of one recipe: {', '.join(system['seeds'])}")
    say(f"Paired on {result['questions']:,} questions.")
    if result["left_out"]:
        warn(f"{result['left_out']:,} more are left out, since not every evaluation has them.")
    print(json.dumps(result) if as_json else printable(tables.as_text(tables.comparison_table(result))))


@app.command()
def report(runs: Runs, out: Annotated[Path, Option(help="The HTML file.")] = Path("report.html")) -> None:
    """Write one HTML page of curves, scores, errors and trajectories. It needs no network."""
    from deepcontrol.report import write_report

    print(write_report(runs, out))
