"""The agent as a Ray Serve application: replicas of the model, and an HTTP server in front."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve

from actors.engine import EngineOptions
from deepcontrol.agent.chat_api import Event, create_api, token_digest_for
from deepcontrol.layout import cluster_layout
from deepcontrol_core.errors import RetrievalError, TrainingError, UserError
from deepcontrol_core.records import Turn
from deepcontrol_core.settings import Settings
from retrieval_service import app as retrieval_app
from retrieval_service.app import NODE_ID, QUIET, _listen, _nodes_with, remove


class AgentReplica:
    async def __init__(self, settings: Settings, engine: EngineOptions) -> None:  # type: ignore[misc]
        from deepcontrol.agent.local import Agent

        self.agent = Agent(settings, engine)
        if settings.protocol.kind != "direct":
            await self.agent.retriever.search("ready", 1)

    async def events(self, question: str, temperature: float, seed: int) -> AsyncIterator[Event]:
        turns: asyncio.Queue[Turn | None] = asyncio.Queue()
        answering = asyncio.create_task(self.agent.answer(question, turns.put_nowait, temperature, seed))
        answering.add_done_callback(lambda _: turns.put_nowait(None))
        try:
            while turn := await turns.get():
                yield turn
            yield answering.result()
        except (UserError, RetrievalError) as error:
            yield error  # raised, it would reach the client wrapped in a traceback
        finally:
            answering.cancel()  # if the client has gone


class AgentGateway(retrieval_app.Gateway):
    async def __init__(  # type: ignore[misc]
        self, replicas: Any, name: str, host: str, port: int, token_digest: bytes | None
    ) -> None:
        import uvicorn

        async def events(question: str, temperature: float, seed: int) -> AsyncIterator[Event]:
            response = replicas.events.options(stream=True).remote(question, temperature, seed)
            try:
                async for event in response:
                    yield event
            finally:
                response.cancel()

        api = create_api(events, name, token_digest)
        self.server = uvicorn.Server(uvicorn.Config(api, log_config=None, access_log=False, ws="none"))
        self.serving = asyncio.create_task(self.server.serve([_listen(host, port)]))


def deploy(settings: Settings, name: str = "agent", host: str = "127.0.0.1", port: int = 8001) -> str:
    """Deploys on the connected cluster, waits until it answers, and returns the base URL."""
    token_digest = token_digest_for(host)
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        proxy_location="Disabled",
        logging_config={"log_level": "ERROR"},
        controller_options={"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}},
    )
    if name in serve.status().applications:
        raise UserError(f"The cluster already runs {name!r}. Choose another --name, or end it with --stop.")
    with _listen(host, port) as trial:
        port = trial.getsockname()[1]
    rollout = replace(settings.rollout, workers=settings.rollout.workers or 1)
    layout = cluster_layout(replace(settings, rollout=rollout), training=False)
    options = dict(layout.worker_options)
    if settings.retrieval.index:  # each replica opens it itself
        holders = ",".join(node["NodeID"] for node in _nodes_with(Path(settings.retrieval.index)))
        options["label_selector"] = options.get("label_selector", {}) | {NODE_ID: f"in({holders})"}
    common = {
        "logging_config": QUIET,
        "max_constructor_retry_count": 1,
        "graceful_shutdown_wait_loop_s": 0.2,
    }
    replicas = serve.deployment(
        AgentReplica,
        num_replicas=layout.workers,
        max_ongoing_requests=rollout.concurrency,
        ray_actor_options=options,
        **common,
    ).bind(layout.settings, layout.engine)
    here = {NODE_ID: ray.get_runtime_context().get_node_id()}
    gateway = serve.deployment(
        AgentGateway, ray_actor_options={"num_cpus": 0, "label_selector": here}, **common
    ).bind(replicas, name, host, port, token_digest)
    try:
        serve.run(gateway, name=name, route_prefix=None)
    except BaseException as error:
        remove(name)
        if not isinstance(error, RuntimeError):
            raise
        causes = re.findall(r"(?:User|Retrieval)Error: (.*)", str(error))
        raise TrainingError(f"The agent did not start. {causes[-1] if causes else error}") from error
    reachable = ray.util.get_node_ip_address() if host in ("0.0.0.0", "::") else host
    return f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}/v1"
