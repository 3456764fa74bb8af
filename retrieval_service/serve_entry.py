"""The application for `serve deploy`. Jobs on the cluster reach it by its name."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt
from ray import serve

from retrieval_service.index.manifest import read_manifest
from retrieval_service.rankers.hardware import Hardware
from retrieval_service.server import app
from retrieval_service.server.deployment import QUIET


class Arguments(BaseModel, extra="forbid"):
    index: Path
    machines: dict[str, str] = {}  # a label selector for those that hold the index
    gpus: NonNegativeInt = 0
    gpu_search: Literal["faiss", "torch"] = "faiss"
    threads: PositiveInt = app.CORES
    memory_gb: float | None = None


class Replica(app.Replica):
    """Reads the manifest itself, since Serve builds the application on a machine that may have no index."""

    def __init__(self, index: Path, hardware: Hardware, threads: int) -> None:
        index = index.expanduser().resolve()
        super().__init__(index, read_manifest(index), hardware, threads)


def build(arguments: Arguments) -> Any:
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0, "num_gpus": arguments.gpus, "label_selector": arguments.machines},
        max_ongoing_requests=64,
        max_constructor_retry_count=3,
        logging_config=QUIET,
    )
    hardware = Hardware(arguments.gpus, arguments.gpu_search, arguments.memory_gb)
    return deployment.bind(arguments.index, hardware, arguments.threads)
