"""Trees, vectors and a background distance on top of a server that speaks only Search-R1's `/retrieve`.

Such a server cannot look a passage up by id. So a node's id here holds its text, and any worker can expand
or embed what another one found.
"""

import asyncio
import json
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np
from cachetools import LRUCache

from deepcontrol_core.errors import UserError
from deepcontrol_core.evidence import Hit, Node, Passage
from retrieval_service.calls import MAX_HIT_PASSAGES, Expand, Method, Search
from retrieval_service.clients.batching import cached
from retrieval_service.clients.remote import HttpRetriever
from retrieval_service.index.manifest import IndexOptions
from retrieval_service.index.summary import summarize
from retrieval_service.rankers.analyzer import Analyzer
from retrieval_service.rankers.encoders import BACKGROUND_SAMPLE, background_distance, load_encoder
from retrieval_service.readers.rows import title_and_text

MAX_TOPK = 512
# The server offers no random passages; the hits for unrelated words are the next best sample.
PROBES = (
    "river music war company species election film school engine football church island king disease "
    "language railway painting market planet law village novel ship computer food army mountain energy "
    "family newspaper building theory"
)

Found = tuple[str, str, str, float]  # corpus id, title, text, score


class _Embedder:
    def __init__(self, options: IndexOptions) -> None:
        self.options, self.lock = options, threading.Lock()
        self.encoder = cache(lambda: load_encoder(options))
        self.known: LRUCache[str, np.ndarray] = LRUCache(32_768)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Embedder, (self.options,)

    def __call__(self, texts: list[str]) -> list[np.ndarray]:
        with self.lock:
            return cached(self.known, texts, self.encoder().encode)


class SearchR1Retriever(HttpRetriever):
    slots = 2  # their server works on one request at a time

    def __init__(self, address: str, token: str, deadline: float, retries: int, encoder: str) -> None:
        super().__init__(address, token, deadline, retries)
        self.options = IndexOptions(encoder=encoder)
        self.embed = _Embedder(self.options)
        self.distance: float | None = None

    async def _run(self, method: Method, items: list) -> Sequence:
        if method == "search":
            return await super()._run(method, items)
        if method == "expand":
            return [self._expand(item) for item in items]
        if method == "vectors":
            nodes = map(_unpack, items)
            return await asyncio.to_thread(self.embed, [f"{title}\n{texts[0]}" for title, _, texts in nodes])
        if self.distance is None:
            probes = [Search(word, 2) for word in PROBES.split()]
            sample = {hit.passages[0].id for hits in await super()._run("search", probes) for hit in hits}
            vectors = await self._run("vectors", sorted(sample)[:BACKGROUND_SAMPLE])
            self.distance = background_distance(np.array(vectors))
        return [self.distance] * len(items)

    async def _attempt(self, method: Method, items: list) -> Sequence:
        results: dict[Search, list[Hit]] = {item: [] for item in items}
        todo = [item for item in results if item.query and item.k]
        topk = min(4 * max(item.k for item in items), MAX_TOPK)
        while todo:
            deeper = []
            for item, found in zip(todo, await self._rank([item.query for item in todo], topk), strict=True):
                results[item] = self._hits(found, item.k)
                if len(results[item]) < item.k and len(found) == topk < MAX_TOPK:
                    deeper.append(item)
            todo, topk = deeper, min(4 * topk, MAX_TOPK)
        return [results[item] for item in items]

    async def _rank(self, queries: list[str], topk: int) -> list[list[Found]]:
        body = {
            "queries": queries,
            "topk": topk,
            "return_scores": True,
        }  # Without scores, their server fails.
        answer = (await self._request("POST", self.address, body))["result"]
        # FAISS fills a ranking that is longer than its index with the lowest float.
        return [
            [as_found(e["document"], e["score"]) for e in entries if e["score"] > -1e30] for entries in answer
        ]

    def _hits(self, ranked: list[Found], k: int) -> list[Hit]:
        sources: dict[str | Found, list[Found]] = {}
        for found in ranked:
            if len(sources) >= k:
                break
            sources.setdefault(found[1] or found, []).append(found)
        hits = []
        for source in sources.values():
            ids, titles, texts, scores = zip(*source[:MAX_HIT_PASSAGES], strict=True)
            root = _pack(title := titles[0], ids, texts)
            passages = tuple(
                Passage(_pack(title, [name], [text], "p"), name, title, text, score, (root,))
                for name, text, score in zip(ids, texts, scores, strict=True)
            )
            summary = summarize(texts[:1], self.options.summary_words, self.options.summary_characters)
            hits.append(Hit(root, title, summary, scores[0], passages))
        return hits

    def _expand(self, expansion: Expand) -> list[Node]:
        title, ids, texts = _unpack(expansion.node)
        order = np.argsort(-Analyzer("english").overlap(expansion.query, texts), kind="stable")
        return [
            Node(_pack(title, [ids[row]], [texts[row]], "p"), title, texts[row], ids[row])
            for row in order[: expansion.limit]
        ]


def as_found(document: Mapping[str, Any], score: float) -> Found:
    if "contents" in document:
        title, text = title_and_text("", document["contents"])
    else:
        title, text = document.get("title", ""), document["text"]
    name = document.get("id")
    if name is None:  # their BM25 hits
        name = blake2b(f"{title}\n{text}".encode(errors="replace"), digest_size=8).hexdigest()
    return str(name), title, text, float(score)


def _pack(title: str, ids: Sequence[str], texts: Sequence[str], kind: str = "s") -> str:
    return kind + json.dumps([title, ids, texts], ensure_ascii=False)


def _unpack(node: str) -> tuple[str, list[str], list[str]]:
    try:
        title, ids, texts = json.loads(node[1:])
    except ValueError, TypeError:
        raise UserError(f"{node[:40]!r} is no node of this retriever. Use an id that it returned.") from None
    return title, ids, texts
