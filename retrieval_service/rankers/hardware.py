"""The hardware that an index gets, and how much memory its vectors need, known before any is loaded.

Only what a search reads all of, or at random, has to fit. Text and postings are read a little at a time.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from deepcontrol_core.errors import UserError
from retrieval_service.index.manifest import Manifest

GB = 1e9
HNSW_LINKS = 32
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Hardware:
    gpus: int = 0
    gpu_search: str = "faiss"  # or "torch", which is also used where FAISS has no GPU support
    memory_gb: float | None = None  # in place of the machine's


def share_cores() -> None:
    """Call it before torch or FAISS is imported. Threads that spin as they wait crawl on a busy machine."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def threads() -> int:
    return int(os.environ.get("OMP_NUM_THREADS") or min(os.cpu_count() or 1, 8))


def vector_bytes(kind: str, passages: int, dimensions: int) -> int:
    each = {
        "flat": 4 * dimensions,
        "hnsw": dimensions + 8 * HNSW_LINKS + 16,  # a byte a dimension, and the graph
        "compressed": dimensions // 2 + 8,  # half a byte a dimension, and the row
        "gpu": 2 * dimensions,
    }
    return passages * each[kind]


def machine_bytes() -> int:
    limit = CGROUP_LIMIT.read_text().strip() if CGROUP_LIMIT.exists() else ""
    total = psutil.virtual_memory().total
    return min(int(limit), total) if limit.isdigit() else total


def check_memory(manifest: Manifest, hardware: Hardware) -> None:
    kind = manifest.options.vector_index
    if not manifest.dimensions or (hardware.gpus and kind == "flat"):
        return
    room = machine_bytes() if hardware.memory_gb is None else hardware.memory_gb * GB
    sizes = {
        name: vector_bytes(name, manifest.passages, manifest.dimensions)
        for name in ("flat", "hnsw", "compressed", "gpu")
    }
    if (needed := manifest.approximate_bytes or sizes[kind]) <= room:
        return
    fitting = [name for name in ("hnsw", "compressed") if sizes[name] <= room]
    options = [f"index with `--vector-index {name}` ({sizes[name] / GB:.3g} GB)" for name in fitting]
    options.append(f"serve a flat index with `--gpus N` ({sizes['gpu'] / GB:.3g} GB over N GPUs)")
    options.append("index with `--retriever bm25`, which needs little")
    raise UserError(
        f"Searching {manifest.passages:,} vectors with a {kind} index needs {needed / GB:.3g} GB of memory, "
        f"and there are {room / GB:.3g} GB. You can " + "; or ".join(options) + ". "
        "A larger `--memory-gb` runs it anyway, from disk and slowly."
    )
