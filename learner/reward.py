"""The built-in reward, from an episode's recorded events, and how any reward is paid to its turns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from deepcontrol_core.citations import abstains, citation_precision, is_unanswerable
from deepcontrol_core.records import Trajectory
from deepcontrol_core.scores import exact_match, f1
from deepcontrol_core.settings import RewardSettings
from deepcontrol_core.strict_scores import strict_em, strict_f1
from learner.unguided import without_guidance

ANSWER_SCORES = {"f1": f1, "em": exact_match, "strict_em": strict_em}
MOSTLY_RIGHT = 0.5  # An answer that scores no more than this is not worth imitating.


@dataclass(frozen=True)
class Outcome:
    """What an episode earns. Its reward is the sum of the parts."""

    parts: dict[str, float]
    is_right: bool
    judged: float | None = None  # a judge's verdict on the answer, where there is a judge

    @property
    def reward(self) -> float:
        return sum(self.parts.values())


def score(trajectory: Trajectory, settings: RewardSettings) -> float:
    question = trajectory.request.question
    if abstains(trajectory.answer) != is_unanswerable(question.golden_answers):
        return 0.0  # Words that an abstention shares with an answer earn nothing.
    if settings.score == "strict_f1":  # It also reads the question, for the options of a choice.
        return strict_f1(trajectory.answer, question.golden_answers, question.question)
    return ANSWER_SCORES[settings.score](trajectory.answer, question.golden_answers)


def base(trajectory: Trajectory, settings: RewardSettings, judged: float | None = None) -> float:
    if trajectory.answer is None:
        return 0.0
    return max(score(trajectory, settings) if judged is None else judged, settings.floor)


def penalty(trajectory: Trajectory, settings: RewardSettings) -> float:
    ignored = 0 if trajectory.retold else trajectory.ignored
    return min(settings.penalty * (trajectory.violations + ignored), settings.max_penalty)


def outcome(trajectory: Trajectory, settings: RewardSettings, judged: float | None = None) -> Outcome:
    """Returns the built-in parts. A judge's verdict takes the place of the answer's score."""
    parts = {"base": base(trajectory, settings, judged), "penalty": -penalty(trajectory, settings)}
    if (precision := citation_precision(trajectory)) is not None:
        parts["citation"] = settings.citation * precision
    right = score(trajectory, settings) if judged is None else judged
    return Outcome(parts, right > MOSTLY_RIGHT, judged)


def versions(trajectory: Trajectory, retold: bool) -> list[Trajectory]:
    """Returns what must be scored: the episode, and then the episode cut off at each overruled answer.

    An episode that is `retold` without its guidance earns what the same tokens would have earned unguided.
    """
    whole = replace(trajectory, retold=retold)
    if retold and any(turn.guidance for turn in whole.turns):
        whole = without_guidance(whole)
        return [replace(whole, turns=[replace(turn, complied=None) for turn in whole.turns])]
    # A rescue must not reward the mistake: an overruled answer earns what it would have, had it stood.
    return [whole] + [
        replace(
            whole,
            turns=whole.turns[: index + 1],
            steps=[step for step in whole.steps if step.turns[0] < index],
            end="answered",
        )
        for index, turn in enumerate(whole.turns)
        if turn.overruled and turn.action == "answer"
    ]


def assign_rewards(
    trajectory: Trajectory, settings: RewardSettings, retold: bool = False, outcomes: Sequence[Outcome] = ()
) -> None:
    """Sets the episode's reward, and what each turn is paid on its last token.

    `outcomes` are those of the episode's `versions`, and by default the built-in ones.
    """
    whole, *cut = outcomes or [outcome(version, settings) for version in versions(trajectory, retold)]
    trajectory.retold, trajectory.reward = retold, whole.reward
    trajectory.parts, trajectory.judged = whole.parts, whole.judged
    trajectory.success = min(max(whole.reward, 0), 1) * whole.is_right
    for turn in trajectory.turns:
        turn.reward = cut.pop(0).reward if cut and turn.overruled and turn.action == "answer" else 0.0
    if kept := [turn for turn in trajectory.turns if not turn.overruled]:
        kept[-1].reward += trajectory.reward
    for step in trajectory.steps:
        # Irrelevant text is very novel, so utility pays no further than the step was effective.
        dense = min(step.utility or 0.0, step.effectiveness or 0.0)
        trajectory.turns[step.turns[-1]].reward += settings.utility_weight * dense
