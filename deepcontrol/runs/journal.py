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
    "reward_unguided",
    "reward",
    "em",
    "searches",
    "control_probability",
    "kl",
    "logprob_gap",
    "validation_em",
    "validation_judged",
    "seconds",
)
POOL = 16  # Steps are pooled until they hold this many unguided episodes, since fewer would be noise.
WINDOW = 5  # pools that "recent reward" averages
LEAST_DROP = 0.15


def unguided_rewards(rows: Sequence[dict[str, Any]]) -> list[float]:
    """Returns the mean reward of the policy alone, for each pool of steps. Guided episodes flatter it."""
    pools, total, count = [], 0.0, 0
    for row in rows:
        # The first release logged one mean for all episodes, which serves only if none was guided.
        episodes = row.get("episodes_unguided", 0 if row.get("controlled") else row.get("episodes", 0))
        total += episodes * (row.get("reward_unguided", row["reward"]) or 0)
        if (count := count + episodes) >= POOL:
            pools.append(total / count)
            total, count = 0.0, 0
    return pools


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
        self.rows = folder.read_metrics()
        self.rewards = unguided_rewards(self.rows)
        self.listeners: list[Callable[[dict[str, Any]], None]] = []

    @property
    def unsaved(self) -> bool:
        return self.progress.step > (self.saved[-1].step if self.saved else 0)

    @property
    def finished(self) -> bool:
        is_exported = self.folder.model.exists() and self.folder.model_step == self.progress.step
        return is_exported and self.is_over

    @property
    def is_over(self) -> bool:
        """Whether the run has used up its steps or its time."""
        s = self.settings
        return self.progress.step >= s.steps or self.progress.seconds >= 60 * (s.minutes or math.inf)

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
        metrics = {name: v if v is None or math.isfinite(v) else None for name, v in metrics.items()}
        self.rows.append(metrics)
        self.rewards = unguided_rewards(self.rows)
        metrics["alert_collapse"] = int(has_collapsed(self.rewards))
        self.folder.log(metrics, trajectories)
        recent = fmean(self.rewards[-WINDOW:]) if self.rewards else None
        score = metrics.get("validation_judged", metrics.get("validation_em")) if self.validates else recent
        self.progress = replace(self.progress, step=step, score=score)
        for listener in self.listeners:
            listener(metrics)
        shown = ", ".join(f"{name} {metrics[name]:.3g}" for name in HEADLINE if metrics.get(name) is not None)
        s = self.settings
        place = f", minute {self.progress.seconds / 60:.1f} of {s.minutes:g}" if s.minutes else f"/{s.steps}"
        say(f"Step {step}{place}: {shown}")
        if metrics["alert_collapse"] and not was_collapsed:
            warn(f"Reward collapse at step {step}. `deepcontrol export` gives the best checkpoint's model.")

    def raise_on_collapse(self) -> None:
        if self.settings.stop_on_collapse and has_collapsed(self.rewards):
            raise TrainingError(f"Reward collapsed by step {self.progress.step} (train.stop_on_collapse).")

    async def checkpoint(self, shards: AsyncIterator[np.ndarray]) -> None:
        await self.checkpoints.save(self.progress, self.folder.texts(), shards, self.settings.keep)
        self.saved = self.checkpoints.saved()
