"""A run's wall-clock budget, which counts on across restarts."""

import math
import time


class Budget:
    def __init__(self, minutes: float | None, spent: float = 0.0) -> None:
        self.seconds = math.inf if minutes is None else 60 * minutes
        self._start = time.monotonic() - spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    def steps_left(self, step_seconds: float, reserve: float) -> float:
        """Returns how many whole steps fit, with `reserve` seconds left over. It may be infinite."""
        if math.isinf(self.seconds) or not step_seconds:
            return math.inf
        return max((self.seconds - self.spent - reserve) // step_seconds, 0)
