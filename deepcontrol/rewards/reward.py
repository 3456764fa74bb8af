"""The one reward of training, validation and evaluation. It cannot hang a run, or end it by one error."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from deepcontrol.console import warn
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.extensions import call_with_deadline, load_function
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import RewardSettings
from learner.reward import Outcome, assign_rewards, outcome, versions

if TYPE_CHECKING:
    from deepcontrol.rewards.judge import Judge

TRIES = 3
MAX_FAILED_IN_A_ROW = 8
CONCURRENCY = 16  # episodes that wait for a judge or for an async function at once

_warn_once = cache(warn)


class Reward:
    """The built-in parts, with or without a judge, or else the parts that `reward.function` returns."""

    def __init__(self, settings: RewardSettings, folder: Path | None = None) -> None:
        """A judge's verdicts are kept in `folder`."""
        self.settings, self.problem = settings, ""  # of the latest episode that was dropped
        self._function: Callable[[Trajectory], Any] | None = None
        self._judge: Judge | None = None
        self._name = "reward.function" if settings.function else "reward.judge"
        places, self._failed_in_a_row = CONCURRENCY, 0
        if settings.function:
            self._function = load_function(settings.function, self._name)
            # A plain function runs in a thread, and may not expect a second call meanwhile.
            places = places if inspect.iscoroutinefunction(self._function) else 1
        elif settings.judge:
            from deepcontrol.rewards.judge import Judge

            self._judge = Judge.named(settings, folder)
        self._places = asyncio.Semaphore(places)

    async def __call__(self, episode: Trajectory, retold: bool = False, gives_up: bool = True) -> Trajectory:
        """Returns a rewarded copy of the episode. If its reward keeps failing, it ends as `reward_failed`.

        If it `gives_up`, it is not even tried once many others have failed in a row.
        """
        if episode.failed:
            return episode
        async with self._places:
            for _ in range(0 if gives_up and self._failed_in_a_row >= MAX_FAILED_IN_A_ROW else TRIES):
                try:
                    outcomes = [await self._outcome(version) for version in versions(_copy(episode), retold)]
                except TimeoutError:
                    self.problem = f"{self._name} took over {self.settings.deadline:g} s (reward.deadline)."
                except Exception as error:
                    if self._function is None and (isinstance(error, UserError) or self._judge is None):
                        raise  # No second try mends a wrong key or a wrong model's name.
                    self.problem = f"{self._name} raised {type(error).__name__}: {error}"
                else:
                    assign_rewards(rewarded := _copy(episode), self.settings, retold, outcomes)
                    self._failed_in_a_row = 0
                    return rewarded
            self._failed_in_a_row += 1
            return replace(episode, end="reward_failed")

    async def of_all(self, episodes: Sequence[Trajectory], retold: bool = False) -> list[Trajectory]:
        """Rewards a batch, and ends the run if the reward fails for all of it or for many in a row."""
        self._failed_in_a_row = 0
        rewarded = await asyncio.gather(*(self(episode, retold) for episode in episodes))
        if dropped := sum(episode.end == "reward_failed" for episode in rewarded):
            # Failures finish last, so they are counted in the order of the episodes.
            ends = (episode.end for episode in rewarded if episode.end != "retrieval_failed")
            count = max(len(list(run)) for end, run in groupby(ends) if end == "reward_failed")
            if count >= min(MAX_FAILED_IN_A_ROW, max(len(episodes), 2)):
                raise TrainingError(f"The reward failed for {count} episodes in a row. {self.problem}")
            warn(f"{dropped} of {len(episodes)} episodes were dropped, because {self.problem}")
        return rewarded

    async def for_scoring(self, episode: Trajectory) -> Trajectory:
        """As a call, but where a user's function fails, the episode still has its exact match and F1."""
        rewarded = await self(episode, gives_up=self._judge is None)
        if rewarded.end == "reward_failed" and self._function:
            _warn_once(f"Some episodes are scored without a reward, because {self.problem}"[:200])
            return episode
        return rewarded

    async def aclose(self) -> None:
        if self._judge:
            await self._judge.close()

    async def _outcome(self, episode: Trajectory) -> Outcome:
        if function := self._function:
            result = await call_with_deadline(lambda: function(episode), self.settings.deadline)
            return Outcome(_as_parts(result), is_right=True)
        if self._judge is None:
            return outcome(episode, self.settings)
        return outcome(episode, self.settings, await self._judge(episode.request.question, episode.answer))


def _copy(episode: Trajectory) -> Trajectory:
    """A call that is given up on may still return, and must not change what is trained on."""
    return replace(episode, turns=[replace(turn) for turn in episode.turns])


def _as_parts(result: Any) -> dict[str, float]:
    parts = result if isinstance(result, Mapping) else {"function": result}
    if "unguided" in parts:
        raise ValueError("It named a part `unguided`, but the metric reward_unguided is taken.")
    with suppress(TypeError):
        if parts and all(re.fullmatch(r"\w+", n, re.ASCII) and math.isfinite(v) for n, v in parts.items()):
            return {name: float(value) for name, value in parts.items()}
    raise ValueError(f"It returned {result!r:.200}, not a finite number or a dict of them by name.")
