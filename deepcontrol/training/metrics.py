"""What a batch of episodes comes to, and whether it is cause for alarm."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import get_args

from deepcontrol_core.protocol import ACTIONS
from deepcontrol_core.records import EndReason, Trajectory
from deepcontrol_core.scores import exact_match, f1
from deepcontrol_core.settings import ProtocolSettings, RewardSettings
from learner import reward


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def usable(trajectories: Sequence[Trajectory]) -> list[Trajectory]:
    return [trajectory for trajectory in trajectories if not trajectory.failed]


def answer_metrics(trajectories: Sequence[Trajectory]) -> dict[str, float | None]:
    episodes = usable(trajectories)
    return {
        "em": mean(exact_match(t.answer, t.request.question.golden_answers) for t in episodes),
        "f1": mean(f1(t.answer, t.request.question.golden_answers) for t in episodes),
        "searches": mean(len(t.steps) for t in episodes),
        "expansions": mean(sum(len(step.turns) - 1 for step in t.steps) for t in episodes),
        "violations": mean(t.violations for t in episodes),
        "tool_calls": mean(sum(turn.action == "tool" for turn in t.turns) for t in episodes),
        "tool_failures": mean(sum(turn.failed for turn in t.turns) for t in episodes),
        "tokens": mean(len(t.tokens) for t in episodes),
        "sampled_tokens": mean(t.sampled.sum() for t in episodes),
    }


def reward_metrics(episodes: Sequence[Trajectory], settings: RewardSettings) -> dict[str, float | None]:
    """Returns the mean reward, that of each of its parts, and the share of answers that a judge accepted."""
    rewarded = [t for t in episodes if t.parts]
    names = dict.fromkeys(name for t in rewarded for name in t.parts)
    parts = {
        "reward_base": mean(reward.base(t, settings, t.judged) for t in episodes),
        "reward_penalty": mean(reward.penalty(t, settings) for t in episodes),  # what is taken off
    }
    for name in names if settings.function else names.keys() - {"base", "penalty"}:
        parts[f"reward_{name}"] = mean(t.parts.get(name, 0) for t in rewarded)
    judged = mean(t.judged for t in rewarded)
    return (
        parts | {"reward": mean(t.reward for t in rewarded)} | ({} if judged is None else {"judged": judged})
    )


def step_metrics(trajectories: Sequence[Trajectory], settings: RewardSettings) -> dict[str, float | None]:
    episodes, ends = usable(trajectories), Counter(t.end for t in trajectories)
    turns = [turn for t in episodes for turn in t.turns]
    steps = [step for t in episodes for step in t.steps]
    guidance = Counter(turn.guidance.kind for turn in turns if turn.guidance)
    unguided = [t for t in episodes if t.request.mode != "controlled"]
    return {
        **reward_metrics(episodes, settings),
        "reward_unguided": mean(t.reward for t in unguided),
        "em_unguided": mean(exact_match(t.answer, t.request.question.golden_answers) for t in unguided),
        "episodes_unguided": len(unguided),
        "reward": mean(t.reward for t in episodes),
        **answer_metrics(episodes),
        "episodes": len(episodes),
        "controlled": sum(t.request.mode == "controlled" for t in episodes),
        **{
            name: mean(getattr(step, name) for step in steps)
            for name in ("novelty", "effectiveness", "utility")
        },
        **{f"guidance_{kind}": guidance[kind] for kind in ("stop", "continue", "expand")},
        "retrieval_seconds": mean(turn.retrieval_seconds for turn in turns),
        "compliance": mean(turn.complied for turn in turns),
        "truncated": mean(t.turns[index].truncated for t in episodes for s in t.steps for index in s.turns),
        **{f"end_{reason}": ends[reason] for reason in get_args(EndReason)},
    }


def diagnose(episodes: Sequence[Trajectory], protocol: ProtocolSettings) -> str | None:
    """Why a step can teach nothing about searching, if so, with a sample of what the policy wrote."""
    searched = (
        "search" not in ACTIONS[protocol.kind]
        or bool(protocol.tools or protocol.mcp)
        or any(t.steps for t in episodes)
    )
    if searched and any(t.end == "answered" and not t.violations for t in episodes):
        return None
    symptom = "No episode was well formed." if searched else "No episode ran a search."
    turns = [turn for t in episodes for turn in t.turns]
    if not turns:
        return f"{symptom} Every prompt was too long: raise protocol.episode_tokens."
    malformed = [turn for turn in turns if turn.action == "malformed"]
    if not malformed:
        cause = "The policy never answers." if searched else "The policy answers from memory."
        cause += " Check protocol.templates.prompt, or raise warm_start.episodes."
    elif 2 * sum(turn.end - turn.start >= protocol.turn_tokens for turn in malformed) > len(malformed):
        cause = "Turns are cut off before an action. Raise protocol.turn_tokens or warm_start.episodes."
    else:
        cause = "The model does not follow the protocol. Raise warm_start.episodes, or use a larger model."
    return f"{symptom} {cause} It wrote: {(malformed or turns)[0].text[:300]!r}"
