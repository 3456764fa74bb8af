"""A signal and a rule of your own.

Set `control.signal=examples.control:shows_answer` and `control.rules=[examples.control:until_shown]`.
"""

from collections.abc import Sequence

from deepcontrol_core.control import Situation
from deepcontrol_core.records import Guidance
from deepcontrol_core.scores import contains_answer
from deepcontrol_core.settings import ControlSettings


def shows_answer(situation: Situation, settings: ControlSettings) -> list[float]:
    """Scores a search step 1 if it showed the agent a gold answer, and otherwise 0."""
    answers, turns = situation.question.golden_answers, situation.turns
    return [
        float(any(contains_answer(item.text, answers) for index in step.turns for item in turns[index].shown))
        for step in situation.steps
    ]


def until_shown(situation: Situation, values: Sequence[float], settings: ControlSettings) -> Guidance | None:
    """Refuses an answer before a gold answer has been shown, and a search after."""
    if any(values):
        return Guidance("stop") if situation.action == "search" else None
    return Guidance("continue") if situation.action == "answer" and situation.turns_left >= 2 else None
