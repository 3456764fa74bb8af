"""Annealing. The driver draws each episode's mode, so no worker needs a clock of its own."""

from dataclasses import dataclass

import numpy as np

from controller.interpolation import value_at
from deepcontrol_core.records import Mode
from deepcontrol_core.settings import ControlSettings


@dataclass(frozen=True)
class Schedule:
    settings: ControlSettings
    horizon: int  # the steps that it spans; a run extended later stays at the last value
    seed: int

    def probability(self, step: int) -> float:
        """The share of controlled episodes at a step, counted from 1."""
        values = self.settings.schedule
        if self.settings.ramp:
            points = [(index * (self.horizon - 1), value) for index, value in enumerate(values)]
            return value_at(points, (step - 1) * (len(values) - 1))
        # A step belongs to the part that it ends in, so even a short run finishes on the last value.
        points = [(edge * self.horizon, value) for i, value in enumerate(values) for edge in (i, i + 1)]
        return value_at(points, step * len(values) - 1)

    def mode(self, step: int, question: int) -> Mode:
        control, monitor = np.random.default_rng([self.seed, step, question]).random(2)
        if control < self.probability(step):
            return "controlled"
        return "monitored" if monitor < self.settings.monitor else "autonomous"
