"""A rollout worker: one engine, many episodes at once, and the guarantee that it runs the right weights."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from safetensors import safe_open

from actors.chat import Chat
from actors.engines.interface import Engine
from actors.engines.transfer import Files, Parcel
from actors.episode import Episode, Guide
from actors.gold import GoldScorer
from actors.policy import SampledPolicy
from actors.steering import Steering
from deepcontrol_core.citations import is_unanswerable
from deepcontrol_core.control import Controller
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Request, Trajectory, Weights
from deepcontrol_core.settings import Settings

# The mean log-probability gap on the probe that rounding alone can explain.
PROBE_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.15}


class RolloutWorker:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        chat: Chat,
        retriever: Retriever,
        controller: Controller | None,
    ) -> None:
        self.settings = settings
        self.engine = engine
        self.chat = chat
        self.retriever = retriever
        self.controller = controller
        self.version: int | None = 0  # 0 is the model as it was loaded; None is asleep, or unverified
        self._episodes = 0
        self._changed = asyncio.Condition()

    async def run(self, request: Request) -> Trajectory:
        async with self._changed:
            if request.version != self.version:
                raise TrainingError(f"A worker with weights {self.version} was asked for {request.version}.")
            self._episodes += 1
        try:
            policy = SampledPolicy(self.engine, self.settings.rollout.temperature)
            return await Episode(request, self.chat, self.retriever, policy, self._guide(request)).run()
        finally:
            async with self._changed:
                self._episodes -= 1
                self._changed.notify_all()

    async def load(self, weights: Weights, parcel: Parcel | None = None) -> None:
        """Waits for the running episodes, takes the weights, and proves that it matches the learner."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._episodes == 0 or self.version == weights.version)
            if self.version == weights.version:
                return
            self.version = None
            with nullcontext(parcel) if parcel else _as_files(weights) as source:
                await (self.engine.load_adapters if weights.adapters else self.engine.load)(source)
            logprobs = await self.engine.score(weights.probe[:1], weights.probe[1:])
            gap = np.abs(np.subtract(logprobs, weights.probe_logprobs)).mean()
            if not gap <= PROBE_TOLERANCE[self.settings.dtype]:
                raise TrainingError(
                    f"With weights {weights.version}, the engine's log-probabilities are {gap:.3g} from the "
                    "learner's, so it is not running the policy that is being trained."
                )
            self.version = weights.version

    async def sleep(self) -> None:
        """Leaves the GPU to the learner. New weights wake the engine."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._episodes == 0)
            self.version = None
            await self.engine.sleep()

    def _guide(self, request: Request) -> Guide:
        # The controller steers towards a gold answer, so it has nothing to say where there is none.
        is_free = request.mode == "autonomous" or is_unanswerable(request.question.golden_answers)
        if is_free or self.controller is None:
            return Guide()
        gold = GoldScorer(self.engine, self.chat, request.question.golden_answers, self.settings.control)
        return Steering(self.controller, gold, steer=request.mode == "controlled")


@contextmanager
def _as_files(weights: Weights) -> Iterator[Parcel]:
    with tempfile.TemporaryDirectory(prefix="deepcontrol-weights-") as folder:
        files = [Path(folder, f"{index}.safetensors") for index in range(len(weights.shards))]
        missing = set(weights.shapes)
        for file, shard in zip(files, weights.shards, strict=True):
            file.write_bytes(shard.data)
            with safe_open(file, "numpy") as tensors:
                missing -= set(tensors.keys())
        if missing:
            raise TrainingError(f"Weights {weights.version} lack {', '.join(sorted(missing)[:3])}.")
        yield Files(list(map(str, files)))
