"""Text to unit vectors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from deepcontrol_core.errors import UserError
from retrieval_service.index.manifest import IndexOptions
from retrieval_service.rankers.analyzer import Analyzer

WORDS = "words"
BACKGROUND_SAMPLE = 64  # passages, where they must be encoded for the purpose


class Encoder(Protocol):
    dimensions: int
    settings: dict[str, str]  # the prefixes and pooling in use, under their names in `IndexOptions`

    def encode(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        """float32 [texts, dimensions]"""


class HashedWords:
    """A bag of words, which needs neither a download nor torch."""

    dimensions = 512

    def __init__(self, language: str) -> None:
        self.analyzer = Analyzer(language)
        self.settings: dict[str, str] = {}

    def encode(self, texts: Sequence[str], *, query: bool = False) -> np.ndarray:
        vectors = np.zeros((len(texts), self.dimensions), np.float32)
        for vector, text in zip(vectors, texts, strict=True):
            terms, counts = np.unique(self.analyzer.terms(text).view(np.int64), return_counts=True)
            np.add.at(vector, terms % self.dimensions, np.sign(terms) * (1 + np.log(counts)))
        vectors[~vectors.any(axis=1), 0] = 1  # a text without words still gets a unit vector
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def load_encoder(options: IndexOptions, device: str | None = "cpu") -> Encoder:
    """With no device, a GPU if there is one."""
    if options.encoder == WORDS:
        return HashedWords(options.language)
    if options.encoder.startswith((".", "/", "~")) and not Path(options.encoder).is_dir():
        raise UserError(
            f"The encoder's folder {options.encoder} is missing. Check the path, or copy it there."
        )
    from retrieval_service.rankers.sentence_encoder import SentenceEncoder

    try:
        encoder = SentenceEncoder(options, device)
        encoder.encode(["A model of another kind loads, and fails here."])
    except Exception as error:  # each of a model's files has its own library, with its own errors
        cause = str(error).strip().partition("\n")[0].removesuffix(".")
        raise UserError(
            f"Cannot load the encoder {options.encoder!r}. {cause}. "
            "Name a sentence encoder on the Hugging Face Hub, or its whole folder, with safetensors weights."
        ) from error
    return encoder


def sample_rows(rows: int, size: int) -> np.ndarray:
    """The same sample every time, so that every replica and every build agrees."""
    return np.sort(np.random.default_rng(0).choice(rows, min(size, rows), replace=False))


def background_distance(vectors: np.ndarray) -> float:
    """1 minus the mean cosine over all pairs of different rows. Never 0, since novelty is divided by it."""
    count = len(vectors)
    if count < 2:
        return 1.0
    total = vectors.sum(axis=0, dtype=np.float64)
    return max(1 - float(total @ total - count) / (count * (count - 1)), 1e-3)
