"""The two places where an evaluation's episodes run: a cluster's rollout workers, or here for an endpoint."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version

from deepcontrol.console import say
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Request, Trajectory
from deepcontrol_core.settings import Settings

# Sees each episode as it ends: its trajectory, or why there is none.
Done = Callable[[Request, Trajectory | str], None]
ENDPOINT_CONCURRENCY = 16  # hosted endpoints limit the rate


@dataclass(frozen=True)
class Runner:
    engine: str
    capacity: int  # episodes at once
    retriever: Retriever
    run: Callable[[Sequence[Request], Done], Awaitable[object]]


@asynccontextmanager
async def on_cluster(settings: Settings) -> AsyncIterator[Runner]:
    from deepcontrol.layout import cluster_layout
    from deepcontrol.rollouts import Rollouts
    from deepcontrol.services import start_job

    layout = cluster_layout(settings, training=False)
    options = layout.engine
    engine = f"{options.kind} {version('transformers')}" if options.kind == "transformers" else options.kind
    engine += f", {options.device}, {options.dtype}"
    say(f"Starting {layout.workers} rollout worker(s): {engine}")
    async with start_job(settings.retrieval, settings.train.deadline) as job:
        rollouts = Rollouts(job, layout)
        await asyncio.gather(job.start_retrieval(), rollouts.ready())
        yield Runner(
            engine,
            layout.workers * settings.rollout.concurrency,
            job.retriever,
            lambda requests, done: rollouts.run(requests, lambda result: done(result.request, result)),
        )


@asynccontextmanager
async def at_endpoint(settings: Settings, url: str) -> AsyncIterator[Runner]:
    from actors.chat import Chat
    from actors.endpoint import EndpointError, EndpointPolicy, Pieces
    from actors.episode import Episode, Guide
    from deepcontrol.agent.source import open_retriever

    chat, policy = Chat(Pieces(), settings.protocol), EndpointPolicy(url, settings.model)
    retriever = open_retriever(settings.retrieval)

    async def run(requests: Sequence[Request], done: Done) -> None:
        waiting = iter(requests)

        async def work() -> None:
            for request in waiting:
                try:
                    done(request, await Episode(request, chat, retriever, policy, Guide()).run())
                except EndpointError as error:
                    done(request, f"The endpoint failed. {error}")

        async with asyncio.TaskGroup() as running:
            for _ in range(settings.rollout.concurrency):
                running.create_task(work())

    try:
        if settings.protocol.kind != "direct":
            await retriever.search("ready", 1)
        yield Runner("an endpoint, with estimated token counts", settings.rollout.concurrency, retriever, run)
    finally:
        await policy.client.close()
        await retriever.close()
