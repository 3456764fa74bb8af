"""An episode's side of control: it measures what the controller asks for, and passes on its guidance."""

import asyncio
from dataclasses import replace

from actors.episode import ANSWER_TOKENS, Episode, Guide
from actors.gold import GoldScorer
from actors.view import Observation
from deepcontrol_core.control import Candidate, Controller, Situation
from deepcontrol_core.protocol import Action, fill
from deepcontrol_core.records import ActionKind, Guidance, SearchStep


class Steering(Guide):
    def __init__(self, controller: Controller, gold: GoldScorer, steer: bool) -> None:
        self.controller = controller
        self.gold = gold
        self.steer = steer  # or only score
        self.candidates: list[Candidate] = []
        self.measurements: list[tuple[SearchStep, asyncio.Future]] = []

    async def observe(self, episode: Episode, seen: Observation) -> Guidance | None:
        context, step, view = list(episode.tokens), episode.steps[-1], episode.view
        # "Before" already holds the policy's own words, so a guess in its query earns nothing. The pair is
        # not needed until the step ends, so it is computed while the policy writes its next turn.
        before, after = (
            self.gold.after(context, text) for text in (fill(seen.template, items=""), seen.text)
        )
        self.measurements.append((step, asyncio.gather(before, after)))
        if (found := seen.found) is not None:
            earlier = [passage for past in episode.steps[:-1] for passage in past.passages]
            answers = episode.request.question.golden_answers if self.steer else ()
            assessment = await self.controller.assess(found, earlier, view.read, answers)
            step.novelty = assessment.novelty
            self.candidates = await self._try_out(assessment.candidates, episode, context, seen.text)
            step.candidates = [(c.passage.corpus_id, c.novelty, c.gain) for c in self.candidates]
            step.bridges = [c.passage.corpus_id for c in self.candidates if c.is_bridge]
        if not self.candidates:
            return None
        return await self.controller.resolve(self.candidates, view.numbers, view.read)

    async def review(self, episode: Episode, action: Action) -> Guidance | None:
        guidance = await self._score_steps(episode, action.kind)
        return guidance if self.steer else None

    async def finish(self, episode: Episode) -> None:
        if self.measurements:
            await self._score_steps(episode, "malformed")

    async def _try_out(
        self, candidates: list[Candidate], episode: Episode, context: list[int], results: str
    ) -> list[Candidate]:
        """Each candidate's gain: the gold score with it under the results, less that with an empty slot."""
        if not candidates:
            return []
        previews = [
            episode.view.preview([c.passage], episode.protocol.observation_tokens) for c in candidates
        ]
        base = await self.gold.after(context, f"{results}\n{fill(previews[0].template, items='')}")
        scores = await asyncio.gather(*(self.gold.after(context, f"{results}\n{p.text}") for p in previews))
        episode.steps[-1].base_score = base
        return [replace(c, gain=s - base, gold_score=s) for c, s in zip(candidates, scores, strict=True)]

    async def _score_steps(self, episode: Episode, action: ActionKind) -> Guidance | None:
        for step, measurement in self.measurements:
            before, after = await measurement
            step.gain, step.gold_score = step.gain + after - before, after
        self.measurements.clear()
        if not episode.steps:
            return None
        # Turns are no use without tokens: a stop needs an answer's worth, a continue an observation's too.
        needed = 2 * ANSWER_TOKENS + (episode.protocol.observation_tokens if action == "answer" else 0)
        has_room = episode.room > needed
        interventions = sum(turn.overruled for turn in episode.turns)
        turns_left = episode.turns_left if has_room else 0
        situation = Situation(
            action, episode.steps, turns_left, interventions, episode.request.question, episode.turns
        )
        verdict = await self.controller.review(situation)
        for step, *scores in zip(episode.steps, verdict.effectiveness, verdict.utility, strict=True):
            step.effectiveness, step.utility = scores
        return verdict.guidance
