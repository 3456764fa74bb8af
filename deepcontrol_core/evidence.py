"""What a retriever returns. A source is a tree: document, nested sections, passages as leaves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Passage:
    """A leaf that matched a query."""

    id: str  # node ids are opaque, and stable for one index
    corpus_id: str  # the corpus's own id, as `Question.supporting_ids` names it
    title: str  # its document's
    text: str
    score: float
    path: tuple[str, ...]  # the nodes to expand, root first, for this passage to be shown
    headings: tuple[str, ...] = ()  # of the sections that hold it, outermost first

    @property
    def place(self) -> str:
        """Returns its path in its document, such as `Guide > Install > Linux`."""
        return " > ".join(dict.fromkeys(filter(None, (self.title, *self.headings))))

    @property
    def section(self) -> str:
        return " > ".join(filter(None, self.headings))


@dataclass(frozen=True)
class Hit:
    """A source, with those of its passages that ranked above the last source found, best first."""

    id: str
    title: str
    summary: str
    score: float
    passages: tuple[Passage, ...]


@dataclass(frozen=True)
class Node:
    """A child that an expansion shows: a section by its summary, or a passage in full."""

    id: str
    title: str  # a section's heading; for a passage, its document's title
    text: str
    corpus_id: str | None = None  # passages only

    @property
    def is_passage(self) -> bool:
        return self.corpus_id is not None


def next_to_open(path: Sequence[str], numbers: Mapping[str, int]) -> list[int]:
    """The agent's id for the deepest node of a path that it has been shown, if it has been shown any."""
    return [numbers[node] for node in path if node in numbers][-1:]


class Retriever(Protocol):
    """Every call raises `RetrievalError` when the service stays unreachable."""

    async def search(self, query: str, k: int) -> list[Hit]:
        """The best `k` sources, best first."""

    async def expand(self, node: str, query: str, limit: int) -> list[Node]:
        """The first `limit` children of a node, best match first. A chain of lone sections is skipped."""

    async def vectors(self, passages: Sequence[str]) -> np.ndarray:
        """Unit vectors for passages by node id: float32 [passages, dimensions]."""

    async def background_distance(self) -> float:
        """1 minus the mean cosine of random pairs of passages."""

    async def close(self) -> None:
        """Ends its connections."""
