"""The rollout worker as a Ray actor."""

import asyncio
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from actors.engines.interface import EngineDiedError, EngineOptions, start_engine
from deepcontrol_core.control import Controller
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Request, Trajectory, Weights
from deepcontrol_core.settings import Settings

if TYPE_CHECKING:
    from actors.worker import RolloutWorker


@contextmanager
def _restart_with_the_engine() -> Iterator[None]:
    try:
        yield
    except EngineDiedError:
        traceback.print_exc()
        os._exit(1)  # Ray starts this actor again, and sends it the calls that were lost


def _start_worker(
    settings: Settings,
    options: EngineOptions,
    locate_model: Callable[[], str],
    retriever: Retriever,
    controller: Controller | None,
) -> RolloutWorker:
    # Imported here so that the driver, which only makes handles, does not wait for them.
    from actors.chat import Chat, load_tokenizer
    from actors.worker import RolloutWorker

    options = replace(options, model=locate_model())
    chat = Chat(load_tokenizer(options.model), settings.protocol)
    return RolloutWorker(settings, start_engine(options), chat, retriever, controller)


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=8, max_concurrency=100_000)
class RolloutActor:
    def __init__(self, settings: Settings, options: EngineOptions, *services: Any) -> None:
        """The arguments are those of `_start_worker`."""
        self._start = partial(_start_worker, settings, options, *services)
        # A replacement that shares its GPU waits for its first call: until then, the learner may fill it.
        waits = options.sleeps and ray.get_runtime_context().was_current_actor_reconstructed
        self._base: ray.ObjectRef | None = None
        self._loading = asyncio.Lock()
        self._worker = None if waits else self._start()

    @property
    def worker(self) -> "RolloutWorker":  # noqa: UP037 (Ray's pickler evaluates an actor's annotations.)
        self._worker = self._worker or self._start()
        return self._worker

    async def run(self, request: Request, weights: list[ray.ObjectRef]) -> Trajectory | None:
        """`weights` is wrapped in a list so that Ray fetches it only if a restart has left us behind.

        Returns None if it has, and there are no weights.
        """
        if request.version != self.worker.version:
            if not weights:
                return None
            await self.load(weights)
        with _restart_with_the_engine():
            return await self.worker.run(request)

    async def load(self, weights: list[ray.ObjectRef]) -> None:
        """Takes nothing, or whole weights, or adapters after the weights that they belong to."""
        async with self._loading:
            with _restart_with_the_engine():
                if len(weights) > 1 and weights[0] != self._base:
                    await self.worker.load(await weights[0])
                    self._base = weights[0]
                if weights:
                    await self.worker.load(await weights[-1])

    @ray.method(max_task_retries=0)  # the learner would not send again
    async def receive(self, header: Weights, parcel: Any) -> None:
        with _restart_with_the_engine():
            await self.worker.load(header, parcel)

    async def sleep(self) -> None:
        if self._worker:
            with _restart_with_the_engine():
                await self.worker.sleep()

    async def demonstrate(self, request: Request) -> Trajectory | None:
        from actors.teacher import demonstrate

        return await demonstrate(request, self.worker.chat, self.worker.retriever)
