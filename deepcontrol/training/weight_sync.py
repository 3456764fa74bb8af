"""Gets each version of the policy from the learner to every rollout worker."""

import asyncio
import secrets
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import ray

from deepcontrol.cluster.layout import Layout
from deepcontrol.console import warn
from deepcontrol.training.rollouts import Rollouts
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.records import Weights
from learner.actor import LearnerGroup

if TYPE_CHECKING:
    from actors.engines.transfer import Parcel


class WeightSync:
    def __init__(self, learner: LearnerGroup, rollouts: Rollouts, layout: Layout, probe: list[int]) -> None:
        self.learner, self.rollouts, self.layout, self.probe = learner, rollouts, layout, probe
        self.direct = layout.settings.rollout.sync == "direct"
        self._takes_adapters = layout.engine.kind == "transformers" and not self.direct
        self._base: list[ray.ObjectRef] = []

    async def publish(self, version: int) -> None:
        """Returns when every worker has verified the weights.

        A worker that is replaced later takes them from the object store. After a direct transfer, that
        copy is made only then, unless the learner is about to move on to the next version.
        """
        if self._takes_adapters and await self.rollouts.job.call(
            "The learner: publishing", self.learner.call("has_plain_adapters")
        ):
            if self.layout.settings.warm_start.episodes:  # The warm start has been merged into the base.
                self._base = self._base or [self.learner.stored("base_weights", self.probe)]
            await self.rollouts.publish(
                version, [*self._base, self.learner.stored("adapters", version, self.probe)]
            )
            return
        if self.direct:
            try:
                await self._transfer(version)
            except (TrainingError, ray.exceptions.RayError) as error:
                warn(f"Weights go through the object store from now on, as the direct way failed: {error}")
                self.direct = False
        store = cache(partial(self.learner.stored, "weights", version, self.probe))
        if not self.direct:
            await self.rollouts.publish(version, [store()])
            return
        if self.layout.settings.train.max_staleness:
            store()
        self.rollouts.note_delivered(version, store)

    async def _transfer(self, version: int) -> None:
        from actors.engines.transfer import Broadcast, Shared

        settings, job = self.layout.settings, self.rollouts.job
        await self.rollouts.ready()  # one that is restarting could not take part
        header: Weights = await job.call(
            "The learner: publishing", self.learner.call("describe", version, self.probe)
        )
        parcels: list[Parcel]
        if settings.rollout.colocate:
            parcels = await job.call("The learner: sharing", self.learner.call_each("send", Shared.of))
            await self.rollouts.deliver(header, parcels)
            return
        size, workers = settings.rollout.tensor_parallel, self.layout.workers
        meeting, key = await self.learner.meeting(), secrets.token_hex(8)
        broadcast = Broadcast(meeting, key, 1 + workers * size, header.shapes, settings.dtype)
        parcels = [replace(broadcast, first_rank=1 + index * size) for index in range(workers)]
        await asyncio.gather(
            job.call("The learner: broadcasting", self.learner.call("send", broadcast.send)),
            self.rollouts.deliver(header, parcels),
        )
