"""One run of the learning benchmark: from the warm start, scored on held-out questions as it goes."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actors.worker import RolloutWorker
from benchmarks.learning.local import publish, run_episodes, start_worker
from benchmarks.learning.start import Start
from controller.schedule import Schedule
from deepcontrol.training.batches import evaluation_requests, step_requests
from deepcontrol.training.metrics import answer_metrics, mean, step_metrics
from deepcontrol_core.records import Question, Trajectory
from deepcontrol_core.settings import Settings
from learner.learner import Learner
from learner.ranks import Ranks

POINTS = 5  # evaluations after the start
QUESTIONS = 200
LEAST_CONTROL = 0.1  # under annealing by need, which must go on measuring it


class Run:
    def __init__(self, start: Start, settings: Settings, by_need: bool = False) -> None:
        self.start, self.settings, self.by_need = start, settings, by_need
        self.retriever = start.retriever(settings.retrieval.retriever)
        self.worker: RolloutWorker = start_worker(settings, self.retriever)
        self.learner = Learner(settings, Ranks())
        self.schedule = Schedule(settings.control, settings.train.steps, settings.seed)
        self.steps: list[dict[str, Any]] = []

    async def train(self, held_out: Sequence[Question]) -> dict[str, Any]:
        train, seconds = self.settings.train, 0.0
        curve = [{"episodes": 0, "seconds": 0} | await self.score(held_out[:QUESTIONS], 0)]
        for step in range(1, train.steps + 1):
            began = time.process_time()
            self.steps.append(await self.step(step))
            seconds += time.process_time() - began
            if step * POINTS % train.steps == 0:
                spent = {"episodes": step * train.questions * train.samples, "seconds": seconds}
                curve.append(spent | await self.score(held_out[:QUESTIONS], step))
        # Withdrawing control lowers the training reward, so collapse is judged without control.
        scores = [point["em"] for point in curve]
        return {
            "curve": curve,
            "collapsed": scores[-1] < max(scores) / 2,
            "malformed": mean(step["violations"] for step in self.steps),
            "steps": self.steps,
        }

    async def step(self, step: int) -> dict[str, Any]:
        schedule = self._as_needed() if self.by_need else self.schedule
        requests = step_requests(self.start.train, self.settings, schedule, step, step - 1)
        episodes = await run_episodes(self.worker, requests)
        metrics = self.learner.step(episodes) | {"control_probability": schedule.probability(step)}
        await publish(self.learner, self.worker, step)
        return metrics | step_metrics(episodes, self.settings.reward)

    def _as_needed(self) -> Schedule:
        """Control falls with the share of controlled episodes in which an action is overruled."""
        if not self.steps:
            return self.schedule
        now, at_first = (
            sum(s["guidance_stop"] + s["guidance_continue"] for s in steps)
            / (sum(s["controlled"] for s in steps) or 1)
            for steps in (self.steps[-3:], self.steps[:3])
        )
        share = max(self.schedule.probability(1) * min(now / (at_first or 1), 1), LEAST_CONTROL)
        return replace(self.schedule, settings=replace(self.settings.control, schedule=(share,)))

    async def score(self, questions: Sequence[Question], version: int) -> dict[str, Any]:
        self.worker.retriever = self.start.retriever(self.settings.retrieval.retriever, held_out=True)
        episodes = await run_episodes(self.worker, evaluation_requests(questions, version))
        self.worker.retriever = self.retriever
        kinds = Counter(question.data_source for question in questions)
        by_hops = {
            kind: answer_metrics([t for t in episodes if t.request.question.data_source == kind])["em"]
            for kind in sorted(kinds)
        }
        return answer_metrics(episodes) | by_hops | {"evidence_tokens": mean(map(evidence_tokens, episodes))}


def evidence_tokens(trajectory: Trajectory) -> int:
    """All that the episode was sent after its prompt."""
    return int((~trajectory.sampled[trajectory.turns[0].start :]).sum())
