import json
import random

import pytest

from retrieval_service.client import open_local
from retrieval_service.index import build


@pytest.fixture(scope="session")
def rows():
    """600 passages, three to an article, in wiki-18's layout. Only passage i has the word `key{i}`."""
    draw = random.Random(0)
    words = [f"word{number}" for number in range(400)]
    weights = [1 / (rank + 5) for rank in range(400)]
    texts = (" ".join(draw.choices(words, weights, k=draw.randint(10, 50))) for _ in range(600))
    return [
        {"id": f"row-{row}", "contents": f'"Article{row // 3}"\n{text} key{row}.'}
        for row, text in enumerate(texts)
    ]


@pytest.fixture(scope="session")
def write_corpus(tmp_path_factory):
    def write(rows):
        path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture(scope="session")
def corpus(rows, write_corpus):
    return write_corpus(rows)


@pytest.fixture(scope="session")
def make_index(tmp_path_factory):
    def make(corpus, retriever="bm25", encoder="words", **options):
        out = tmp_path_factory.mktemp("index")
        build.build_index([corpus], out, retriever=retriever, encoder=encoder, **options)
        return out

    return make


@pytest.fixture
def open_trees(make_index, corpus, monkeypatch):
    """A retriever over trees that no file has to spell."""

    def open_(documents, retriever="bm25", **options):
        monkeypatch.setattr(build, "read_corpus", lambda paths, **options: iter(documents))
        return open_local(make_index(corpus, retriever, **options))

    return open_
