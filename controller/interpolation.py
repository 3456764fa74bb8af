"""Reads a value that changes over a run from RLlib's `Scheduler`. Only the driver does this."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

TICKS = 2**52  # RLlib counts time in whole numbers, so a run is divided into this many parts.

type Points = Sequence[tuple[float, float]]


def scheduler_class() -> Any:
    """Imports RLlib, which takes a second or more, so commands that schedule nothing never call this."""
    from ray.rllib.utils.schedules.scheduler import Scheduler

    return Scheduler


def value_at(points: Points, time: int) -> float:
    """Interpolates between `(time, value)` points. After the last point, its value holds."""
    if len({value for _, value in points}) == 1:
        return points[0][1]
    return float(_scheduler(tuple(points)).update(time))


def value_at_share(points: Points, share: float) -> float:
    """Works as `value_at`, with times that are shares of the run, from 0 to 1."""
    return value_at([(round(time * TICKS), value) for time, value in points], round(share * TICKS))


@lru_cache(maxsize=32)
def _scheduler(points: Points) -> Any:
    return scheduler_class()(points)
