"""The whole pipeline on a generated encyclopedia, with each stage scored on people it has never met."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepcontrol.console import say
from deepcontrol.report import write_report
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.trajectories import as_text
from deepcontrol.training.run import train
from deepcontrol_core.settings import Settings

if TYPE_CHECKING:
    from deepcontrol.training.loop import Trainer

COLUMNS = {"em": "EM", "f1": "F1", "searches": "Searches", "expansions": "Expands", "violations": "Malformed"}


def run_demo(settings: Settings, out: Path) -> Iterator[str]:
    """Trains, then yields the paragraphs of the result."""
    start = time.monotonic()
    scores: dict[str, dict[str, Any]] = {}

    async def script(trainer: Trainer) -> None:
        scores["Base"] = await trainer.validate()
        say(f"Base model: EM {scores['Base']['em']:.2f}")
        await trainer.warm_start()
        scores["Warm-started"] = await trainer.validate()
        say(f"Warm-started model: EM {scores['Warm-started']['em']:.2f}")
        await trainer.fit()

    folder = train(settings, out, script)
    last = folder.read_metrics()[-1]
    scores["After PPO"] = {name: last[f"validation_{name}"] for name in COLUMNS}
    if example := _example(folder):
        yield f"A training episode with its utilities:\n{as_text(example)}"
    lines = [
        f"{last['validation_episodes']} questions about unseen people and towns, greedy, without control:"
    ]
    lines.append(" " * 14 + "".join(f"{title:>11}" for title in COLUMNS.values()))
    lines += [
        f"{stage:<14}" + "".join(f"{row[name]:>11.2f}" for name in COLUMNS) for stage, row in scores.items()
    ]
    yield "\n".join(lines)
    report = write_report([folder.path], folder.path / "report.html")
    minutes, seconds = divmod(round(time.monotonic() - start), 60)
    yield f"Model: {folder.model}\nReport: {report}\nThis took {minutes} min {seconds} s."


def _example(folder: RunFolder) -> dict[str, Any] | None:
    """The scored episode that shows the most: guidance first, then success, then more than one search."""
    files = folder.trajectory_files()
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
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
