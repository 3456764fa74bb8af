"""Chooses what a page holds of a long run or a large evaluation."""

from collections.abc import Sequence

import numpy as np

from deepcontrol.evaluation.folder import Row
from deepcontrol.evaluation.summary import grouped


def spread[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Returns at most `count` items, evenly spaced, with the last among them."""
    places = np.linspace(len(items) - 1, 0, min(count, len(items))).round().astype(int)
    return [items[place] for place in reversed(places)]


def by_outcome(rows: Sequence[Row], count: int) -> list[Row]:
    """Returns at most `count` rows. Rare outcomes are kept whole, and the common ones fill what is left."""
    groups = sorted(grouped(rows, lambda row: row["outcome"]).values(), key=len)
    chosen: list[Row] = []
    for done, group in enumerate(groups):
        chosen += spread(group, (count - len(chosen)) // (len(groups) - done))
    return chosen
