"""Dense retrieval: the query's vector against the passages', which stay in a mapped file."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from threading import Thread

import numpy as np
from cachetools import LRUCache

from deepcontrol_core.errors import UserError
from retrieval_service.clients.batching import cached
from retrieval_service.index.build_vectors import VECTORS
from retrieval_service.index.manifest import IndexOptions
from retrieval_service.rankers.encoders import load_encoder
from retrieval_service.rankers.hardware import Hardware
from retrieval_service.rankers.ranking import Ranking, best

# An index holds only its encoder's name. One stored vector shows whether that is still the same model.
PROBE, PROBE_TEXT = "probe.npy", "Rivers carry water from the mountains to the sea."


class Dense:
    def __init__(self, folder: Path, options: IndexOptions, hardware: Hardware) -> None:
        from retrieval_service.rankers.nearest import open_nearest

        mapped = np.load(folder / VECTORS, mmap_mode="r")
        if options.vector_index != "flat":
            mapped.base.madvise(mmap.MADV_RANDOM)  # single rows are read, so reading ahead is waste
        self.vectors = np.asarray(mapped)
        # An exact search reads every page. The disk brings them while the encoder loads.
        pages = self.vectors.ravel()[:: mmap.PAGESIZE // self.vectors.itemsize]
        reader = Thread(target=pages.sum, daemon=True)
        if options.vector_index == "flat" and not hardware.gpus:
            reader.start()
        self.encoder = load_encoder(options, "cuda" if hardware.gpus else "cpu")
        if not self._made_the_vectors(folder / PROBE):
            raise UserError(
                f"The encoder {options.encoder} has changed since {folder.parent} was built with it. "
                "Put the old model back, or build the index again."
            )
        if reader.is_alive():
            reader.join()
        self.nearest = open_nearest(folder, self.vectors, options, hardware)
        # An expansion comes with the query of the search before it.
        self.recent: LRUCache[str, np.ndarray] = LRUCache(8192)

    def _made_the_vectors(self, probe: Path) -> bool:
        if self.encoder.dimensions != self.vectors.shape[1]:
            return False
        return not probe.exists() or self.encoder.encode([PROBE_TEXT])[0] @ np.load(probe) > 0.995

    def rank(self, queries: Sequence[str], depth: int) -> list[Ranking]:
        scores, rows = self.nearest(self._encode(queries), min(depth, len(self.vectors)))
        return [best(row[row >= 0], score[row >= 0], depth) for row, score in zip(rows, scores, strict=True)]

    def score(self, query: str, span: range) -> np.ndarray:
        return self.vectors[span.start : span.stop] @ self._encode([query])[0]

    def _encode(self, queries: Sequence[str]) -> np.ndarray:
        return np.stack(cached(self.recent, queries, lambda new: self.encoder.encode(new, query=True)))
