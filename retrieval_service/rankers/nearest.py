"""Nearest vectors with FAISS: exact over the mapped file, or approximate and then rescored from it."""

from collections.abc import Callable
from pathlib import Path

import faiss
import numpy as np

from retrieval_service.calls import MAX_DEPTH
from retrieval_service.index.manifest import IndexOptions
from retrieval_service.rankers.encoders import sample_rows
from retrieval_service.rankers.hardware import HNSW_LINKS, Hardware

APPROXIMATE = "approximate.faiss"
CHUNK = 16_384
OVERFETCH = 3  # candidates for each result; rescoring them undoes most of what compression loses
RECALL_DEPTH = 10

# Queries times dimensions from which FAISS multiplies matrices. Its default, 128,000, is more than a batch
# holds, so each query would read all vectors for itself: ten times slower on one thread.
faiss.cvar.distance_compute_blas_threshold = 1536

# Queries [n, dimensions] and a depth, to scores and rows [n, at least depth], in any order. Row -1 is none.
Nearest = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def read_faiss(path: Path) -> faiss.Index:
    try:
        return faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
    except (RuntimeError, MemoryError) as error:
        raise ValueError(f"FAISS cannot read {path.name}: {str(error).rpartition(': ')[2][:200]}") from error


def exact(vectors: np.ndarray) -> Nearest:
    return lambda queries, depth: faiss.knn(queries, vectors, depth, faiss.METRIC_INNER_PRODUCT)


def open_nearest(folder: Path, vectors: np.ndarray, options: IndexOptions, hardware: Hardware) -> Nearest:
    if hardware.gpus:
        from retrieval_service.rankers import gpu

    if options.vector_index == "flat":
        return gpu.exact(vectors, hardware) if hardware.gpus else exact(vectors)
    index, effort = read_faiss(folder / APPROXIMATE), min(options.effort, len(vectors))
    if isinstance(index, faiss.IndexHNSW):  # has no GPU form; a GPU then only encodes
        index.hnsw.efSearch = effort
    elif lists := faiss.try_extract_index_ivf(index):
        lists.nprobe = effort
        if hardware.gpus and gpu.has_faiss_gpu():
            lists.nprobe = min(effort, gpu.MAX_SELECTED)
            index = gpu.shard(index, hardware.gpus)

    def search(queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        _, rows = index.search(queries, min(OVERFETCH * depth, MAX_DEPTH))
        return np.stack([vectors[found] @ query for found, query in zip(rows, queries, strict=True)]), rows

    return search


def build_approximate(vectors: np.ndarray, folder: Path, kind: str, advance: Callable[[int], None]) -> None:
    rows, dimensions = vectors.shape
    lists = max(min(int(rows**0.5), rows // 40), 1)
    layout = f"HNSW{HNSW_LINKS},SQ8" if kind == "hnsw" else f"IVF{lists},SQ4"
    index = faiss.index_factory(dimensions, layout, faiss.METRIC_INNER_PRODUCT)
    if isinstance(index, faiss.IndexIVF):
        index.cp.min_points_per_centroid = 1  # or FAISS prints a warning for a tiny corpus
    index.train(vectors[sample_rows(rows, max(64 * lists, CHUNK))])
    for start in range(0, rows, CHUNK):
        index.add(chunk := vectors[start : start + CHUNK])
        advance(len(chunk))
    with (folder / "approximate.new").open("wb") as file:  # so that a full disk is an OSError
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]
    (folder / "approximate.new").replace(folder / APPROXIMATE)


def measure_recall(approximate: Nearest, vectors: np.ndarray, queries: np.ndarray, depth: int) -> float:
    """The share of exact search's top 10 that a search to `depth` finds. An equal score counts as found."""
    top = min(RECALL_DEPTH, len(vectors))
    least = exact(vectors)(queries, top)[0][:, -1:]
    scores, rows = approximate(queries, depth)
    return float(((scores >= least - 1e-6) & (rows >= 0)).sum(axis=1).clip(max=top).mean() / top)
