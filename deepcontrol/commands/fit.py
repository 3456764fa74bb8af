"""`fit` and `make-questions`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from deepcontrol.commands.data import AsJson
from deepcontrol.console import printable, say

app = typer.Typer()

Endpoint = Annotated[
    str | None, Option(help="An OpenAI-compatible base URL that serves the writer. Passages are sent to it.")
]


@app.command()
def fit(
    documents: Annotated[
        list[str],
        Argument(
            metavar="DOCUMENTS... [KEY=VALUE]...", help="Files, folders or an index, and settings to change."
        ),
    ],
    out: Annotated[Path, Option(help="The run's folder.")],
    questions: Annotated[
        Path | None, Option(help="Your own questions: to test on, and from 200 also to train on.")
    ] = None,
    minutes: Annotated[float, Option(min=1, help="The budget for all of it.")] = 60,
    writer: Annotated[
        str | None, Option(help="The model that writes questions; by default, the one to train.")
    ] = None,
    endpoint: Endpoint = None,
    as_json: AsJson = False,
) -> None:
    """Go from documents to a trained agent, and compare it with RAG. The same command again resumes."""
    from deepcontrol.fitting import run

    overrides = [word for word in documents if "=" in word and not Path(word).exists()]
    paths = [word for word in documents if word not in overrides]
    verdict = run.fit(
        paths,
        out,
        questions=questions,
        minutes=minutes,
        overrides=overrides,
        writer=writer,
        endpoint=endpoint,
    )
    print(json.dumps(asdict(verdict), default=str) if as_json else printable(str(verdict)))


@app.command()
def make_questions(
    corpus: Annotated[list[Path], Argument(metavar="CORPUS_OR_INDEX...", help="Files, folders or an index.")],
    count: Annotated[int, Option(min=1, help="How many good questions to write.")],
    out: Annotated[Path, Option(help="The folder for train.jsonl and dev.jsonl.")],
    model: Annotated[
        str | None, Option(help="The chat model that writes; by default, Granite 4.0 350M.")
    ] = None,
    endpoint: Endpoint = None,
    as_json: AsJson = False,
) -> None:
    """Have a model write questions about documents, with answers and evidence. The same command resumes."""
    from deepcontrol.synthesis import run

    folder = run.make_questions(corpus, count, out, model=model, endpoint=endpoint)
    summary = folder.summary()
    say(folder.described())
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in summary["kinds"].items())
    lines = f"{summary['train']:,} in {folder.train}\n{summary['dev']:,} in {folder.dev}\n"
    lines += f"All are model-written: {kinds}."
    print(json.dumps(summary) if as_json else printable(lines))
