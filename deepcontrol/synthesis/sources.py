"""An index's passages as material for questions, in an order that a resumed run finds again."""

import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from deepcontrol.synthesis.spans import Span, spans
from deepcontrol_core.evidence import Passage
from retrieval_service.index.manifest import read_manifest
from retrieval_service.index.store import Store

ROUNDS = 6  # the most questions that are tried on one passage
DEV_SHARE = 0.15
SAMPLE = 1000  # passages from which the number of possible tries is estimated

type Split = Literal["train", "dev"]


class Source(NamedTuple):
    key: str
    passage: Passage
    span: Span


def split_of(passage: Passage) -> Split:
    """Goes by the text, so that a passage that the corpus repeats stays on one side."""
    return "dev" if zlib.crc32(passage.text.encode(errors="replace")) < DEV_SHARE * 2**32 else "train"


class Sources:
    def __init__(self, index: Path) -> None:
        self._store = Store(index / read_manifest(index).data)
        self.passages = self._store.passages
        self._order = np.random.default_rng(0).permutation(self.passages)

    def __iter__(self) -> Iterator[Source]:
        """Every passage has its first turn before any has a second."""
        for turn in range(ROUNDS):
            for row in map(int, self._order):
                passage, found = self._read(row)
                if turn < len(found):
                    yield Source(f"{row}-{turn}", passage, found[turn])

    def estimated_count(self) -> int:
        counts = [min(len(self._read(int(row))[1]), ROUNDS) for row in self._order[:SAMPLE]]
        return sum(counts) * self.passages // len(counts)

    def _read(self, row: int) -> tuple[Passage, list[Span]]:
        store = self._store
        title, *headings = map(store.title, store.ancestors(row))
        passage = Passage(f"p{row}", store.corpus_id(row), title, store.text(row), 0, (), tuple(headings))
        return passage, spans(passage.text, title, random.Random(row))
