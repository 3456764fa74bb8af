"""The agent as a Ray Serve application: replicas of the model, and an HTTP server in front."""

import asyncio
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import serve

from actors.engines.interface import EngineOptions
from deepcontrol.agent.answer import Answer
from deepcontrol.agent.chat_api import TOKEN_VARIABLE, Event, create_api
from deepcontrol.agent.chat_request import Asked
from deepcontrol.cluster import connection
from deepcontrol.cluster.layout import cluster_layout
from deepcontrol.cluster.mirror import Mirror
from deepcontrol_core.errors import RetrievalError, TrainingError, UserError
from deepcontrol_core.records import Turn
from deepcontrol_core.settings import Settings
from retrieval_service.clients.remote import ServeRetriever
from retrieval_service.rankers.hardware import Hardware
from retrieval_service.server.app import index_replicas
from retrieval_service.server.deployment import COMMON, HttpGateway, behind_gateway, remove, start_serve
from retrieval_service.server.http_api import token_for


def within(answer: Answer, max_tokens: int | None, tokenizer: Any) -> Answer:
    """Cuts an answer's text to a request's `max_tokens`."""
    tokens = tokenizer.encode(answer.text or "", add_special_tokens=False)
    if max_tokens is None or len(tokens) <= max_tokens:
        return answer
    return replace(answer, text=tokenizer.decode(tokens[:max_tokens]), end="token_limit")


class AgentReplica:
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, engine: EngineOptions, mirror: Mirror, index: Any
    ) -> None:
        """`index` is a handle on the application's own retrieval replicas, if it has any."""
        from deepcontrol.agent.local import Agent

        if index and isinstance(refusal := await index.call.remote("ping", []), Exception):
            raise refusal  # unlike a search, the ping waits for a large index however long it loads
        retriever = ServeRetriever(index.app_name) if index else None
        model = await asyncio.to_thread(mirror.here)
        self.agent = Agent(replace(settings, model=model), replace(engine, model=model), retriever)
        if settings.protocol.kind != "direct":
            await self.agent.retriever.search("ready", 1)

    async def events(self, asked: Asked) -> AsyncIterator[Event]:
        turns: asyncio.Queue[Turn | None] = asyncio.Queue()
        answering = asyncio.create_task(
            self.agent.answer(asked.question, turns.put_nowait, asked.temperature, asked.seed, asked.history)
        )
        answering.add_done_callback(lambda _: turns.put_nowait(None))
        try:
            while turn := await turns.get():
                yield turn
            yield within(answering.result(), asked.max_tokens, self.agent.chat.tokenizer)
        except (UserError, RetrievalError) as error:
            yield error  # raised, it would reach the client wrapped in a traceback
        finally:
            answering.cancel()  # if the client has gone


class AgentGateway(HttpGateway):
    async def __init__(  # type: ignore[misc]
        self, replicas: Any, name: str, host: str, port: int, token_digest: bytes | None
    ) -> None:
        async def events(asked: Asked) -> AsyncIterator[Event]:
            response = replicas.events.options(stream=True).remote(asked)
            try:
                async for event in response:
                    yield event
            finally:
                response.cancel()

        self.start(create_api(events, name, token_digest), host, port)


def deploy(settings: Settings, name: str = "agent", host: str = "127.0.0.1", port: int = 8001) -> str:
    """Deploys on the connected cluster, waits until it answers, and returns the base URL."""
    token_digest = token_for(host, TOKEN_VARIABLE)
    start_serve(name)
    rollout = replace(settings.rollout, workers=settings.rollout.workers or 1)
    layout = cluster_layout(replace(settings, rollout=rollout), training=False)
    index = None
    if settings.retrieval.index and not connection.is_private():  # the machine that holds it may have no GPU
        index = index_replicas(Path(settings.retrieval.index), Hardware())
    replicas = serve.deployment(
        AgentReplica,
        num_replicas=layout.workers,
        max_ongoing_requests=rollout.concurrency,
        ray_actor_options=layout.worker_options,
        max_constructor_retry_count=1,
        **COMMON,
    ).bind(layout.settings, layout.engine, Mirror(settings.model), index)
    gateway, url = behind_gateway(AgentGateway, replicas, name, host, port, token_digest)
    try:
        serve.run(gateway, name=name, route_prefix=None)
    except BaseException as error:
        status = serve.status().applications.get(name)  # Serve's error names only the deployment
        messages = "\n".join(each.message for each in status.deployments.values()) if status else ""
        remove(name)
        if not isinstance(error, RuntimeError):
            raise
        causes = re.findall(r"(?:User|Retrieval)Error: (.*)", messages)
        raise TrainingError(f"The agent did not start. {causes[-1] if causes else error}") from error
    return f"{url}/v1"
