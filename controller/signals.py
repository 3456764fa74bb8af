"""The signal that `control.signal` names, which tells the rules what each search step was worth."""

from controller.utility import utility
from deepcontrol_core.control import Signal, Situation
from deepcontrol_core.extensions import Extension
from deepcontrol_core.settings import ControlSettings


def utilities(situation: Situation, settings: ControlSettings) -> list[float]:
    return [utility(step.novelty or 0.0, step.gain, settings) for step in situation.steps]


SIGNALS: dict[str, Signal] = {"utility": utilities}


def measure(situation: Situation, settings: ControlSettings) -> list[float]:
    """Returns the built-in or user's signal for each step."""
    signal = Extension.load("control.signal", settings.signal, SIGNALS)
    values = signal(situation, settings)
    if signal.is_built_in:
        return list(values)
    return signal.numbers(values, len(situation.steps), "search step").tolist()
