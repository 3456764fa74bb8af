"""What any of our Ray Serve applications needs: a start, an HTTP server of its own, placement and an end."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import ray
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica

from deepcontrol_core.errors import UserError
from retrieval_service.server.connections import http_server
from retrieval_service.server.http_api import listen

QUIET = {"log_level": "WARNING", "enable_access_log": False}
COMMON = {"logging_config": QUIET, "graceful_shutdown_wait_loop_s": 0.2}
NODE_ID = "ray.io/node-id"

logging.getLogger("ray.serve").setLevel(logging.WARNING)


def _listen_on_node_address(server: Any, address: str) -> int:
    return add_port_to_grpc_server(server, f"{_bracketed(ray.util.get_node_ip_address())}:0")


# Each replica imports this module. Serve gives it a gRPC server on every interface, with no setting for
# that, even where the cluster itself listens on loopback only.
serve_replica.add_port_to_grpc_server = _listen_on_node_address


class HttpGateway:
    """Listens itself: Serve's proxy makes an actor call for each request, and has one port a cluster."""

    def start(self, api: Any, host: str, port: int) -> None:
        self.server = http_server(api)
        self.serving = asyncio.create_task(self.server.serve([listen(host, port)]))

    async def check_health(self) -> None:
        if self.serving.done():
            raise RuntimeError("The HTTP server stopped.")

    async def __del__(self) -> None:  # Serve awaits it
        if hasattr(self, "serving"):
            self.server.should_exit = True
            await asyncio.wait([self.serving], timeout=5)


def start_serve(name: str) -> None:
    """Starts Serve, unless it runs already, for an application of a name that must be free."""
    serve.start(
        proxy_location="Disabled",
        logging_config={"log_level": "ERROR"},
        # Serve's controller warns of its own use of a deprecated call.
        controller_options={"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}},
    )
    if name in serve.status().applications:  # other jobs may be using it
        raise UserError(f"The cluster already runs {name!r}. Choose another --name, or end it with --stop.")


def behind_gateway(
    gateway: type[HttpGateway], replicas: Any, name: str, host: str, port: int, token_digest: bytes | None
) -> tuple[Any, str]:
    """The application with an HTTP server on this machine in front, and its URL. Port 0 picks a free one."""
    with listen(host, port) as trial:
        port = trial.getsockname()[1]
    options = {"num_cpus": 0, "label_selector": {NODE_ID: ray.get_runtime_context().get_node_id()}}
    deployment = serve.deployment(gateway, ray_actor_options=options, max_constructor_retry_count=5, **COMMON)
    reachable = ray.util.get_node_ip_address() if host in ("0.0.0.0", "::") else host
    return deployment.bind(replicas, name, host, port, token_digest), f"http://{_bracketed(reachable)}:{port}"


def remove(name: str) -> bool:
    """Stop an application, and say whether there was one of that name."""
    if found := name in serve.status().applications:
        serve.delete(name)
    return found


def nodes_with(data: Path) -> list[dict[str, Any]]:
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


def only_on(nodes: list[dict[str, Any]]) -> dict[str, str]:
    """A label selector."""
    return {NODE_ID: f"in({','.join(node['NodeID'] for node in nodes)})"}


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
