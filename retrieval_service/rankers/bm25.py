"""BM25 without Java, by Lucene's formula.

The postings are sparse matrices, one for each segment of the corpus, so that building needs the memory of
one segment and can resume, and searching needs only mapped files.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from deepcontrol_core.files import flush
from retrieval_service.index.manifest import IndexOptions
from retrieval_service.index.store import Store
from retrieval_service.rankers.analyzer import Analyzer
from retrieval_service.rankers.ranking import Ranking, best

SEGMENT = 131_072
STEP = 4096


def build_bm25(store: Store, folder: Path, options: IndexOptions, advance: Callable[[int], None]) -> None:
    analyzer = Analyzer(options.language)
    for start in range(0, store.passages, SEGMENT):
        stop = min(start + SEGMENT, store.passages)
        segment = folder / "bm25" / f"{start:010}"
        if (segment / "done").exists():
            advance(stop - start)
            continue
        passages: list[np.ndarray] = []
        for first in range(start, stop, STEP):
            texts = store.indexed_texts(first, min(first + STEP, stop))
            passages += map(analyzer.terms, texts)
            advance(len(texts))
        segment.mkdir(parents=True, exist_ok=True)
        for name, array in _invert(passages).items():
            np.save(segment / name, array)
            flush(segment / f"{name}.npy")
        (segment / "done").touch()


def _invert(passages: list[np.ndarray]) -> dict[str, np.ndarray]:
    import pyarrow as pa
    from scipy.sparse import csr_array

    lengths = np.array([len(terms) for terms in passages], np.int32)
    encoded = pa.array(np.concatenate(passages)).dictionary_encode()
    terms, place = np.unique(encoded.dictionary.to_numpy(), return_inverse=True)
    term_of = place.astype(np.int32)[encoded.indices.to_numpy()]
    row_of = np.repeat(np.arange(len(passages), dtype=np.int32), lengths)
    counts = csr_array((np.ones_like(row_of), (term_of, row_of)), shape=(len(terms), len(passages)))
    return {
        "terms": terms,
        "starts": counts.indptr,
        "rows": counts.indices,
        "counts": counts.data.clip(max=255).astype(np.uint8),
        "lengths": lengths,
    }


class _Segment:
    def __init__(self, folder: Path) -> None:
        self.first = int(folder.name)
        self.terms, self.starts, self.rows, self.counts, self.lengths = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("terms", "starts", "rows", "counts", "lengths")
        )

    def postings(self, terms: np.ndarray) -> np.ndarray:
        """Where each term's postings start and stop: [2, terms]."""
        return self.starts[np.stack([self.terms.searchsorted(terms, side) for side in ("left", "right")])]  # type: ignore[call-overload]


class BM25:
    def __init__(self, folder: Path, options: IndexOptions) -> None:
        self.analyzer = Analyzer(options.language)
        self.segments = [_Segment(path) for path in sorted(folder.glob("bm25/[0-9]*"))]
        self.passages = sum(len(segment.lengths) for segment in self.segments)
        if self.passages != (stored := Store(folder).passages):
            raise ValueError(
                f"the segments in {folder.name}/bm25 hold {self.passages:,} of {stored:,} passages"
            )
        mean_length = max(sum(int(segment.lengths.sum()) for segment in self.segments), 1) / self.passages
        self.base, self.slope = options.k1 * (1 - options.b), options.k1 * options.b / mean_length

    def rank(self, queries: Sequence[str], depth: int) -> list[Ranking]:
        return [self._rank(query, depth) for query in queries]

    def _rank(self, query: str, depth: int) -> Ranking:
        rows, scores = np.empty(0, np.int64), np.empty(0)
        for segment, postings, weights in self._look_up(query):
            new = self._scores(segment, postings, weights)
            above = np.flatnonzero(new > (scores[-1] if len(scores) == depth else 0))
            rows, scores = best(np.append(rows, segment.first + above), np.append(scores, new[above]), depth)
        return rows, scores

    def score(self, query: str, span: range) -> np.ndarray:
        return np.concatenate(
            [
                self._scores(part, *rest)[max(span.start - part.first, 0) : span.stop - part.first]
                for part, *rest in self._look_up(query)
                if span.start - len(part.lengths) < part.first < span.stop
            ]
        )

    def _look_up(self, query: str) -> list[tuple[_Segment, np.ndarray, np.ndarray]]:
        terms, repeats = np.unique(self.analyzer.terms(query), return_counts=True)
        postings = [segment.postings(terms) for segment in self.segments]
        frequency = sum(stops - starts for starts, stops in postings)
        weights = repeats * np.log1p((self.passages - frequency + 0.5) / (frequency + 0.5))
        return [(segment, found, weights) for segment, found in zip(self.segments, postings, strict=True)]

    def _scores(self, segment: _Segment, postings: np.ndarray, weights: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(segment.lengths))
        for (start, stop), weight in zip(postings.T.tolist(), weights.tolist(), strict=True):
            rows, counts = segment.rows[start:stop].astype(np.intp), segment.counts[start:stop]
            scores[rows] += weight * counts / (self.slope * segment.lengths[rows] + self.base + counts)
        return scores
