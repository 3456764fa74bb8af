"""The composite reward, from an episode's recorded events and never from its text."""

import math
from collections.abc import Callable
from dataclasses import replace

from deepcontrol_core.errors import TrainingError
from deepcontrol_core.extensions import load_function
from deepcontrol_core.records import Trajectory
from deepcontrol_core.scores import exact_match, f1
from deepcontrol_core.settings import RewardSettings
from deepcontrol_core.strict_scores import strict_em, strict_f1
from learner.unguided import without_guidance

ANSWER_SCORES = {"f1": f1, "em": exact_match, "strict_em": strict_em}
MOSTLY_RIGHT = 0.5  # An answer that scores no more than this is not worth imitating.


def score(trajectory: Trajectory, settings: RewardSettings) -> float:
    question = trajectory.request.question
    if settings.score == "strict_f1":  # It also reads the question, for the options of a choice.
        return strict_f1(trajectory.answer, question.golden_answers, question.question)
    return ANSWER_SCORES[settings.score](trajectory.answer, question.golden_answers)


def base(trajectory: Trajectory, settings: RewardSettings) -> float:
    return 0.0 if trajectory.answer is None else max(score(trajectory, settings), settings.floor)


def penalty(trajectory: Trajectory, settings: RewardSettings) -> float:
    ignored = 0 if trajectory.retold else trajectory.ignored
    return min(settings.penalty * (trajectory.violations + ignored), settings.max_penalty)


def outcome_function(settings: RewardSettings) -> Callable[[Trajectory], float]:
    if settings.function is None:
        return lambda trajectory: base(trajectory, settings) - penalty(trajectory, settings)
    return load_function(settings.function, "reward.function")


def assign_rewards(trajectory: Trajectory, settings: RewardSettings, retold: bool = False) -> None:
    """Sets the episode's reward, and what each turn is paid on its last token.

    An episode that is `retold` without its guidance earns what the same tokens would have earned unguided.
    """
    function = outcome_function(settings)

    def outcome(episode: Trajectory) -> float:
        reward = function(episode)
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise TrainingError(f"reward.function returned {reward!r}, not a finite number.")
        return float(reward)

    trajectory.retold, judged = retold, trajectory
    if retold and any(turn.guidance for turn in trajectory.turns):
        judged = without_guidance(trajectory)
        judged.turns = [replace(turn, complied=None) for turn in judged.turns]
    trajectory.reward = outcome(judged)
    is_right = settings.function is not None or score(trajectory, settings) > MOSTLY_RIGHT
    trajectory.success = min(max(trajectory.reward, 0), 1) * is_right
    for index, turn in enumerate(trajectory.turns):
        turn.reward = 0.0
        if turn.overruled and turn.action == "answer" and not retold:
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
