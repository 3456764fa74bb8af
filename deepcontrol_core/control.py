"""How a rollout worker talks to the controller, which keeps no state: each call brings what it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from deepcontrol_core.evidence import Passage
from deepcontrol_core.records import ActionKind, Guidance, Question, SearchStep, Turn
from deepcontrol_core.settings import ControlSettings

NO_QUESTION = Question("", "", ())


@dataclass(frozen=True)
class Candidate:
    """A retrieved passage that may be worth opening."""

    passage: Passage
    novelty: float
    gain: float = 0.0  # in the gold score, were it shown; the worker measures it
    gold_score: float = 0.0  # with that gain
    is_bridge: bool = False  # it names another source, which holds the answer


@dataclass(frozen=True)
class Assessment:
    novelty: float
    candidates: list[Candidate]  # for the worker to score


@dataclass(frozen=True)
class Situation:
    """An episode at the moment that the agent searches or answers."""

    action: ActionKind
    steps: Sequence[SearchStep]  # all finished, each with its novelty, gain and gold score
    turns_left: int  # after this one
    interventions: int
    question: Question = NO_QUESTION
    turns: Sequence[Turn] = ()  # the last one holds the action, which has not run yet


# A signal returns what each of the situation's steps was worth.
type Signal = Callable[[Situation, ControlSettings], Sequence[float]]
# A rule is also given the signal's values. It returns guidance that overrules the action, or None.
type Rule = Callable[[Situation, Sequence[float], ControlSettings], Guidance | None]


@dataclass(frozen=True)
class Verdict:
    effectiveness: list[float]  # one for each step
    utility: list[float]
    guidance: Guidance | None


class Controller(Protocol):
    async def assess(
        self, found: Sequence[Passage], earlier: Sequence[str], shown: set[str], answers: Sequence[str]
    ) -> Assessment:
        """A search's novelty against the passages of earlier steps, and which passages to score."""

    async def resolve(
        self, candidates: Sequence[Candidate], numbers: Mapping[str, int], shown: set[str]
    ) -> Guidance | None:
        """What to expand next, given the ids that the agent has seen and the passages that it has read."""

    async def review(self, situation: Situation) -> Verdict:
        """The steps' utilities, and whether to overrule the action."""
