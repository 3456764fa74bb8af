"""Generated passages, vectors and queries for the retrieval benchmarks."""

import json
from pathlib import Path

import faiss
import numpy as np

from retrieval_service.index.manifest import IndexOptions
from retrieval_service.index.prebuilt import CHECKED
from retrieval_service.rankers.encoders import load_encoder, sample_rows

VOCABULARY, WORDS, PER_ARTICLE, CHUNK = 1_000_000, 100, 6, 10_000
COMMON = (
    "who what when where which was is the of in first film city river king song war album team born died "
    "built won played named country capital largest company school year president island actor language"
)


def words(draw: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Word numbers by Zipf's law, without the 30 commonest, which would be stop words."""
    return (30 * (VOCABULARY / 30) ** draw.random(shape)).astype(int)


def write_corpus(path: Path, passages: int) -> None:
    """In wiki-18's layout and about its size: 100 words a passage, six passages an article."""
    draw = np.random.default_rng(0)
    spelled = np.array([f"w{number:x}" for number in range(VOCABULARY)], object)
    with path.open("w") as file:
        for start in range(0, passages, CHUNK):
            texts = spelled[words(draw, (min(CHUNK, passages - start), WORDS))].tolist()
            for row, text in enumerate(texts, start):
                contents = f'"Article {row // PER_ARTICLE}"\n{" ".join(text)}.'
                file.write(json.dumps({"id": str(row), "contents": contents}) + "\n")


def unit_vectors(count: int, dimensions: int, seed: int) -> np.ndarray:
    vectors = np.random.default_rng(seed).standard_normal((count, dimensions), np.float32)
    faiss.normalize_L2(vectors)
    return vectors


def write_faiss(path: Path, corpus: Path, passages: int) -> None:
    """Random vectors in the default encoder's shape. The few rows that an import checks get real ones."""
    encoder = load_encoder(IndexOptions())
    vectors = unit_vectors(passages, encoder.dimensions, seed=0)
    checked = set(sample_rows(passages, CHECKED).tolist())
    with corpus.open() as lines:
        texts = [json.loads(line)["contents"] for row, line in enumerate(lines) if row in checked]
    vectors[sorted(checked)] = encoder.encode(texts)
    index = faiss.IndexFlatIP(encoder.dimensions)
    index.add(vectors)
    faiss.write_index(index, str(path))


def plain_queries(count: int) -> list[str]:
    """All different, and about 14 tokens once encoded, as Natural Questions' are."""
    draw, queries = np.random.default_rng(1), dict[str, None]()
    while len(queries) < count:
        queries[" ".join(draw.choice(COMMON.split(), draw.integers(6, 15)))] = None
    return list(queries)


def corpus_queries(count: int) -> list[str]:
    """Six of the corpus's words each."""
    return [" ".join(f"w{word:x}" for word in row) for row in words(np.random.default_rng(1), (count, 6))]
