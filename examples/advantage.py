"""An advantage estimator of your own: `learner.algorithm=grpo learner.advantage=examples.advantage:rloo`"""

from collections.abc import Sequence

import numpy as np

from deepcontrol_core.settings import LearnerSettings
from learner.advantages import by_group
from learner.samples import Sample


def rloo(samples: Sequence[Sample], settings: LearnerSettings) -> list[np.ndarray]:
    """Compares each return with the mean of the other returns of its question."""

    def leave_one_out(returns: np.ndarray) -> np.ndarray:
        others = len(returns) - 1
        return returns - (returns.sum() - returns) / others if others else np.zeros(1)

    return by_group(samples, leave_one_out)
