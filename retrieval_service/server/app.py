"""The Ray Serve application: replicas of the index and, if a port is given, an HTTP server in front."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray import serve

from deepcontrol_core.errors import RetrievalError, UserError
from retrieval_service.calls import Method
from retrieval_service.clients.local import LocalRetriever
from retrieval_service.index.manifest import Manifest, read_manifest
from retrieval_service.rankers.hardware import Hardware, share_cores
from retrieval_service.server.deployment import (
    COMMON,
    HttpGateway,
    behind_gateway,
    nodes_with,
    only_on,
    remove,
    start_serve,
)

CORES = 4  # for each replica, where there are as many


class Replica:
    def __init__(self, index: Path, manifest: Manifest, hardware: Hardware, threads: int) -> None:
        os.environ["OMP_NUM_THREADS"] = str(threads)  # torch and FAISS are imported after this
        share_cores()
        self.born, self.refusal = time.monotonic(), None
        try:
            self.retriever = LocalRetriever(index, manifest, hardware)
        except UserError as error:
            self.refusal = str(error)

    async def call(self, method: Method, items: Sequence) -> list | Exception:
        """A user's mistake is returned: raised, Serve would print it inside pages of traceback."""
        if self.refusal:
            return RetrievalError(self.refusal)  # another replica may do better
        try:
            return await self.retriever.call(method, items)
        except UserError as error:
            return error

    async def check_health(self) -> None:
        if self.refusal and time.monotonic() - self.born > 30:  # by then `deploy` has heard why
            raise RetrievalError(self.refusal)


class Gateway(HttpGateway):
    """Passes queries on in batches."""

    async def __init__(  # type: ignore[misc]
        self, replicas: Any, name: str, host: str, port: int, token_digest: bytes | None
    ) -> None:
        # `replicas` is there to make them part of the application; they are reached by its name.
        from retrieval_service.clients.remote import ServeRetriever
        from retrieval_service.server.http_api import create_api

        retriever = ServeRetriever(name, retries=2)
        retriever.slots = 32  # enough unanswered batches for the autoscaler to see a queue
        api = create_api(retriever, ServeRetriever(name, deadline=6, retries=0), token_digest)
        self.start(api, host, port)


def index_replicas(
    index: Path,
    hardware: Hardware,
    replicas: int = 1,
    max_replicas: int | None = None,
    threads: int | None = None,
    alone: bool = False,
) -> Any:
    """On the machines that hold the index. Unless `alone`, they share those with a trainer or an agent."""
    index, manifest = index.resolve(), read_manifest(index)
    nodes = nodes_with(index / manifest.data)
    cores = [int(node["Resources"].get("CPU", 0)) for node in nodes]
    if gpus := hardware.gpus:
        room = sum(int(node["Resources"].get("GPU", 0)) // gpus for node in nodes)
        if room < replicas:
            raise UserError(
                f"The machines that hold {index} have GPUs for {room} replicas with {gpus} each, "
                f"not for {replicas}. Ask for fewer."
            )
    largest = max(cores) or os.cpu_count() or 1  # a head that offers none, where this runs
    threads = threads or min(max(largest // (1 if alone else 2), 1), CORES)
    if max_replicas is None:  # GPUs are never taken unasked
        max_replicas = replicas if gpus else max(replicas, min(sum(cores) // max(threads, CORES), 16))
    if not 1 <= replicas <= max_replicas:
        raise UserError(f"Replicas must be at least 1 and at most their maximum, {max_replicas}.")

    return serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus, "label_selector": only_on(nodes)},
        max_ongoing_requests=64,
        autoscaling_config={
            "min_replicas": replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": 8,
            "upscale_delay_s": 10,
        },
        max_constructor_retry_count=5,
        **COMMON,
    ).bind(index, manifest, hardware, threads)


def deploy(
    index: Path,
    *,
    name: str = "retrieval",
    port: int | None = None,
    host: str = "127.0.0.1",
    replicas: int = 1,
    max_replicas: int | None = None,
    gpus: int = 0,
    gpu_search: str = "faiss",
    threads: int | None = None,
    memory_gb: float | None = None,
) -> str:
    """Deploy on the connected cluster, wait until it is ready, and return the address for `connect`.

    That is a URL (port 0 picks a free port), or without a port the name. The name must be free.
    `gpus` and `threads` are for each replica; `memory_gb` overrides the measured memory.
    """
    hardware = Hardware(gpus, gpu_search, memory_gb)
    application = index_replicas(index, hardware, replicas, max_replicas, threads, alone=port is not None)
    start_serve(name)
    address = name
    if port is not None:
        from retrieval_service.server.http_api import token_for

        application, address = behind_gateway(Gateway, application, name, host, port, token_for(host))
    try:
        serve.run(application, name=name, route_prefix=None)
        answer = serve.get_deployment_handle("Replica", name).call.remote("ping", []).result()
        if isinstance(answer, Exception):
            raise UserError(str(answer))
    except BaseException as error:
        remove(name)
        if isinstance(error, RuntimeError):
            raise RetrievalError(f"The retrieval service did not start. {error}") from error
        raise
    return address
