"""The learner as Ray actors: one, or one a rank, behind a single interface."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np
import ray

from deepcontrol_core.settings import Settings


@ray.remote(num_cpus=0)
class LearnerRank:
    def host(self, ranks: int) -> tuple[str, int]:
        """Opens the store that the ranks meet at, on the address that Ray already uses."""
        from torch.distributed import TCPStore

        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        self.store = TCPStore(
            address, port, ranks, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def start(self, settings: Settings, rank: int, ranks: int, meeting: tuple[str, int] | None) -> None:
        import torch.distributed as dist
        from transformers.utils.logging import disable_progress_bar

        from learner.learner import Learner
        from learner.ranks import Ranks

        disable_progress_bar()
        if meeting:
            store = dist.TCPStore(*meeting, ranks) if rank else self.store
            backend = "nccl" if settings.device == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
        self.learner = Learner(settings, Ranks(settings.device, settings.dtype))

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self.learner, method)(*arguments)

    def state(self) -> Iterator[np.ndarray]:
        yield from self.learner.state()


class LearnerGroup:
    """Makes each call on every rank, and answers with rank 0's result."""

    def __init__(self, ranks: int, name: str, **options: Any) -> None:
        self.actors = [
            LearnerRank.options(name=f"{name}/learner-{rank}", **options).remote()  # type: ignore[attr-defined]
            for rank in range(ranks)
        ]

    async def start(self, settings: Settings) -> None:
        ranks = len(self.actors)
        meeting = await self.actors[0].host.remote(ranks) if ranks > 1 else None
        await asyncio.gather(
            *(a.start.remote(settings, rank, ranks, meeting) for rank, a in enumerate(self.actors))
        )

    async def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Learner`."""
        shared = [ray.put(argument) for argument in arguments] if len(self.actors) > 1 else arguments
        return (await asyncio.gather(*(actor.call.remote(method, *shared) for actor in self.actors)))[0]

    def weights(self, version: int, probe: list[int]) -> ray.ObjectRef:
        """Left in the object store, for the workers to fetch."""
        return next(iter([actor.call.remote("weights", version, probe) for actor in self.actors]))

    async def state(self) -> AsyncIterator[np.ndarray]:
        """Checkpoint shards, through the caller, so that the learner needs no view of the run's folder."""
        streams = [
            actor.state.options(_generator_backpressure_num_objects=2).remote() for actor in self.actors
        ]
        for stream in streams:
            async for shard in stream:
                yield await shard
