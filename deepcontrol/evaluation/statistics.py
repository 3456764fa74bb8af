"""Intervals and tests for scores from 0 to 1. Every data set weighs the same in a mean, whatever its size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special  # scipy.stats takes a second to import

Z = float(special.ndtri(0.975))


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Difference(Estimate):
    p: float


def estimate(scores: Sequence[float]) -> Estimate:
    """Returns a mean with its 95% interval."""
    values = np.asarray(scores, float)
    return _agresti_coull(float(values.mean()), float((values**2).mean()), len(values))


def proportion(share: float, count: float) -> Estimate:
    """Returns the `estimate` of `count` scores, of which this share are 1 and the rest are 0."""
    return _agresti_coull(share, share, count)


def _agresti_coull(mean: float, mean_square: float, count: float) -> Estimate:
    """Adds Z²/2 scores of 0 and as many of 1, so the interval has a width even if all scores are the same."""
    padded = count + Z**2
    centre = (mean * count + Z**2 / 2) / padded
    margin = Z * np.sqrt(((mean_square * count + Z**2 / 2) / padded - centre**2) / padded)
    return Estimate(mean, float(np.clip(centre - margin, 0, mean)), float(np.clip(centre + margin, mean, 1)))


def mean_estimate(parts: Sequence[Estimate]) -> Estimate:
    """The mean of independent estimates. On each side, their margins add in squares."""
    mean = float(np.mean([part.value for part in parts]))
    below, above = (
        float(np.linalg.norm([getattr(part, side) - part.value for part in parts])) / len(parts)
        for side in ("low", "high")
    )
    return Estimate(mean, mean - below, mean + above)


def paired_difference(baseline: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> Difference:
    """A t-test of `other - baseline`. Each holds an array [seeds, questions] for each data set.

    The error is that of the paired questions plus, for a side with several seeds, that of its seeds.
    """
    gaps = [b.mean(0) - a.mean(0) for a, b in zip(baseline, other, strict=True)]
    value = float(np.mean([gap.mean() for gap in gaps]))
    if min(map(len, gaps)) < 2:  # one question says nothing about the spread
        return Difference(value, -1.0, 1.0, 1.0)
    parts = [(gap.var(ddof=1) / len(gap) / len(gaps) ** 2, len(gap) - 1) for gap in gaps]
    for side in (baseline, other):
        if len(seeds := np.mean([scores.mean(1) for scores in side], axis=0)) > 1:
            parts.append((seeds.var(ddof=1) / len(seeds), len(seeds) - 1))
    variance = sum(part for part, _ in parts)
    if variance < 1e-20:  # every question moved alike, so a sign test and the rule of three stand in
        count = sum(map(len, gaps))
        margin, p = 3 / count, min(1.0, 2.0 ** (1 - count)) if value else 1.0
        if p >= 0.05:  # the interval must not exclude zero where the test does not
            margin = max(margin, abs(value))
    else:
        freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Satterthwaite's
        margin = float(special.stdtrit(freedom, 0.975) * variance**0.5)
        p = float(2 * special.stdtr(freedom, -abs(value) / variance**0.5))
    return Difference(value, max(value - margin, -1.0), min(value + margin, 1.0), p)
