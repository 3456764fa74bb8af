"""The composite reward, from an episode's recorded events and never from its text."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import replace

from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.records import Trajectory
from deepcontrol_core.scores import exact_match, f1
from deepcontrol_core.settings import RewardSettings


def base(trajectory: Trajectory, settings: RewardSettings) -> float:
    if trajectory.answer is None:
        return 0.0
    score = f1 if settings.score == "f1" else exact_match
    return max(score(trajectory.answer, trajectory.request.question.golden_answers), settings.floor)


def penalty(trajectory: Trajectory, settings: RewardSettings) -> float:
    return min(settings.penalty * (trajectory.violations + trajectory.ignored), settings.max_penalty)


def outcome_function(settings: RewardSettings) -> Callable[[Trajectory], float]:
    if settings.function is None:
        return lambda trajectory: base(trajectory, settings) - penalty(trajectory, settings)
    try:
        function = pkgutil.resolve_name(settings.function)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"reward.function: cannot load {settings.function} ({error}). Write module:name."
        ) from None
    if not callable(function):
        raise UserError(f"reward.function: {settings.function} is not a function. Write module:name.")
    return function


def assign_rewards(trajectory: Trajectory, settings: RewardSettings) -> None:
    """Sets the episode's reward, and what each turn is paid on its last token."""
    function = outcome_function(settings)

    def outcome(episode: Trajectory) -> float:
        reward = function(episode)
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise TrainingError(f"reward.function returned {reward!r}, not a finite number.")
        return float(reward)

    trajectory.reward = outcome(trajectory)
    for index, turn in enumerate(trajectory.turns):
        turn.reward = 0.0
        if turn.overruled and turn.action == "answer":
            # A rescue must not reward the mistake: this answer earns what it would have, had it stood.
            steps = [step for step in trajectory.steps if step.turns[0] < index]
            turn.reward = outcome(
                replace(trajectory, turns=trajectory.turns[: index + 1], steps=steps, end="answered")
            )
    if kept := [turn for turn in trajectory.turns if not turn.overruled]:
        kept[-1].reward += trajectory.reward
    for step in trajectory.steps:
        # Irrelevant text is very novel, so utility pays no further than the step was effective.
        dense = min(step.utility or 0.0, step.effectiveness or 0.0)
        trajectory.turns[step.turns[-1]].reward += settings.utility_weight * dense
