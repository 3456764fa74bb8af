"""The Ray Serve application: replicas of the index and, if a port is given, an HTTP server in front."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica

from deepcontrol_core.errors import RetrievalError, UserError
from retrieval_service.calls import Method
from retrieval_service.hardware import Hardware, share_cores
from retrieval_service.local import LocalRetriever
from retrieval_service.manifest import Manifest, read_manifest

QUIET = {"log_level": "WARNING", "enable_access_log": False}
CORES = 4  # for each replica, where there are as many
NODE_ID = "ray.io/node-id"


def _listen_on_node_address(server: Any, address: str) -> int:
    return add_port_to_grpc_server(server, f"{_bracketed(ray.util.get_node_ip_address())}:0")


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


# Each replica imports this module. Serve gives it a gRPC server on every interface, with no setting for
# that, even where the cluster itself listens on loopback only.
serve_replica.add_port_to_grpc_server = _listen_on_node_address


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


class Gateway:
    """Listens itself, and passes queries on in batches.

    Serve's proxy would make an actor call for each request, and its port is fixed for the whole cluster.
    """

    async def __init__(  # type: ignore[misc]
        self, replicas: Any, name: str, host: str, port: int, token_digest: bytes | None
    ) -> None:
        # `replicas` is there to make them part of the application; they are reached by its name.
        import uvicorn

        from retrieval_service.http_api import create_api
        from retrieval_service.remote import ServeRetriever

        retriever = ServeRetriever(name, retries=2)
        retriever.slots = 32  # enough unanswered batches for the autoscaler to see a queue
        api = create_api(retriever, ServeRetriever(name, deadline=6, retries=0), token_digest)
        config = uvicorn.Config(api, log_config=None, access_log=False, timeout_keep_alive=120, ws="none")
        self.server = uvicorn.Server(config)
        self.serving = asyncio.create_task(self.server.serve([_listen(host, port)]))

    async def check_health(self) -> None:
        if self.serving.done():
            raise RuntimeError("The HTTP server stopped.")

    async def __del__(self) -> None:  # Serve awaits it
        if hasattr(self, "serving"):
            self.server.should_exit = True
            await asyncio.wait([self.serving], timeout=5)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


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
    index, manifest = index.resolve(), read_manifest(index)
    nodes = _nodes_with(index / manifest.data)
    cores = [int(node["Resources"].get("CPU", 0)) for node in nodes]
    if gpus:
        room = sum(int(node["Resources"].get("GPU", 0)) // gpus for node in nodes)
        if room < replicas:
            raise UserError(
                f"The machines that hold {index} have GPUs for {room} replicas with {gpus} each, "
                f"not for {replicas}. Ask for fewer."
            )
    # A job's own service shares its machines with the trainer, and GPUs are never taken unasked.
    threads = threads or min(max(max(cores) // (2 if port is None else 1), 1), CORES)
    if max_replicas is None:
        max_replicas = replicas if gpus else max(replicas, min(sum(cores) // max(threads, CORES), 16))
    if not 1 <= replicas <= max_replicas:
        raise UserError(f"Replicas must be at least 1 and at most their maximum, {max_replicas}.")

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    serve.start(
        proxy_location="Disabled",
        logging_config={"log_level": "ERROR"},
        # Serve's controller warns of its own use of a deprecated call.
        controller_options={"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}},
    )
    if name in serve.status().applications:  # other jobs may be using it
        raise UserError(
            f"The cluster already runs {name!r}. Choose another name, or first stop it with "
            f"`deepcontrol serve-retrieval --name {name} --stop`."
        )
    common = {"logging_config": QUIET, "max_constructor_retry_count": 5, "graceful_shutdown_wait_loop_s": 0.2}
    holders = ",".join(node["NodeID"] for node in nodes)
    application = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus, "label_selector": {NODE_ID: f"in({holders})"}},
        max_ongoing_requests=64,
        autoscaling_config={
            "min_replicas": replicas,
            "max_replicas": max_replicas,
            "target_ongoing_requests": 8,
            "upscale_delay_s": 10,
        },
        **common,
    ).bind(index, manifest, Hardware(gpus, gpu_search, memory_gb), threads)
    address = name
    if port is not None:
        from retrieval_service.http_api import token_for

        token_digest = token_for(host)
        with _listen(host, port) as trial:
            port = trial.getsockname()[1]
        here = {NODE_ID: ray.get_runtime_context().get_node_id()}
        gateway = serve.deployment(
            Gateway, ray_actor_options={"num_cpus": 0, "label_selector": here}, **common
        )
        application = gateway.bind(application, name, host, port, token_digest)
        reachable = ray.util.get_node_ip_address() if host in ("0.0.0.0", "::") else host
        address = f"http://{_bracketed(reachable)}:{port}"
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


def remove(name: str) -> bool:
    """Stop an application, and say whether there was one of that name."""
    if found := name in serve.status().applications:
        serve.delete(name)
    return found


def _nodes_with(data: Path) -> list[dict[str, Any]]:
    """The machines that see the index at this path: all of them, if the file system is shared."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    if len(nodes) == 1:
        return nodes
    exists = ray.remote(num_cpus=0)(lambda: data.is_dir())
    checks = [exists.options(label_selector={NODE_ID: node["NodeID"]}).remote() for node in nodes]
    holders = [node for node, holds in zip(nodes, ray.get(checks, timeout=120), strict=True) if holds]
    if not holders:
        raise UserError(f"No machine of the cluster has {data}. Copy the whole index there.")
    return holders
