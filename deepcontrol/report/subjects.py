"""What a report reads. Trajectories are sampled, so a page's size and time do not grow with the run."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np

from deepcontrol.agent.source import as_run
from deepcontrol.evaluation import summary
from deepcontrol.evaluation.comparison import names
from deepcontrol.evaluation.folder import Evaluation, Row, evaluations_in, read_lines
from deepcontrol.evaluation.outcomes import labelled_datasets, outcome
from deepcontrol.runs.folder import RunFolder
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import Settings

STEPS = 24  # whose trajectories are read, spread over the run
STEP_EPISODES = 512
EPISODES = 1200  # in the browser, shared among the runs and evaluations
LATE = 0.25  # a run's error analysis covers this last share of the steps that were read


@dataclass(frozen=True)
class Run:
    name: str
    settings: Settings
    metrics: list[Row]
    searches: list[tuple[int, Row]]  # scored search steps, each with its place in its episode
    late: dict[str, Any] | None  # the error analysis of its last steps
    episodes: list[Row]


@dataclass(frozen=True)
class Scored:
    name: str
    evaluation: Evaluation
    results: dict[str, Any]
    episodes: list[Row]


def read_subjects(paths: Sequence[Path]) -> tuple[list[Run], list[Scored]]:
    folders, evaluations = [], []
    for path in dict.fromkeys(path.resolve() for path in paths):
        run, found = as_run(path), evaluations_in(path)
        if not run and not found:
            raise UserError(f"{path} is neither a run's folder nor an evaluation's. Name one that is.")
        folders += [run] if run else []
        evaluations += found
    named = names(list({evaluation.path: evaluation for evaluation in evaluations}.values()))
    if not folders and not named:
        raise UserError("A report needs at least one run or evaluation.")
    share, uses = max(EPISODES // (len(folders) + len(named)), 1), Counter(f.path.name for f in folders)
    return (
        [_run(f, "/".join(f.path.parts[-2 if uses[f.path.name] > 1 else -1 :]), share) for f in folders],
        [Scored(name, each, each.results, _examples(each, share)) for each, name in named.items()],
    )


def spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced, and the last among them."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in reversed(places)]


def _run(folder: RunFolder, name: str, share: int) -> Run:
    settings, files = folder.settings(), spread(folder.trajectory_files(), STEPS)
    read = {
        int(file.stem.removeprefix("step-")): [
            row for row in islice(read_lines(file), STEP_EPISODES) if row["end"] != "retrieval_failed"
        ]
        for file in reversed(files)
    }
    rows = [row for each in read.values() for row in each]
    kind, labelled = settings.protocol.kind, labelled_datasets(rows)
    last = list(read.values())[: ceil(len(read) * LATE)]
    late = [summary.prediction(row, kind, labelled) for each in last for row in each]
    return Run(
        name,
        settings,
        folder.read_metrics(),
        [(n, step) for row in rows for n, step in enumerate(row["steps"], 1) if step["utility"] is not None],
        summary.analysis(late) if late else None,
        [
            row | {"step": step, "outcome": outcome(row, kind, labelled)}
            for step, each in read.items()
            for row in spread(each, ceil(share / len(read)))
        ],
    )


def _examples(evaluation: Evaluation, share: int) -> list[Row]:
    """Rare outcomes are kept whole, and the common ones fill what is left."""
    by_outcome = summary.grouped(list(read_lines(evaluation.predictions)), lambda row: row["outcome"])
    wanted: dict[int, str] = {}
    for done, rows in enumerate(sorted(by_outcome.values(), key=len)):
        count = (share - len(wanted)) // (len(by_outcome) - done)
        wanted |= {row["line"]: row["outcome"] for row in spread(rows, count)}
    with evaluation.trajectories.open("rb") as lines:
        chosen = [json.loads(line) | {"outcome": wanted[n]} for n, line in enumerate(lines, 1) if n in wanted]
    return sorted(chosen, key=lambda row: row["group"])
