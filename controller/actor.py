"""The controller as Ray actors."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import ray

from controller.service import UtilityController
from deepcontrol_core.control import Assessment, Candidate, Situation, Verdict
from deepcontrol_core.evidence import Passage, Retriever
from deepcontrol_core.records import Guidance
from deepcontrol_core.settings import ControlSettings


def start_controllers(settings: ControlSettings, retriever: Retriever, names: Sequence[str]) -> list[Any]:
    """Being stateless, a lost replica simply restarts, and its calls are tried again."""
    actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=8)(UtilityController)
    return [actor.options(name=name).remote(settings, retriever) for name in names]


class ControllerClient:
    """A `Controller` that spreads its calls over the replicas of these names."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @cached_property
    def actors(self) -> list[Any]:
        return [ray.get_actor(name) for name in self.names]

    async def assess(
        self, found: Sequence[Passage], earlier: Sequence[str], shown: set[str], answers: Sequence[str]
    ) -> Assessment:
        return await random.choice(self.actors).assess.remote(found, earlier, shown, answers)

    async def resolve(
        self, candidates: Sequence[Candidate], numbers: Mapping[str, int], shown: set[str]
    ) -> Guidance | None:
        return await random.choice(self.actors).resolve.remote(candidates, numbers, shown)

    async def review(self, situation: Situation) -> Verdict:
        return await random.choice(self.actors).review.remote(situation)
