"""Where an evaluation's episodes run: on a cluster's rollout workers, or in this process."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from dataclasses import dataclass
from importlib.metadata import version

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import EngineOptions, start_engine
from actors.episode import Episode, Guide, Policy, PolicyError
from actors.policy import SampledPolicy
from deepcontrol.agent.local import engine_here
from deepcontrol.agent.source import open_retriever
from deepcontrol.cluster import connection
from deepcontrol.cluster.layout import cluster_layout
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


def choose(settings: Settings, endpoint: str | None) -> tuple[AbstractAsyncContextManager[Runner], bool]:
    """The runner to start, and whether it needs Ray. One CPU worker does not repay Ray's slow start."""
    if endpoint:
        from actors.endpoint_client import KEY_VARIABLE

        return at_endpoint(settings, endpoint, KEY_VARIABLE), connection.require_for(
            settings.retrieval.address
        )
    if connection.is_absent():
        layout = cluster_layout(settings, training=False)
        if (layout.workers, layout.engine.kind) == (1, "transformers"):
            return on_own_engine(settings), False
    return _on_cluster(settings), True


@asynccontextmanager
async def _on_cluster(settings: Settings) -> AsyncIterator[Runner]:
    from deepcontrol.cluster.job import start_job
    from deepcontrol.training.check import require_reachable
    from deepcontrol.training.rollouts import Rollouts

    await require_reachable(settings)
    layout = cluster_layout(settings, training=False)
    say(f"Starting {layout.workers} rollout worker(s): {_described(layout.engine)}")
    async with start_job(settings.retrieval, settings.train.deadline) as job:
        rollouts = Rollouts(job, layout)
        await asyncio.gather(job.start_retrieval(), rollouts.ready())
        yield Runner(
            _described(layout.engine),
            layout.workers * settings.rollout.concurrency,
            job.retriever,
            lambda requests, done: rollouts.run(requests, lambda result: done(result.request, result)),
        )


@asynccontextmanager
async def on_own_engine(settings: Settings) -> AsyncIterator[Runner]:
    options, chat = engine_here(settings), Chat(load_tokenizer(settings.model), settings.protocol)
    say(f"Running here: {_described(options)}")
    with closing(start_engine(options)) as engine:
        async with _here(settings, chat, SampledPolicy(engine, 0.0), _described(options)) as runner:
            yield runner


@asynccontextmanager
async def at_endpoint(settings: Settings, url: str, key_variable: str) -> AsyncIterator[Runner]:
    from actors.endpoint import EndpointPolicy, endpoint_chat
    from actors.endpoint_client import EndpointClient

    chat, client = endpoint_chat(settings.protocol), EndpointClient(url, settings.model, key_variable)
    name = "an endpoint, with estimated token counts"
    async with aclosing(client), _here(settings, chat, EndpointPolicy(client), name) as runner:
        yield runner


@asynccontextmanager
async def _here(settings: Settings, chat: Chat, policy: Policy, engine: str) -> AsyncIterator[Runner]:
    retriever = open_retriever(settings.retrieval)

    async def run(requests: Sequence[Request], done: Done) -> None:
        waiting = iter(requests)

        async def work() -> None:
            for request in waiting:
                try:
                    done(request, await Episode(request, chat, retriever, policy, Guide()).run())
                except PolicyError as error:
                    done(request, str(error))

        async with asyncio.TaskGroup() as running:
            for _ in range(settings.rollout.concurrency):
                running.create_task(work())

    try:
        if settings.protocol.kind != "direct":
            await retriever.search("ready", 1)
        yield Runner(engine, settings.rollout.concurrency, retriever, run)
    finally:
        await retriever.close()


def _described(options: EngineOptions) -> str:
    kind = f"{options.kind} {version('transformers')}" if options.kind == "transformers" else options.kind
    return f"{kind}, {options.device}, {options.dtype}"
