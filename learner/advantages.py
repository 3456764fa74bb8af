"""Advantages. Every array runs over sampled tokens only, so an observation's length changes nothing."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from deepcontrol_core.extensions import Extension
from deepcontrol_core.settings import LearnerSettings
from learner.samples import Sample

SAME_RETURN = 1e-6  # Returns that are closer than this differ only by rounding.

# An estimator is given all the samples of a step, and returns for each an array over its sampled tokens.
type Advantage = Callable[[Sequence[Sample], LearnerSettings], Sequence[np.ndarray]]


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


def whitened_gae(samples: Sequence[Sample], settings: LearnerSettings) -> list[np.ndarray]:
    """PPO's estimator: GAE on the critic's values, whitened over the step's trained tokens."""
    raw = [sample_gae(x, np.asarray(x.values), settings.gamma, settings.lam) for x in samples]
    population = sum((moments(own[x.mask()]) for x, own in zip(samples, raw, strict=True)), np.zeros(3))
    return [whiten(own, population) for own in raw]


def by_group(samples: Sequence[Sample], compare: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
    """Gives each chain's tokens one advantage. `compare` maps a group's returns to their advantages."""
    groups: dict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.group].append(sample)
    advantages = {sample: np.zeros_like(sample.rewards) for sample in samples}
    for group in groups.values():
        chains = [(sample, chain) for sample in group for chain in sample.chains]
        returns = np.array([value for sample in group for value in sample.returns])
        for (sample, chain), advantage in zip(chains, compare(returns) if chains else (), strict=True):
            advantages[sample][chain] = advantage
    return list(advantages.values())


def grpo(samples: Sequence[Sample], settings: LearnerSettings) -> list[np.ndarray]:
    """GRPO's estimator: each chain's return, whitened among those of its question."""
    return by_group(samples, lambda returns: whiten(returns, moments(returns)))


def dr_grpo(samples: Sequence[Sample], settings: LearnerSettings) -> list[np.ndarray]:
    """Dr. GRPO's estimator: each chain's return less its question's mean, with no division."""
    return by_group(samples, lambda returns: (returns - returns.mean()) * (np.ptp(returns) > SAME_RETURN))


ADVANTAGES: dict[str, Advantage] = {"gae": whitened_gae, "grpo": grpo, "dr_grpo": dr_grpo}


def estimate(samples: Sequence[Sample], settings: LearnerSettings) -> dict[Sample, np.ndarray]:
    """Returns the advantages from the built-in or user's estimator that `learner.advantage` names."""
    name = settings.advantage
    if name == "auto":
        name = "gae" if settings.algorithm == "ppo" else "grpo"
    estimator = Extension.load("learner.advantage", name, ADVANTAGES)
    advantages = estimator(samples, settings)
    if not estimator.is_built_in:
        if not isinstance(advantages, list | tuple) or len(advantages) != len(samples):
            raise estimator.error("must return a list with one array for each sample.")
        advantages = [
            estimator.numbers(own, len(sample.positions), "sampled token").astype(np.float32)
            for sample, own in zip(samples, advantages, strict=True)
        ]
    return dict(zip(samples, advantages, strict=True))
