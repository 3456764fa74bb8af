"""Replaces the groups of a step that teach nothing, which is known as dynamic sampling."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from deepcontrol.training.metrics import usable
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings
from learner.advantages import SAME_RETURN
from learner.samples import Sample


@dataclass(frozen=True)
class Batch:
    """A step's episodes. Metrics describe `drawn` alone, because refilling favours some rewards."""

    drawn: list[Trajectory]
    trained: list[Trajectory]
    added: list[Trajectory] = field(default_factory=list)  # those of `trained` that refilling brought
    metrics: dict[str, float] = field(default_factory=dict)


def teaches(group: Sequence[Trajectory], retold: bool) -> bool:
    """Whether the episodes of one question differ in their returns, or have a guided action to imitate."""
    samples = [Sample.of(episode, retold) for episode in usable(group) if episode.turns]
    returns = [value for sample in samples for value in sample.returns]
    differ = bool(returns) and max(returns) - min(returns) > SAME_RETURN
    return differ or any(sample.imitation.any() for sample in samples)


async def refill(
    drawn: list[Trajectory], settings: Settings, run: Callable[[range], Awaitable[list[Trajectory]]]
) -> Batch:
    """`run` returns the rewarded episodes of new groups with the given numbers.

    A group that is not replaced within `train.refill` rounds stays, so the batch keeps its size.
    """
    if not settings.train.refill:
        return Batch(drawn, drawn)
    groups, retold = _groups(drawn), settings.learner.imitation > 0
    gaps = [place for place, group in enumerate(groups) if not teaches(group, retold)]
    tried, added = len(groups), list[Trajectory]()
    for _ in range(settings.train.refill):
        if not gaps:
            break
        # Each round asks for as many groups as should fill the gaps at the rate so far, up to a whole batch.
        count = min(math.ceil(len(gaps) * tried / max(len(groups) - len(gaps), 1)), len(groups))
        for group in _groups(await run(range(tried, tried + count))):
            if gaps and teaches(group, retold):
                groups[gaps.pop(0)] = group
                added += group
        tried += count
    metrics: dict[str, float] = {"refill_groups": tried - len(groups), "refill_missing": len(gaps)}
    return Batch(drawn, [episode for group in groups for episode in group], added, metrics)


def _groups(episodes: Sequence[Trajectory]) -> list[list[Trajectory]]:
    return [list(group) for _, group in groupby(episodes, lambda episode: episode.request.group)]
