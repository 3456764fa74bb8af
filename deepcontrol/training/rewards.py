"""Rewards a step's episodes, so that a user's reward function cannot hang a run, or end it by one error."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from deepcontrol.console import warn
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.extensions import call_with_deadline
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings
from learner.reward import assign_rewards

TRIES = 3
MAX_FAILED_IN_A_ROW = 8


async def reward_episodes(episodes: Sequence[Trajectory], settings: Settings) -> list[Trajectory]:
    """Returns the episodes with their rewards. One whose reward keeps failing ends as `reward_failed`."""
    rewarded, problem, in_a_row = [], "", 0
    for episode in episodes:
        result = episode if episode.failed else await _reward(episode, settings)
        if isinstance(result, str):
            problem, in_a_row, result = result, in_a_row + 1, replace(episode, end="reward_failed")
        elif not episode.failed:
            in_a_row = 0
        if in_a_row == min(MAX_FAILED_IN_A_ROW, max(len(episodes), 2)):
            raise TrainingError(f"reward.function failed for {in_a_row} episodes in a row. It {problem}")
        rewarded.append(result)
    if problem:
        dropped = sum(episode.end == "reward_failed" for episode in rewarded)
        warn(f"{dropped} of {len(episodes)} episodes were dropped, because reward.function {problem}")
    return rewarded


async def _reward(episode: Trajectory, settings: Settings) -> Trajectory | str:
    """Returns a rewarded copy of the episode, or else what went wrong."""
    for _ in range(TRIES):
        # A call that is given up on may still return, and must not change what is trained on.
        copy = replace(episode, turns=[replace(turn) for turn in episode.turns])
        assign = partial(assign_rewards, copy, settings.reward, retold=settings.learner.imitation > 0)
        if settings.reward.function is None:
            assign()
            return copy
        try:
            await call_with_deadline(assign, settings.reward.deadline)
            return copy
        except TimeoutError:
            problem = f"took over {settings.reward.deadline:g} s (reward.deadline)."
        except Exception as error:
            problem = f"raised {type(error).__name__}: {error}"
    return problem
