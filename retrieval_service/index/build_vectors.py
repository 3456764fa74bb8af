"""Encodes a corpus into `vectors.npy`, chunk by chunk, so that an interrupted build loses one chunk."""

import io
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from retrieval_service.index.manifest import IndexOptions
from retrieval_service.index.store import Store
from retrieval_service.rankers.encoders import Encoder, load_encoder

VECTORS = "vectors.npy"
MIN_CHUNK, MAX_CHUNK = 512, 8192

Chunks = Iterator[tuple[int, np.ndarray]]  # the first row, and the vectors from there on


def write_vectors(path: Path, rows: int, chunks: Chunks) -> Iterator[tuple[int, int]]:
    """Yields each chunk's first row and length, once it is safely on disk."""
    for start, vectors in chunks:
        if not path.exists():
            np.lib.format.open_memmap(path.with_suffix(".new"), "w+", np.float32, (rows, vectors.shape[1]))
            path.with_suffix(".new").replace(path)
        # Not through the mapping: there, a full disk kills the process instead of raising.
        with path.open("r+b") as file:
            file.seek(np.load(path, mmap_mode="r").offset + start * vectors[0].nbytes)
            file.write(np.ascontiguousarray(vectors).data)
            file.flush()
            os.fsync(file.fileno())
        yield start, len(vectors)


def encode_corpus(
    store: Store, folder: Path, options: IndexOptions, encoder: Encoder | None, advance: Callable[[int], None]
) -> None:
    """Without an encoder, on the connected Ray cluster."""
    size = min(max(store.passages // 1000, MIN_CHUNK), MAX_CHUNK)
    marks = folder / "encoded"
    if not marks.exists():
        (folder / VECTORS).unlink(missing_ok=True)  # it could be a link to the current index's
        marks.mkdir()
    done = {int(mark.name) for mark in marks.iterdir()}
    advance(sum(min(size, store.passages - start) for start in done))
    starts = [start for start in range(0, store.passages, size) if start not in done]
    if not starts:
        return
    if encoder is None:
        chunks = _on_cluster(folder, options, starts, size)
    else:
        chunks = ((start, encoder.encode(store.indexed_texts(start, start + size))) for start in starts)
    for start, count in write_vectors(folder / VECTORS, store.passages, chunks):
        (marks / str(start)).touch()
        advance(count)


def _on_cluster(folder: Path, options: IndexOptions, starts: list[int], size: int) -> Chunks:
    import ray
    import ray.data

    def read(row: dict[str, Any]) -> dict[str, Any]:
        # One row for each chunk, so that no way of cutting blocks can tear one apart.
        start = int(row["item"])
        return {"start": start, "texts": json.dumps(Store(folder).indexed_texts(start, start + size))}

    resources = ray.available_resources()
    gpus = int(resources.get("GPU", 0))
    workers = min(gpus or max(int(resources.get("CPU", 1)), 1), len(starts))
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    dataset = (
        ray.data.from_items(starts, override_num_blocks=len(starts))
        # Only this machine reads and writes the index, so the others need no shared file system.
        .map(read, num_cpus=0.0, label_selector=here, compute=ray.data.TaskPoolStrategy(size=2))
        .map(
            _Encode,
            fn_constructor_args=(options, "cuda" if gpus else "cpu"),
            compute=ray.data.ActorPoolStrategy(size=workers),
            num_gpus=1 if gpus else 0,
            num_cpus=0 if gpus else 1,
        )
    )
    for row in dataset.iter_rows():
        yield row["start"], np.load(io.BytesIO(row["vectors"]))


class _Encode:
    def __init__(self, options: IndexOptions, device: str) -> None:
        self.encoder = load_encoder(options, device)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        np.save(buffer := io.BytesIO(), self.encoder.encode(json.loads(row["texts"])))
        return {"start": row["start"], "vectors": buffer.getvalue()}
