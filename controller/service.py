"""The controller. It holds no episode state and never calls a worker, so any replica can take any call."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from controller import rules, signals
from controller.bridges import is_bridge
from controller.utility import effectiveness, novelty, utility
from deepcontrol_core.control import Assessment, Candidate, Situation, Verdict
from deepcontrol_core.evidence import Passage, Retriever
from deepcontrol_core.records import Guidance
from deepcontrol_core.settings import ControlSettings


class UtilityController:
    def __init__(self, settings: ControlSettings, retriever: Retriever) -> None:
        self.settings = settings
        self.retriever = retriever

    async def assess(
        self, found: Sequence[Passage], earlier: Sequence[str], shown: set[str], answers: Sequence[str]
    ) -> Assessment:
        """Without `answers`, the episode is only being scored, and there are no candidates."""
        if not found:
            return Assessment(0.0, [])
        novelties = await self.novelties([passage.id for passage in found], earlier)
        # Scoring holds up the next turn, so skip passages that no gain could make a target.
        candidates = [
            Candidate(passage, new)
            for passage, new in zip(found, novelties, strict=True)
            if answers
            and self.settings.resolution
            and passage.id not in shown
            and utility(new, self.settings.gain_ceiling, self.settings) > self.settings.expand_above
        ][: self.settings.max_candidates]
        if self.settings.bridges:
            leads = await asyncio.gather(*(is_bridge(c.passage, answers, self.retriever) for c in candidates))
            candidates = [replace(c, is_bridge=lead) for c, lead in zip(candidates, leads, strict=True)]
        return Assessment(fmean(novelties), candidates)

    async def resolve(
        self, candidates: Sequence[Candidate], numbers: Mapping[str, int], shown: set[str]
    ) -> Guidance | None:
        return rules.resolution(candidates, numbers, shown, self.settings)

    async def review(self, situation: Situation) -> Verdict:
        utilities = signals.measure(situation, self.settings)
        return Verdict(
            [effectiveness(step.gain, self.settings) for step in situation.steps],
            utilities,
            rules.extent(situation, utilities, self.settings),
        )

    async def novelties(self, found: list[str], earlier: Sequence[str]) -> list[float]:
        if not earlier:
            return [1.0] * len(found)
        vectors = await self.retriever.vectors([*found, *dict.fromkeys(earlier)])
        background = await self.retriever.background_distance() if self.settings.calibrate else 1.0
        new, old = vectors[: len(found)], vectors[len(found) :]
        return novelty(new, old, self.settings.neighbours, background).tolist()
