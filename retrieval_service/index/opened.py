"""An open index: plain, synchronous Python. Its methods are those of `calls.Method`."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from deepcontrol_core.errors import UserError
from deepcontrol_core.evidence import Hit, Node, Passage
from retrieval_service.calls import DEPTHS, MAX_DEPTH, MAX_HIT_PASSAGES, Expand, Search, clean
from retrieval_service.clients.batching import cached
from retrieval_service.index.manifest import INDEX, Manifest
from retrieval_service.index.store import Store
from retrieval_service.index.summary import summarize
from retrieval_service.rankers.bm25 import BM25
from retrieval_service.rankers.dense import Dense
from retrieval_service.rankers.encoders import (
    BACKGROUND_SAMPLE,
    Encoder,
    background_distance,
    load_encoder,
    sample_rows,
)
from retrieval_service.rankers.hardware import Hardware, check_memory
from retrieval_service.rankers.lucene import Lucene
from retrieval_service.rankers.ranking import Hybrid, Ranker, Ranking

NODE = re.compile(r"([sp])(0|[1-9][0-9]{0,9})")
CACHE_BYTES = 32 * 2**20


class Index:
    """One thread may rank while another embeds; otherwise not thread-safe."""

    def __init__(self, index: Path, manifest: Manifest, hardware: Hardware) -> None:
        self.manifest, self.options, self.gpus = manifest, manifest.options, hardware.gpus
        check_memory(manifest, hardware)
        folder = index / manifest.data
        if not folder.is_dir():
            raise UserError(f"{folder} is gone: the index was rebuilt or partly copied. Serve it again.")
        INDEX.check(index, manifest.files)  # A replica on another machine has a copy of its own.
        try:
            self.store = Store(folder)
            self.dense = Dense(folder, self.options, hardware) if self.options.dense else None
            self.ranker = self._open_ranker(folder)
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{index} is damaged ({error}). Copy it or build it again.") from error
        self.rankings: LRUCache[tuple[str, int], Ranking] = LRUCache(
            CACHE_BYTES, lambda ranking: 1000 + 16 * len(ranking[0])
        )
        self.embedded: LRUCache[int, np.ndarray] = LRUCache(4 * CACHE_BYTES, lambda vector: vector.nbytes)

    def _open_ranker(self, folder: Path) -> Ranker:
        if self.dense and self.options.retriever == "dense":
            return self.dense
        if self.manifest.lucene or self.options.retriever == "pyserini":
            words: Ranker = Lucene(folder, self.manifest.lucene, self.store, self.options)
        else:
            words = BM25(folder, self.options)
        return Hybrid(self.dense, words) if self.dense else words

    def search(self, searches: Sequence[Search]) -> list[list[Hit]]:
        results: dict[Search, list[Hit]] = {}
        for depth in DEPTHS:
            # Deep enough, as a rule, for k different sources; if not, the next depth has its turn.
            todo = [each for each in searches if each not in results and min(4 * each.k, MAX_DEPTH) <= depth]
            for search, ranking in zip(todo, self._rank(todo, depth), strict=True):
                hits = self._hits(ranking, search.k)
                if len(hits) == search.k or len(ranking[0]) < depth or depth == MAX_DEPTH:
                    results[search] = hits
        return [results[search] for search in searches]

    def retrieve(self, searches: Sequence[Search]) -> list[list[tuple[str, str, float]]]:
        """The best passages, ungrouped: corpus id, contents and score."""
        store, results = self.store, {}
        for depth in DEPTHS:
            todo = [each for each in searches if each not in results and min(each.k, MAX_DEPTH) <= depth]
            for search, (rows, scores) in zip(todo, self._rank(todo, depth), strict=True):
                results[search] = [
                    (store.corpus_id(row), store.contents(row), score)
                    for row, score in zip(rows[: search.k].tolist(), scores.tolist(), strict=False)
                ]
        return [results[search] for search in searches]

    def _rank(self, searches: Sequence[Search], depth: int) -> list[Ranking]:
        keys = [(clean(search.query), depth) for search in searches]
        asked = [key for key in keys if key[0]]
        found = cached(self.rankings, asked, lambda new: self.ranker.rank([key[0] for key in new], depth))
        rankings = dict(zip(asked, found, strict=True))
        return [rankings.get(key, (np.empty(0, int), np.empty(0))) for key in keys]

    def _hits(self, ranking: Ranking, k: int) -> list[Hit]:
        store = self.store
        sources: dict[int, list[Passage]] = {}
        for row, score in zip(ranking[0].tolist(), ranking[1].tolist(), strict=True):
            if len(sources) >= k:
                break
            root = (chain := store.ancestors(row))[0]
            if len(passages := sources.setdefault(root, [])) < MAX_HIT_PASSAGES:
                # A lone section covers what its parent covers, and is opened along with it.
                opened = [inner for outer, inner in pairwise(chain) if store.span(inner) != store.span(outer)]
                path = tuple(f"s{section}" for section in (root, *opened))
                title, *headings = map(store.title, chain)
                passages.append(
                    Passage(
                        f"p{row}", store.corpus_id(row), title, store.text(row), score, path, tuple(headings)
                    )
                )
        return [
            Hit(f"s{root}", passages[0].title, self._summary(root), passages[0].score, tuple(passages))
            for root, passages in sources.items()
        ]

    def _summary(self, section: int) -> str:
        texts = map(self.store.text, self.store.span(section))
        limits = self.options.summary_words, self.options.summary_characters
        return self.store.summary(section) or summarize(texts, *limits)

    def expand(self, expansions: Sequence[Expand]) -> list[list[Node]]:
        return [self._expand(expansion) for expansion in expansions]

    def _expand(self, expansion: Expand) -> list[Node]:
        store = self.store
        sections, passages = store.children(section := self._row(expansion.node, "s"))
        while len(sections) == 1 and not passages:
            sections, passages = store.children(sections[0])
        span = store.span(section)
        # Children tile their parent's passages, so each is known by its first.
        section_at = {store.span(child).start: child for child in sections}
        starts = np.array(sorted([*section_at, *passages]))
        if len(starts) > 1 and (query := clean(expansion.query)):
            scores = np.maximum.reduceat(self.ranker.score(query, span), starts - span.start)
            starts = starts[np.argsort(-scores, kind="stable")]
        title = store.title(store.ancestors(span.start)[0])
        return [
            Node(f"p{start}", title, store.text(start), store.corpus_id(start))
            if (child := section_at.get(start)) is None
            else Node(f"s{child}", store.title(child), self._summary(child))
            for start in starts[: expansion.limit].tolist()
        ]

    def _row(self, node: str, kind: str) -> int:
        match = NODE.fullmatch(node)
        what, count = ("section", self.store.sections) if kind == "s" else ("passage", self.store.passages)
        if not match or match[1] != kind or int(match[2]) >= count:
            raise UserError(f"{node[:40]!r} is no {what} of this index. Use an id that it returned for one.")
        return int(match[2])

    def vectors(self, passages: Sequence[str]) -> list[np.ndarray]:
        rows = [self._row(passage, "p") for passage in passages]
        return list(self.dense.vectors[rows]) if self.dense else cached(self.embedded, rows, self._embed)

    def background_distance(self, askers: Sequence[None]) -> list[float]:
        return [self.manifest.background_distance or self._sampled_distance] * len(askers)

    @cached_property
    def _sampled_distance(self) -> float:
        return background_distance(self._embed(sample_rows(self.store.passages, BACKGROUND_SAMPLE).tolist()))

    @cached_property
    def _encoder(self) -> Encoder:
        return load_encoder(self.options, "cuda" if self.gpus else "cpu")

    def _embed(self, rows: Iterable[int]) -> np.ndarray:
        return self._encoder.encode([self.store.indexed_texts(row, row + 1)[0] for row in rows])
