"""A run's record as it goes: its metrics, its health, and when and what to checkpoint."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from deepcontrol.console import say, warn
from deepcontrol.runs.checkpoints import Checkpoints, Progress, best_of
from deepcontrol.runs.folder import RunFolder
from deepcontrol.training.inputs import Inputs
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.records import Trajectory

HEADLINE = (
    "reward",
    "em",
    "searches",
    "control_probability",
    "kl",
    "logprob_gap",
    "validation_em",
    "seconds",
)
WINDOW = 5  # steps that "recent reward" averages
LEAST_DROP = 0.15


def has_collapsed(rewards: Sequence[float]) -> bool:
    """Whether recent reward has lost half of its peak, and more than noise would."""
    if len(rewards) < 2 * WINDOW:
        return False
    means = np.convolve(rewards, np.ones(WINDOW) / WINDOW, "valid")
    return bool(means.max() - means[-1] > max(abs(means.max()) / 2, LEAST_DROP))


class Journal:
    def __init__(self, inputs: Inputs, folder: RunFolder, checkpoints: Checkpoints) -> None:
        self.folder, self.checkpoints = folder, checkpoints
        self.settings = inputs.settings.train
        self.validates = bool(inputs.validation)
        self.saved = checkpoints.saved()
        self.progress = self.saved[-1] if self.saved else Progress(0, self.settings.steps, inputs.digest)
        if self.progress.questions != inputs.digest:
            raise UserError(f"data.train is not what {folder.path} was trained on. Choose another --out.")
        checkpoints.claim()
        folder.rewind(checkpoints, self.progress.step)
        self.rewards = [row["reward"] for row in folder.read_metrics()]
        self.listeners: list[Callable[[dict[str, Any]], None]] = []

    @property
    def unsaved(self) -> bool:
        return self.progress.step > (self.saved[-1].step if self.saved else 0)

    @property
    def finished(self) -> bool:
        is_exported = self.folder.model.exists() and self.folder.model_step == self.progress.step
        return is_exported and self.progress.step >= self.settings.steps

    @property
    def checkpoint_due(self) -> bool:
        is_best = self.validates and best_of([*self.saved, self.progress]) == self.progress
        return is_best or self.progress.step % self.settings.checkpoint_every == 0

    def require_room(self, checkpoint_bytes: float) -> None:
        s = self.settings
        ahead = math.ceil(max(s.steps - self.progress.step, 0) / min(s.checkpoint_every, s.validate_every))
        # Beside the recent ones stand the best, and the one that is being written.
        self.checkpoints.require_room(checkpoint_bytes, min(len(self.saved) + ahead, s.keep + 2))

    def log(self, metrics: dict[str, Any], trajectories: Sequence[Trajectory]) -> None:
        step, was_collapsed = metrics["step"], has_collapsed(self.rewards)
        self.rewards.append(metrics["reward"])
        metrics = {name: v if v is None or math.isfinite(v) else None for name, v in metrics.items()}
        metrics["alert_collapse"] = int(has_collapsed(self.rewards))
        self.folder.log(metrics, trajectories)
        score = metrics.get("validation_em") if self.validates else fmean(self.rewards[-WINDOW:])
        self.progress = replace(self.progress, step=step, score=score)
        for listener in self.listeners:
            listener(metrics)
        shown = ", ".join(f"{name} {metrics[name]:.3g}" for name in HEADLINE if metrics.get(name) is not None)
        say(f"Step {step}/{self.settings.steps}: {shown}")
        if metrics["alert_collapse"] and not was_collapsed:
            warn(f"Reward collapse at step {step}. `deepcontrol export` gives the best checkpoint's model.")

    def raise_on_collapse(self) -> None:
        if self.settings.stop_on_collapse and has_collapsed(self.rewards):
            raise TrainingError(f"Reward collapsed by step {self.progress.step} (train.stop_on_collapse).")

    async def checkpoint(self, shards: AsyncIterator[np.ndarray]) -> None:
        await self.checkpoints.save(self.progress, self.folder.texts(), shards, self.settings.keep)
        self.saved = self.checkpoints.saved()
