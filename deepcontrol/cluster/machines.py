"""The machines that a job can use: those that run, and those that the autoscaler may start."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from deepcontrol.cluster import connection
from deepcontrol_core.errors import UserError

ROLE = "deepcontrol/role"  # a node label, which keeps a machine for one kind of work
ROLES = ("learner", "rollout", "retrieval")


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int = 0
    free_gpus: int = 0
    role: str | None = None
    kind: str | None = None  # its node type in the cluster's file
    running: bool = True

    def __post_init__(self) -> None:
        if self.role not in (None, *ROLES):
            raise UserError(f"A machine has the label {ROLE}={self.role}. Use one of: {', '.join(ROLES)}.")


def running_machines() -> list[Machine]:
    if connection.is_absent():
        import torch

        return [Machine(os.cpu_count() or 1, gpus := torch.cuda.device_count(), gpus)]
    import ray
    from ray._private.state import available_resources_per_node

    free = available_resources_per_node()
    return [
        Machine(
            int(node["Resources"].get("CPU", 0)),
            int(node["Resources"].get("GPU", 0)),
            int(free.get(node["NodeID"], {}).get("GPU", 0)),
            node["Labels"].get(ROLE),
            node["Labels"].get("ray.io/node-group"),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def launch_config() -> dict[str, Any]:
    """The copy of its file that `ray up` leaves on the head, where jobs run. Ray has no API for it."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    return yaml.safe_load(file.read_text()) if file.exists() and not connection.is_private() else {}


def spare_machines(config: Mapping[str, Any], running: Sequence[Machine]) -> list[Machine]:
    """Within the limit of each node type and of the cluster, the largest first."""
    started, spare = Counter(machine.kind for machine in running), []
    room = max(0, config.get("max_workers", 0) - (len(running) - 1))
    for kind, node in config.get("available_node_types", {}).items():
        if kind != config["head_node_type"]:
            cores, gpus = (int(node["resources"].get(name, 0)) for name in ("CPU", "GPU"))
            machine = Machine(cores, gpus, gpus, node.get("labels", {}).get(ROLE), kind, running=False)
            spare += [machine] * min(room, node["max_workers"] - started[kind])
    return sorted(spare, key=lambda machine: -machine.gpus)[:room]


def absent_machines(config: Mapping[str, Any], running: Sequence[Machine]) -> int:
    """Of one's own machines, whose GPUs are unknown until they join. `ray up` does not wait for them."""
    if not config.get("provider", {}).get("worker_ips"):
        return 0
    (node,) = config["available_node_types"].values()
    return max(0, 1 + node["min_workers"] - len(running))
