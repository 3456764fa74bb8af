"""When to step in: extent control (stop, continue) and resolution control (expand)."""

from collections.abc import Mapping, Sequence

from controller.utility import utility
from deepcontrol_core.control import Candidate, Situation
from deepcontrol_core.records import Guidance
from deepcontrol_core.settings import ControlSettings

TURNS_TO_RECOVER = 3  # search, expand, answer


def extent(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> Guidance | None:
    if not settings.extent or situation.interventions >= settings.max_interventions:
        return None
    if situation.action == "search" and should_stop(situation, utilities, settings):
        return Guidance("stop")
    if situation.action == "answer" and should_continue(situation, utilities, settings):
        return Guidance("continue")
    return None


def should_stop(situation: Situation, utilities: Sequence[float], settings: ControlSettings) -> bool:
    """Searching has stopped paying, and not merely because the agent has yet to find anything."""
    least = settings.stop_gold_above
    return (
        situation.turns_left >= 1
        and len(utilities) >= settings.stop_window
        and max(utilities[-settings.stop_window :]) < settings.stop_below
        and (least is None or any(s.gold_score is not None and s.gold_score > least for s in situation.steps))
    )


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
    worth = {candidate: utility(candidate.novelty, candidate.gain, settings) for candidate in candidates}
    # Effectiveness saturates, so the raw gain breaks ties.
    ranked = sorted(candidates, key=lambda candidate: (worth[candidate], candidate.gain), reverse=True)
    ids = []
    for target in ranked[: settings.max_targets]:
        if worth[target] > settings.expand_above and target.passage.id not in shown:
            ids += [numbers[node] for node in target.passage.path if node in numbers][-1:]
    return Guidance("expand", tuple(dict.fromkeys(ids))) if ids else None
