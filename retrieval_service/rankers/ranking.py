"""What every back end does, and how two of them are fused."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

Ranking = tuple[np.ndarray, np.ndarray]  # passage rows and their scores, best first
FUSION_OFFSET = 10  # the smaller, the more a first place outweighs two middling ones


class Ranker(Protocol):
    def rank(self, queries: Sequence[str], depth: int) -> list[Ranking]:
        """At most `depth` passages for each query."""

    def score(self, query: str, span: range) -> np.ndarray:
        """A score for every passage of one section."""


def best(rows: np.ndarray, scores: np.ndarray, depth: int) -> Ranking:
    """The highest scores; among equals, the earliest rows."""
    if len(scores) > depth:
        kept = scores >= np.partition(scores, -depth)[-depth]
        rows, scores = rows[kept], scores[kept]
    order = np.lexsort((rows, -scores))[:depth]
    return rows[order], scores[order]


def fuse(orders: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Reciprocal rank fusion: the rows in any of the orders, ascending, and their scores."""
    rows, places = np.unique(np.concatenate(orders), return_inverse=True)
    votes = np.concatenate([1 / (FUSION_OFFSET + 1 + np.arange(len(order))) for order in orders])
    return rows, np.bincount(places, votes)


class Hybrid:
    def __init__(self, dense: Ranker, words: Ranker) -> None:
        self.dense, self.words = dense, words

    def rank(self, queries: Sequence[str], depth: int) -> list[Ranking]:
        pairs = zip(self.dense.rank(queries, depth), self.words.rank(queries, depth), strict=True)
        return [best(*fuse([dense[0], words[0]]), depth) for dense, words in pairs]

    def score(self, query: str, span: range) -> np.ndarray:
        dense, words = self.dense.score(query, span), self.words.score(query, span)
        matching = np.argsort(-words, kind="stable")[: np.count_nonzero(words)]
        return fuse([np.argsort(-dense, kind="stable"), matching])[1]
