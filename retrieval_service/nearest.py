"""Nearest vectors."""

from pathlib import Path

import faiss
import numpy as np

from retrieval_service.dense import Nearest
from retrieval_service.manifest import IndexOptions


def open_nearest(folder: Path, vectors: np.ndarray, options: IndexOptions, gpus: int) -> Nearest:
    return lambda queries, depth: faiss.knn(queries, vectors, depth, faiss.METRIC_INNER_PRODUCT)
