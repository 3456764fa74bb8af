"""What a search step was worth."""

import numpy as np

from deepcontrol_core.settings import ControlSettings


def novelty(found: np.ndarray, earlier: np.ndarray, neighbours: int, background: float = 1.0) -> np.ndarray:
    """For each found passage, its distance to the nearest earlier ones, in units of `background`.

    Both hold unit vectors, [found, D] and [earlier, D], and `earlier` is not empty.
    A cosine of 0.9 to the nearest, where random pairs are 0.25 apart, gives 0.4.
    """
    nearest = np.sort(found @ earlier.T, axis=1)[:, -neighbours:]
    return np.clip((1 - nearest.mean(axis=1)) / max(background, 1e-6), 0, 1)


def effectiveness(gain: float, settings: ControlSettings) -> float:
    """A gain in the gold score, scaled to [0, 1] between the floor and the ceiling."""
    return float(np.clip((gain - settings.gain_floor) / (settings.gain_ceiling - settings.gain_floor), 0, 1))


def utility(novelty: float, gain: float, settings: ControlSettings) -> float:
    return settings.rho * novelty + (1 - settings.rho) * effectiveness(gain, settings)
