"""The trainer's worker, controller and learner in one process, for experiments too short to start Ray for."""

import asyncio
from collections.abc import Sequence

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import EngineOptions, longest_context, start_engine
from actors.worker import RolloutWorker
from controller.service import UtilityController
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Request, Trajectory
from deepcontrol_core.settings import Settings
from learner.learner import Learner
from learner.reward import assign_rewards

PROBE = list(range(16))


def start_worker(settings: Settings, retriever: Retriever) -> RolloutWorker:
    """`settings` have their device and dtype decided."""
    options = EngineOptions(
        "vllm" if settings.rollout.engine == "vllm" else "transformers",
        settings.model,
        longest_context(settings),
        settings.device,
        settings.dtype,
        gpu_memory=0.3,
    )
    chat = Chat(load_tokenizer(settings.model), settings.protocol)
    controller = UtilityController(settings.control, retriever)
    return RolloutWorker(settings, start_engine(options), chat, retriever, controller)


async def run_episodes(worker: RolloutWorker, requests: Sequence[Request]) -> list[Trajectory]:
    places = asyncio.Semaphore(worker.settings.rollout.concurrency)

    async def run(request: Request) -> Trajectory:
        async with places:
            trajectory = await worker.run(request)
        assign_rewards(trajectory, worker.settings.reward, retold=worker.settings.learner.imitation > 0)
        return trajectory

    return await asyncio.gather(*map(run, requests))


async def publish(learner: Learner, worker: RolloutWorker, version: int) -> None:
    await worker.load(learner.weights(version, PROBE))
