"""The whole pipeline on a generated encyclopedia, with each stage scored on people it has never met."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from deepcontrol.evaluation.gains import describe_gains, training_gains
from deepcontrol.report import write_report
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.lines import read_lines
from deepcontrol.runs.trajectories import as_text
from deepcontrol.runs.validations import BASE, WARM_START, Validations
from deepcontrol.training.run import train
from deepcontrol_core.settings import Settings

COLUMNS = {
    "EM": lambda row: row["em"],
    "F1": lambda row: row["f1"],
    "Searches": lambda row: len(row["steps"]),
    "Malformed": lambda row: sum(turn["action"] == "malformed" for turn in row["turns"]),
}


def run_demo(settings: Settings, out: Path) -> Iterator[str]:
    """Trains, then yields the paragraphs of the result."""
    start = time.monotonic()
    folder = train(settings, out)
    if example := _example(folder):
        yield f"A training episode with its utilities:\n{as_text(example)}"
    yield "\n".join(_table(Validations(folder.path)))
    yield describe_gains(training_gains(folder))
    report = write_report([folder.path], folder.path / "report.html")
    minutes, seconds = divmod(round(time.monotonic() - start), 60)
    yield f"Model: {folder.model}\nReport: {report}\nThis took {minutes} min {seconds} s."


def _table(validations: Validations) -> Iterator[str]:
    yield "Questions about unseen people and towns, greedy, without control:"
    yield " " * 14 + "".join(f"{title:>11}" for title in COLUMNS)
    titles = {BASE: "Base", WARM_START: "Warm-started"}
    for title, stage in {titles.get(stage, "After RL"): stage for stage in validations.stages()}.items():
        rows = validations.read(stage)
        yield f"{title:<14}" + "".join(f"{fmean(map(column, rows)):>11.2f}" for column in COLUMNS.values())


def _example(folder: RunFolder) -> dict[str, Any] | None:
    """The scored episode that shows the most: guidance first, then success, then more than one search."""
    files = folder.trajectory_files()
    rows = [row for file in files for row in read_lines(file)]
    scored = [row for row in rows if row["mode"] != "autonomous" and row["steps"]]
    return max(
        scored,
        key=lambda row: (
            any(turn["guidance"] for turn in row["turns"]),
            row["reward"],
            len(row["steps"]) > 1,
        ),
        default=None,
    )
