"""When to step in: extent control (stop, continue) and resolution control (expand)."""

from collections.abc import Mapping, Sequence

from controller.utility import utility
from deepcontrol_core.control import Candidate, Rule, Situation
from deepcontrol_core.evidence import next_to_open
from deepcontrol_core.extensions import Extension
from deepcontrol_core.records import Guidance, SearchStep
from deepcontrol_core.settings import ControlSettings

TURNS_TO_RECOVER = 3  # search, expand, answer


def extent(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> Guidance | None:
    """Returns the guidance of the first rule that gives any, while the episode has room to obey it."""
    if (
        not settings.extent
        or situation.action not in ("search", "answer")
        or situation.turns_left < 1
        or situation.interventions >= settings.max_interventions
    ):
        return None
    return next(filter(None, (ask(name, situation, utilities, settings) for name in settings.rules)), None)


def ask(
    name: str, situation: Situation, utilities: Sequence[float], settings: ControlSettings
) -> Guidance | None:
    """Returns the guidance of one built-in or user's rule."""
    rule = Extension.load("control.rules", name, RULES)
    if (guidance := rule(situation, utilities, settings)) is None:
        return None
    if not isinstance(guidance, Guidance) or guidance.kind not in ("stop", "continue"):
        raise rule.error(f'returned {guidance!r}. Return Guidance("stop"), Guidance("continue") or None.')
    return guidance


def stop(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> Guidance | None:
    is_due = situation.action == "search" and should_stop(situation, utilities, settings)
    return Guidance("stop") if is_due else None


def resume(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> Guidance | None:
    is_due = situation.action == "answer" and should_continue(situation, utilities, settings)
    return Guidance("continue") if is_due else None


RULES: dict[str, Rule] = {"stop": stop, "continue": resume}


def should_stop(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> bool:
    """The answer has been found, and searching has stopped paying. Either condition can be turned off."""
    least, most = settings.stop_gold_above, settings.stop_below
    return (
        situation.turns_left >= 1
        and len(utilities) >= settings.stop_window
        and (most is None or max(utilities[-settings.stop_window :]) < most)
        and (least is None or any(_found(step, least, settings) for step in situation.steps))
    )


def _found(step: SearchStep, least: float, settings: ControlSettings) -> bool:
    """The gain matters, since an answer that the question itself offers ("A or B?") is likely all along."""
    return step.gold_score is not None and step.gold_score > least and step.gain > settings.gain_floor


def should_continue(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> bool:
    """Searching still pays, and the evidence does not yet point at the answer."""
    gold_score = situation.steps[-1].gold_score if situation.steps else None
    return (
        situation.turns_left >= TURNS_TO_RECOVER
        and len(utilities) >= (1 if settings.continue_early else settings.continue_window)
        and min(utilities[-settings.continue_window :]) >= settings.continue_above
        and gold_score is not None
        and gold_score <= settings.continue_gold_below
    )


def resolution(
    candidates: Sequence[Candidate], numbers: Mapping[str, int], shown: set[str], settings: ControlSettings
) -> Guidance | None:
    """For each target that is still unread, the deepest node above it that the agent has an id for."""
    unread = [target.passage for target in targets(candidates, settings) if target.passage.id not in shown]
    ids = dict.fromkeys(
        number for passage in unread for number in next_to_open((*passage.path, passage.id), numbers)
    )
    return Guidance("expand", tuple(ids)) if ids else None


def targets(candidates: Sequence[Candidate], settings: ControlSettings) -> list[Candidate]:
    """The passages that give the answer or, while it is out of reach, those that lead to it."""
    worth = {candidate: utility(candidate.novelty, candidate.gain, settings) for candidate in candidates}
    # Effectiveness saturates, so the raw gain breaks ties.
    ranked = sorted(candidates, key=lambda candidate: (worth[candidate], candidate.gain), reverse=True)
    least = settings.expand_gold_above
    giving = [
        c for c in ranked if worth[c] > settings.expand_above and (least is None or c.gold_score > least)
    ]
    leading = [c for c in candidates if c.is_bridge and c.gold_score - c.gain <= settings.continue_gold_below]
    return (giving or leading)[: settings.max_targets]
