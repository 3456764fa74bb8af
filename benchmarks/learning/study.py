"""Does control make the agent learn faster? The same warm start, data, reward and budget, with and without.

By default it runs the final comparison, on the test questions and on seeds that chose nothing. `tune` and
`arms` use the dev questions. Finished runs are kept in --folder, so the same command resumes.
"""

import argparse
import asyncio
import hashlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from scipy import stats

from benchmarks.common import FOLDER, PAPER
from deepcontrol_core.config import to_yaml

RATES = (3e-4, 7e-4, 1.5e-3)
OFF, AS_GUIDED = ["control.schedule=[0]"], ["learner.imitation=0"]
PAPER_RULES = vars(PAPER) | {"trace_tokens": 0, "monitor": 0}
GATES = ["control.stop_below=0.2", "control.continue_above=0.25"]
GRPO = ["learner.algorithm=grpo", "train.questions=8", "train.samples=4"]
ARMS = {
    "control": [],
    "off": OFF,
    "paper": [*AS_GUIDED, *(f"control.{name}={json.dumps(value)}" for name, value in PAPER_RULES.items())],
    "no_imitation": AS_GUIDED,
    "importance_weight_only": ["learner.imitation=1e-9"],
    "no_bridges": ["control.bridges=false"],
    "utility_gates": [*GATES, "control.max_interventions=1"],
    "dense_reward": ["reward.utility_weight=0.5"],
    "annealing_by_need": [],
    "no_annealing": ["control.schedule=[0.9]"],
    "no_novelty": ["control.rho=0"],
    "no_effectiveness": [
        *(*GATES, "control.rho=1", "control.continue_gold_below=0"),
        *("control.stop_gold_above=null", "control.expand_gold_above=null"),
    ],
    "no_extent": ["control.extent=false"],
    "no_resolution": ["control.resolution=false"],
    "grpo": GRPO,
    "grpo_off": [*GRPO, *OFF],
    "e5": ["retrieval.retriever=dense"],
    "flat": [*OFF, "protocol.kind=flat", "protocol.top_k=3", "protocol.max_turns=5"],
}
Job = tuple[str, tuple[str, ...], int]  # an arm, further overrides, and a seed
REPORTED = ("em", "1-hop", "2-hop", "3-hop", "searches", "tokens", "evidence_tokens", "seconds")


@cache
def _start(folder: Path) -> Any:
    import torch
    from transformers.utils.logging import disable_progress_bar

    from benchmarks.learning.start import Start

    disable_progress_bar()
    torch.set_num_threads(1)  # the model is too small for more, so runs go side by side
    return Start(folder)


def run(folder: Path, split: str, job: Job) -> dict[str, Any]:
    from benchmarks.learning.run import Run

    arm, overrides, seed = job
    with FileLock(folder / ".lock"):  # the first to need a warm start makes it
        start = _start(folder)
        settings = start.settings([*ARMS[arm], *overrides, f"seed={seed}"])
    digest = hashlib.sha256(to_yaml(settings).encode()).hexdigest()[:8]
    file = folder / "runs" / f"{arm}-{split}-{seed}-{digest}.json"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            trial = Run(start, settings, by_need=arm == "annealing_by_need")
            file.write_text(json.dumps(asyncio.run(trial.train(getattr(start, split)))))
    result = json.loads(file.read_text())
    print(arm, *overrides, seed, [round(point["em"], 2) for point in result["curve"]], file=sys.stderr)
    return result


def interval(values: Any) -> list[float]:
    """The mean over seeds, and its 95% interval."""
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else 0
    return [float(np.mean(values) + side * margin) for side in (0, -1, 1)]


def summarise(runs: list[dict[str, Any]]) -> dict[str, Any]:
    points = list(zip(*(run["curve"] for run in runs), strict=True))
    return {
        **{name: float(np.mean([final[name] for final in points[-1]])) for name in REPORTED},
        "em_by_seed": [final["em"] for final in points[-1]],
        "collapsed_by_seed": [run["collapsed"] for run in runs],
        "malformed_by_seed": [run["malformed"] for run in runs],
        "curve": {
            "episodes": [point[0]["episodes"] for point in points],
            "seconds": [float(np.mean([seed["seconds"] for seed in point])) for point in points],
            "em": [interval([seed["em"] for seed in point]) for point in points],
        },
    }


def share_needed(ours: dict[str, Any], baseline: dict[str, Any], axis: str) -> float | None:
    """What ours spends until its mean curve reaches the baseline's final EM, over what that spends."""
    spent, scores = ours["curve"][axis], [point[0] for point in ours["curve"]["em"]]
    first = next((index for index, score in enumerate(scores) if score >= baseline["em"]), None)
    if first is None:
        return None
    around = slice(max(first - 1, 0), first + 1)
    return float(np.interp(baseline["em"], scores[around], spent[around]) / baseline["curve"][axis][-1])


def plot(arms: dict[str, dict[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, axis, label in ((left, "episodes", "Episodes"), (right, "seconds", "Seconds on one core")):
        for name, arm in arms.items():
            mean, low, high = np.transpose(arm["curve"]["em"])
            axes.plot(arm["curve"][axis], mean, marker="o", label=name)
            axes.fill_between(arm["curve"][axis], low, high, alpha=0.15)
        axes.set(xlabel=label, ylim=(0, 1))
    left.set_ylabel("Held-out EM, without control")
    left.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", nargs="?", choices=["final", "tune", "arms"], default="final")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="For every arm.")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--quick", action="store_true", help="Three seeds in place of five.")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    names, seeds = {
        "final": (["control", "off"], range(11, 14 if arguments.quick else 16)),
        "tune": (["control", "off"], [1, 2]),
        "arms": (list(ARMS), [1, 2, 3]),
    }[arguments.stage]
    names, seeds = arguments.arms or names, arguments.seeds or seeds
    variants = [(f"learner.lr={rate}",) for rate in RATES] if arguments.stage == "tune" else [()]
    groups = {" ".join([name, *more]): (name, (*arguments.set, *more)) for name in names for more in variants}
    (arguments.folder / "runs").mkdir(parents=True, exist_ok=True)
    one = partial(run, arguments.folder.resolve(), "test" if arguments.stage == "final" else "dev")
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        running = {
            label: pool.map(one, [(*group, seed) for seed in seeds]) for label, group in groups.items()
        }
        arms = {label: summarise(list(runs)) for label, runs in running.items()}
    result: dict[str, Any] = {"seeds": list(seeds), "arms": arms}
    if (ours := arms.get("control")) and (off := arms.get("off")):
        gain, *bounds = interval(np.subtract(ours["em_by_seed"], off["em_by_seed"]))
        ratios = {f"{axis}_ratio": share_needed(ours, off, axis) for axis in ("episodes", "seconds")}
        result = {**ratios, "em_gain": gain, "em_gain_interval": bounds, **result}
    if arguments.plot:
        plot(arms, arguments.plot)
    print(json.dumps(result, indent=None if arguments.json else 2))
