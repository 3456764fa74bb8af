"""The learner as Ray actors: one, or one a rank, behind a single interface."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import ray

from deepcontrol_core.settings import Settings


@ray.remote(num_cpus=0)
class LearnerRank:
    def host(self) -> tuple[str, int]:
        """Opens the store that ranks and engines meet at, on the address that Ray already uses."""
        from torch.distributed import TCPStore

        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        self.store = TCPStore(
            address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def start(
        self,
        settings: Settings,
        locate_model: Callable[[], str],
        rank: int,
        ranks: int,
        meeting: tuple[str, int] | None,
    ) -> None:
        import torch
        import torch.distributed as dist

        from learner.learner import Learner
        from learner.ranks import Ranks

        settings = replace(settings, model=locate_model())
        if settings.learner.offload and settings.device == "cuda":  # the optimiser then runs on the CPU
            torch.set_num_threads(settings.threads or max(1, (os.cpu_count() or 1) // min(ranks, 8)))
        if meeting:
            on_gpu = "cuda:nccl,cpu:gloo" if settings.learner.offload else "nccl"
            backend = on_gpu if settings.device == "cuda" else "gloo"
            # Another rank may still be copying the model or, later, handing over a checkpoint.
            timeout = timedelta(seconds=settings.train.deadline)
            store = dist.TCPStore(*meeting, timeout=timeout)
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
        self.learner = Learner(settings, Ranks(settings.device, settings.dtype))

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.learner, method)(*arguments)

    def state(self) -> Iterator[np.ndarray]:
        yield from self.learner.state()


class LearnerGroup:
    """Makes each call on every rank, and answers with rank 0's result."""

    def __init__(self, name: str, places: Sequence[dict[str, Any]]) -> None:
        """`places` has Ray's options for each rank."""
        self.actors = [
            LearnerRank.options(name=f"{name}/learner-{rank}", **options).remote()  # type: ignore[attr-defined]
            for rank, options in enumerate(places)
        ]
        self._meeting: tuple[str, int] | None = None

    async def meeting(self) -> tuple[str, int]:
        self._meeting = self._meeting or await self.actors[0].host.remote()
        return self._meeting

    async def start(self, settings: Settings, locate_model: Callable[[], str]) -> None:
        """Each rank calls `locate_model` for the model's name on its own machine."""
        ranks = len(self.actors)
        meeting = await self.meeting() if ranks > 1 or settings.learner.offload else None
        await asyncio.gather(
            *(
                a.start.remote(settings, locate_model, rank, ranks, meeting)
                for rank, a in enumerate(self.actors)
            )
        )

    async def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Learner`."""
        return (await self.call_each(method, *arguments))[0]

    async def call_each(self, method: str, *arguments: Any) -> list[Any]:
        shared = [ray.put(argument) for argument in arguments] if len(self.actors) > 1 else arguments
        return await asyncio.gather(*(actor.call.remote(method, *shared) for actor in self.actors))

    def stored(self, method: str, *arguments: Any) -> ray.ObjectRef:
        """As `call`, but the result is left in the object store, for the workers to fetch."""
        return next(iter([actor.call.remote(method, *arguments) for actor in self.actors]))

    async def state(self) -> AsyncIterator[np.ndarray]:
        """Checkpoint shards, through the caller, so that the learner needs no view of the run's folder."""
        streams = [
            actor.state.options(_generator_backpressure_num_objects=2).remote() for actor in self.actors
        ]
        for stream in streams:
            async for shard in stream:
                yield await shard
