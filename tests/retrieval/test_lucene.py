"""Pyserini, for real."""

import json
import os
from asyncio import run
from contextlib import contextmanager

import pytest

from deepcontrol_core.errors import UserError
from retrieval_service.calls import Search
from retrieval_service.client import connect, open_local
from retrieval_service.index.build import build_index
from retrieval_service.rankers import lucene


@pytest.fixture(scope="module", autouse=True)
def java():
    try:
        return lucene.java()
    except UserError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


def test_lucene_scores_as_the_embedded_engine_does(corpus, make_index, capfd):
    theirs, ours = (open_local(make_index(corpus, retriever)) for retriever in ("pyserini", "bm25"))
    searches = [Search(f"key{n} word{n}", 3) for n in range(0, 400, 7)]
    for a, b in zip(
        run(theirs.call("retrieve", searches)), run(ours.call("retrieve", searches)), strict=True
    ):
        assert a[0][:2] == b[0][:2]
        assert a[0][2] == pytest.approx(b[0][2], rel=0.02)  # Lucene rounds lengths
    hit = run(theirs.search("key5", 10**6))[0]
    assert [node.corpus_id for node in run(theirs.expand(hit.id, "key5", 2))] == ["row-5", "row-3"]
    for query in ["", "the", 'title:( "AND ~*', "".join(map(chr, range(0x4E00, 0x5E00))), "😀"]:
        assert run(theirs.search(query, 5)) == []
    assert capfd.readouterr().out == ""


def test_an_interrupted_lucene_build_resumes_and_is_served(ray_cluster, corpus, tmp_path, monkeypatch):
    from retrieval_service.server.app import deploy
    from retrieval_service.server.deployment import remove

    monkeypatch.setattr(lucene, "STEP", 200)
    counts = []

    @contextmanager
    def progress(label, total):
        def advance(count):
            counts.append(count)
            if len(counts) == 2:
                raise KeyboardInterrupt

        yield advance if total else lambda count: None

    with pytest.raises(KeyboardInterrupt):
        build_index([corpus], tmp_path, retriever="pyserini", progress=progress)
    build_index([corpus], tmp_path, retriever="pyserini", progress=progress)
    assert counts == [200, 200, 400, 200]
    try:
        hits = run(connect(deploy(tmp_path, name="lucene")).search("key1 key599", 5))
    finally:
        remove("lucene")
    assert {hit.passages[0].corpus_id for hit in hits} == {"row-1", "row-599"}


def test_a_prebuilt_index_is_matched_to_the_corpus_by_id(
    java, rows, corpus, write_corpus, make_index, tmp_path
):
    indexer = java("io.anserini.index.SimpleIndexer")(str(tmp_path))
    indexer.addRawDocuments([json.dumps(row) for row in reversed(rows)])
    indexer.close()
    for retriever in ("pyserini", "hybrid"):
        index = open_local(out := make_index(corpus, retriever, lucene_index=tmp_path))
        passage = run(index.search("key421", 1))[0].passages[0]
        assert (passage.corpus_id, passage.text[-7:]) == ("row-421", "key421.")
    renumbered = [{**row, "id": str(number)} for number, row in enumerate(rows)]
    for wrong, message in [(rows[1:], "599 rows"), (renumbered, "by their ids")]:
        with pytest.raises(UserError, match=message):
            make_index(write_corpus(wrong), "pyserini", lucene_index=tmp_path)
    tmp_path.rename(f"{tmp_path}-moved")
    with pytest.raises(UserError, match="is gone"):
        open_local(out)
