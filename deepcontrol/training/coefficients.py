"""Works out a step's learning rates and coefficients on the driver, so that the learner needs no Ray."""

from controller.interpolation import value_at_share
from deepcontrol_core.settings import LearnerSettings


def scheduled_values(settings: LearnerSettings, step: int, horizon: int) -> dict[str, float]:
    """Returns each scheduled setting's value at a step, counted from 1, of a run of `horizon` steps."""
    return {
        name: getattr(settings, name) * value_at_share(points, (step - 1) / horizon)
        for name, points in settings.schedules.items()
    }
