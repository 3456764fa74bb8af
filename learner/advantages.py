"""Advantages. Every array runs over sampled tokens only, so an observation's length changes nothing."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from learner.samples import Sample


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Generalised advantage estimates for one chain of tokens that ends the episode."""
    errors = (rewards + gamma * np.append(values[1:], np.zeros(1)) - values).tolist()
    for index in reversed(range(len(errors) - 1)):
        errors[index] += gamma * lam * errors[index + 1]
    return np.array(errors, np.float32)


def sample_gae(sample: Sample, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    advantages = np.zeros_like(values)
    for chain in sample.chains:
        advantages[chain] = gae(sample.rewards[chain], values[chain], gamma, lam)
    return advantages


def moments(values: np.ndarray) -> np.ndarray:
    """Count, sum and sum of squares, which add up across ranks."""
    values = values.astype(np.float64)
    return np.array([len(values), values.sum(), values @ values])


def whiten(values: np.ndarray, population: np.ndarray) -> np.ndarray:
    """Mean 0 and variance 1 over a population, given by its `moments`."""
    count, total, squares = population
    mean = total / max(count, 1)
    deviation = np.sqrt(max(squares / max(count, 1) - mean**2, 0))
    return np.zeros_like(values) if deviation < 1e-6 else ((values - mean) / deviation).astype(np.float32)


def group_advantages(samples: Sequence[Sample]) -> list[np.ndarray]:
    """GRPO: each chain's return, whitened among those of its question."""
    groups: dict[int, list[float]] = defaultdict(list)
    for sample in samples:
        groups[sample.group] += [sample.rewards[chain].sum() for chain in sample.chains]
    advantages = [np.zeros_like(sample.rewards) for sample in samples]
    for sample, advantage in zip(samples, advantages, strict=True):
        for chain in sample.chains:
            returns = sample.rewards[chain].sum(keepdims=True)
            advantage[chain] = whiten(returns, moments(np.array(groups[sample.group])))
    return advantages
