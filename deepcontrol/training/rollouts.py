"""The pool of rollout workers, as the driver sees it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import ray

from actors.actor import RolloutActor
from deepcontrol.cluster.job import Job
from deepcontrol.cluster.layout import Layout
from deepcontrol.cluster.mirror import Mirror
from deepcontrol.console import warn
from deepcontrol_core.control import Controller
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.records import Request, Trajectory, Weights

MAX_FAILED_SHARE = 0.25  # of a step's episodes; up to here, those that the retriever failed are just dropped
PAUSE_SECONDS = 10


async def _pause(problem: str, patience: float, give_up: float) -> None:
    if time.monotonic() >= give_up:
        raise TrainingError(f"{problem}, and was not back within {patience:g} s (train.patience).")
    warn(f"{problem}. Waiting for it.")
    await asyncio.sleep(min(PAUSE_SECONDS, patience))


class Rollouts:
    def __init__(
        self,
        job: Job,
        layout: Layout,
        controller: Controller | None = None,
        places: Sequence[dict[str, Any]] = (),
    ) -> None:
        """`places` has Ray's options for each worker, where they differ from the layout's."""
        self.job = job
        model = Mirror(layout.settings.model)
        self.workers = [
            RolloutActor.options(name=f"{job.name}/rollout-{index}", **options).remote(  # type: ignore[attr-defined]
                layout.settings, layout.engine, model.here, job.retriever, controller
            )
            for index, options in enumerate(places or [layout.worker_options] * layout.workers)
        ]
        job.actors += self.workers
        self.version = 0
        self._weights: list[ray.ObjectRef] = []
        self._store: Callable[[], ray.ObjectRef] | None = None
        self._busy = [0] * layout.workers
        self._capacity = layout.settings.rollout.concurrency
        self._freed = asyncio.Condition()

    async def ready(self) -> None:
        await self._on_all("starting", lambda worker: worker.load.remote([]))

    async def publish(self, version: int, weights: list[ray.ObjectRef]) -> None:
        """Returns when every worker has loaded and verified the weights. Adapters follow their base."""
        await self._on_all("loading weights", lambda worker: worker.load.remote(weights))
        self.version, self._weights, self._store = version, weights, None

    def note_delivered(self, version: int, store: Callable[[], ray.ObjectRef]) -> None:
        """`store` puts these weights in the object store, once, if a replaced worker needs them."""
        self.version, self._weights, self._store = version, [], store

    async def deliver(self, header: Weights, parcels: Sequence[Any]) -> None:
        """Gives each worker its parcel of the weights that are about to be published."""
        own = dict(zip(self.workers, parcels, strict=True))
        await self._on_all("receiving weights", lambda worker: worker.receive.remote(header, own[worker]))

    async def sleep(self) -> None:
        await self._on_all("going to sleep", lambda worker: worker.sleep.remote())

    async def run(
        self, requests: Sequence[Request], done: Callable[[Trajectory], None] = lambda trajectory: None
    ) -> list[Trajectory]:
        """One trajectory for each request, in order. `done` sees each as it finishes."""
        return await self._spread(requests, self._run_one, done)

    async def run_patiently(
        self,
        requests: Sequence[Request],
        patience: float,
        retries: int = 0,
        done: Callable[[Trajectory], None] = lambda trajectory: None,
    ) -> list[Trajectory]:
        """As `run`, but while the retriever fails most episodes, pauses and runs those again.

        If it fails only a few, they are tried again `retries` times.
        """
        trajectories, give_up = await self.run(requests, done), time.monotonic() + patience
        while True:
            failed = [i for i, trajectory in enumerate(trajectories) if trajectory.failed]
            if len(failed) <= MAX_FAILED_SHARE * len(requests):
                if not (failed and retries):
                    return trajectories
                retries -= 1
            else:
                await _pause(
                    f"The retriever failed {len(failed)} of {len(requests)} episodes", patience, give_up
                )
            for index, trajectory in zip(failed, await self.run([requests[i] for i in failed]), strict=True):
                trajectories[index] = trajectory

    async def demonstrate(self, requests: Sequence[Request]) -> list[Trajectory]:
        """Scripted episodes, for those requests where the teacher finds the evidence."""
        results = await self._spread(
            requests, lambda i, r: self._episode(i, "demonstrate", r), lambda _: None
        )
        return [trajectory for trajectory in results if trajectory]

    async def _run_one(self, index: int, request: Request) -> Trajectory:
        trajectory = await self._episode(index, "run", request, self._weights)
        if trajectory is None and self._store:
            self._weights = [self._store()]
            trajectory = await self._episode(index, "run", request, self._weights)
        if trajectory is None:
            raise TrainingError(f"Rollout worker {index} lacks weights {request.version}; none are stored.")
        return trajectory

    async def _episode(self, index: int, method: str, *arguments: Any) -> Trajectory | None:
        call = getattr(self.workers[index], method).remote(*arguments)
        return await self.job.call(f"Rollout worker {index}: an episode", call)

    async def _on_all(self, phase: str, call: Callable[[Any], Any]) -> None:
        calls = (self.job.call(f"Rollout worker {i}: {phase}", call(w)) for i, w in enumerate(self.workers))
        await asyncio.gather(*calls)

    async def _spread(self, requests: Sequence[Request], call: Callable, done: Callable) -> list:
        """A group goes whole to the least busy worker, whose prefix cache then serves all of it."""

        async def episode(index: int, request: Request) -> Any:
            result = await call(index, request)
            done(result)
            async with self._freed:
                self._busy[index] -= 1
                self._freed.notify()
            return result

        tasks = []
        try:
            async with asyncio.TaskGroup() as running:
                for _, group in groupby(requests, lambda request: request.group):
                    async with self._freed:
                        await self._freed.wait_for(lambda: min(self._busy) < self._capacity)
                    index = self._busy.index(min(self._busy))
                    for request in group:
                        self._busy[index] += 1
                        tasks.append(running.create_task(episode(index, request)))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]
