"""Building: interruptions, prebuilt indexes, approximate indexes, and what is refused."""

import json
import shutil
import tarfile
from asyncio import run
from contextlib import contextmanager

import faiss
import numpy as np
import pytest

from deepcontrol_core.errors import UserError
from retrieval_service.client import open_local
from retrieval_service.index import build_vectors as encode
from retrieval_service.index.build import build_index, corpus_changed
from retrieval_service.index.manifest import IndexOptions, Manifest, read_manifest
from retrieval_service.rankers import bm25, nearest, torch_search
from retrieval_service.rankers.dense import PROBE_TEXT
from retrieval_service.rankers.encoders import HashedWords
from retrieval_service.rankers.hardware import Hardware, check_memory
from tests.support import as_first_format


def vectors_of(index):
    return np.load(index / read_manifest(index).data / "vectors.npy")


def best_id(index, query):
    return run(open_local(index).search(query, 1))[0].passages[0].corpus_id


def calling(action, during):
    """A progress callback that calls `action` whenever the named step advances."""

    @contextmanager
    def progress(label, total):
        yield lambda count: count and label.startswith(during) and action()

    return progress


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def encoded(monkeypatch):
    """The texts that the `words` encoder is given."""
    texts, real = [], HashedWords.encode
    monkeypatch.setattr(HashedWords, "encode", lambda self, new, **kw: texts.extend(new) or real(self, new))
    monkeypatch.setattr(encode, "MIN_CHUNK", 100)
    return texts


@pytest.mark.parametrize("step", ["Reading", "Encoding", "Indexing"])
def test_an_interrupted_build_leaves_the_old_index_and_resumes(
    corpus, write_corpus, make_index, encoded, monkeypatch, step
):
    monkeypatch.setattr(bm25, "SEGMENT", 250)
    out = make_index(write_corpus([{"id": "old", "title": "Old", "text": "key77"}]))
    with pytest.raises(KeyboardInterrupt):
        build_index([corpus], out, retriever="hybrid", encoder="words", progress=calling(interrupt, step))
    assert best_id(out, "key77") == "old"
    still_open = open_local(out)

    build_index([corpus], out, retriever="hybrid", encoder="words")
    assert sum(text != PROBE_TEXT for text in encoded) == 600
    assert best_id(out, "key77") == "row-77"
    assert run(still_open.search("key77", 1))[0].title == "Old"
    assert len([path for path in out.iterdir() if path.is_dir()]) == 1
    np.testing.assert_array_equal(vectors_of(out), vectors_of(make_index(corpus, "dense")))


def test_a_corpus_edited_after_the_interruption_is_read_again(rows, write_corpus, tmp_path):
    corpus = write_corpus(rows)
    with pytest.raises(KeyboardInterrupt):
        build_index([corpus], tmp_path, progress=calling(interrupt, "Indexing"))
    corpus.write_text(corpus.read_text().replace("key77.", "changed."))
    build_index([corpus], tmp_path)
    assert best_id(tmp_path, "changed") == "row-77"


def test_an_index_knows_an_edit_of_its_corpus_from_a_copy(make_index, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.md").write_text("Tea costs 3.")
    out, copy = make_index(docs), shutil.copytree(docs, tmp_path / "copy", copy_function=shutil.copy)
    (copy / "questions.csv").write_text("question,answer\nWhy?,So\n")
    assert not corpus_changed([copy], out)
    (copy / "b.md").write_text("More.")
    (docs / "a.md").write_text("Tea costs 4.")
    assert corpus_changed([copy], out) and corpus_changed([docs], out)


def test_an_index_without_a_corpus_digest_or_an_encoder_probe_opens(corpus, make_index):
    out = make_index(corpus, "hybrid")
    as_first_format(out / "index.json", "corpus_digest")
    next(out.glob("data-*/probe.npy")).unlink()
    assert best_id(out, "key77") == "row-77"
    assert not corpus_changed([corpus.parent], out)


def test_vectors_are_reused_only_for_the_same_text(rows, corpus, write_corpus, make_index, encoded):
    out = make_index(corpus, "dense")
    build_index([corpus], out, retriever="hybrid", encoder="words")
    assert len(encoded) < 620
    edited = write_corpus([*rows[:-1], {"id": "row-599", "contents": '"Article199"\nOther.'}])
    build_index([edited], out, retriever="dense", encoder="words")
    assert len(encoded) >= 1200


def test_encoding_on_ray_data_gives_the_same_vectors(ray_cluster, corpus, make_index, encoded):
    spread = vectors_of(make_index(corpus, "dense", distribute=True))
    assert encoded == [PROBE_TEXT]
    np.testing.assert_array_equal(spread, vectors_of(make_index(corpus, "dense")))


def test_refusals_change_nothing(corpus, make_index, tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    with pytest.raises(UserError, match="something other than an index"):
        build_index([corpus], tmp_path)
    with pytest.raises(UserError, match="lies in the corpus"):
        build_index([tmp_path], tmp_path / "index")
    for options, message in [
        ({"retriever": "bm52"}, "'bm25'"),
        ({"language": "klingon"}, "german"),
        ({"vector_index": "hnsw"}, "--retriever dense"),
        ({"k1": float("inf")}, "k1"),
        ({"b": 1.01}, "b: .* 1"),
        ({"effort": 0}, "effort"),
        ({"summary_characters": 19}, "summary_characters: .* 20"),
        ({"retriever": "dense", "encoder": "./nowhere"}, "is missing"),
    ]:
        with pytest.raises(UserError, match=message):
            build_index([corpus], tmp_path / "index", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    out = make_index(corpus)
    with pytest.raises(UserError, match="Another process"):
        build_index([corpus], out, progress=calling(lambda: build_index([corpus], out), "Reading"))


def test_unfinished_damaged_newer_and_pickled_indexes_are_refused(corpus, make_index, tmp_path):
    with pytest.raises(UserError, match="not a finished index"):
        open_local(tmp_path)
    out = make_index(corpus)
    manifest = read_manifest(out)
    np.save(next(out.glob("data-*/bm25/*/terms.npy")), np.array([{}]), allow_pickle=True)
    with pytest.raises(UserError, match="damaged"):
        open_local(out)
    (out / "index.json").write_text(
        json.dumps({**manifest.model_dump(), "kind": "deepcontrol-index", "format": 3})
    )
    with pytest.raises(UserError, match="format 3"):
        open_local(out)


@pytest.mark.parametrize("segment", [0, 1, 2])
def test_an_index_that_lacks_a_segment_is_named_as_damaged(corpus, make_index, monkeypatch, segment):
    monkeypatch.setattr(bm25, "SEGMENT", 250)
    out = make_index(corpus)
    shutil.rmtree(lost := sorted(out.glob("data-*/bm25/*"))[segment])
    with pytest.raises(UserError, match=rf"damaged: .*{lost.name}/counts.npy is missing"):
        open_local(out)
    as_first_format(out / "index.json")
    with pytest.raises(UserError, match=r"damaged .* of 600 passages"):
        open_local(out)


def test_blanked_vectors_are_refused_and_not_reused(corpus, make_index):
    out = make_index(corpus, "dense")
    good = vectors_of(out)
    np.load(next(out.glob("data-*/vectors.npy")), "r+")[1:75] = 0
    with pytest.raises(UserError, match=r"vectors\.npy has changed"):
        open_local(out)
    build_index([corpus], out, retriever="dense", encoder="words")
    np.testing.assert_array_equal(vectors_of(out), good)


@pytest.mark.parametrize("kind", ["hnsw", "compressed"])
def test_an_approximate_index_reports_its_recall_and_gives_exact_scores(corpus, make_index, kind):
    out = make_index(corpus, "dense", vector_index=kind)
    assert 0.95 < read_manifest(out).recall <= 1
    found, exact = (
        run(open_local(o).search("word9 word80", 1))[0] for o in (out, make_index(corpus, "dense"))
    )
    assert (found.id, found.score) == (exact.id, pytest.approx(exact.score))


def test_recall_falls_with_effort(corpus, make_index):
    assert read_manifest(make_index(corpus, "dense", vector_index="compressed", effort=1)).recall < 0.8


@pytest.mark.parametrize("kind", ["hnsw", "compressed"])
def test_a_tiny_corpus_and_a_huge_effort_need_no_warning(rows, write_corpus, make_index, capfd, kind):
    out = make_index(write_corpus(rows[:3]), "dense", vector_index=kind, effort=10**12)
    assert (read_manifest(out).recall, capfd.readouterr().err) == (1, "")


def test_a_small_batch_is_searched_as_one_matrix_product():
    vectors = np.random.default_rng(0).standard_normal((500, 384), np.float32)
    assert vectors[:4].size >= faiss.cvar.distance_compute_blas_threshold
    assert nearest.exact(vectors)(vectors[:4], 1)[1].ravel().tolist() == [0, 1, 2, 3]


def test_an_index_larger_than_memory_is_refused_with_what_would_fit(corpus, make_index):
    wiki = Manifest(data="data-0", options=IndexOptions(), documents=1, passages=21_015_324, dimensions=768)
    with pytest.raises(
        UserError, match=r"needs 64.6 GB.*compressed` \(8.24 GB\).*--gpus.*32.3 GB"
    ) as refusal:
        check_memory(wiki, Hardware(memory_gb=16))
    assert "hnsw" not in str(refusal.value)
    out = make_index(corpus, "dense")
    as_first_format(out / "index.json")
    next(out.glob("data-*/vectors.npy")).unlink()  # the estimate comes before any loading
    with pytest.raises(UserError, match="--vector-index hnsw"):
        open_local(out, memory_gb=0.001)


def test_half_precision_search_in_shards_finds_the_exact_neighbours(monkeypatch):
    monkeypatch.setattr(torch_search, "BLOCK", 1024)
    monkeypatch.setattr(torch_search, "RESCORED", 50)
    vectors = np.random.default_rng(0).standard_normal((5001, 32), np.float32)
    faiss.normalize_L2(vectors)
    scores, found = torch_search.TorchSearch(vectors, ["cpu", "cpu"])(vectors[-9:], 3)
    expected = faiss.knn(vectors[-9:], vectors, 3, faiss.METRIC_INNER_PRODUCT)
    np.testing.assert_allclose(scores, expected[0], atol=1e-3)
    np.testing.assert_array_equal(found, expected[1])
    assert sorted(torch_search.TorchSearch(vectors[:2], ["cpu"] * 3)(vectors[:1], 5)[1][0]) == [0, 1]


@pytest.fixture
def prebuilt(rows, tmp_path):
    """Writes a FAISS index of the corpus, cut into parts at an arbitrary byte, as wiki-18's is."""
    vectors = HashedWords("english").encode([row["contents"] for row in rows])

    def write(vectors=vectors, layout="Flat"):
        index = faiss.index_factory(vectors.shape[1], layout, faiss.METRIC_INNER_PRODUCT)
        index.add(vectors)
        data = faiss.serialize_index(index).tobytes()
        (tmp_path / "part_aa").write_bytes(data[:700_001])
        (tmp_path / "part_ab").write_bytes(data[700_001:])
        return [tmp_path / "part_aa", tmp_path / "part_ab"]

    write.vectors = vectors
    return write


@pytest.mark.parametrize(("layout", "kind"), [("Flat", "flat"), ("HNSW16", "hnsw")])
def test_wiki18s_tar_and_its_faiss_parts_load_without_encoding(
    corpus, prebuilt, make_index, encoded, tmp_path, layout, kind
):
    with tarfile.open(tmp_path / "wiki-18.jsonl.gz", "w:gz") as tar:
        tar.add(corpus, "data00/wiki_dump.jsonl")
    encoded.clear()
    out = make_index(tmp_path / "wiki-18.jsonl.gz", "dense", faiss_index=prebuilt(layout=layout))
    manifest = read_manifest(out)
    assert (manifest.documents, manifest.passages, manifest.options.vector_index) == (200, 600, kind)
    assert len(encoded) < 300
    np.testing.assert_allclose(vectors_of(out), prebuilt.vectors, atol=1e-6)
    assert best_id(out, json.loads(corpus.read_text().splitlines()[421])["contents"]) == "row-421"


def test_a_prebuilt_index_that_is_not_this_corpuss_is_refused(
    rows, corpus, write_corpus, prebuilt, make_index
):
    def refused(message, parts, corpus=corpus):
        with pytest.raises(UserError, match=message):
            make_index(corpus, "dense", faiss_index=parts)

    refused("599 rows and .* 600 vectors", prebuilt(), write_corpus(rows[:-1]))
    refused("no whole FAISS index", prebuilt()[:1])
    refused("no whole FAISS index", prebuilt()[::-1])
    refused("not those of this corpus", prebuilt(np.roll(prebuilt.vectors, 1, axis=0)))
    refused("1024 dimensions", prebuilt(np.tile(prebuilt.vectors, 2)))
    refused("unit length", prebuilt(prebuilt.vectors * 2))
    broken = write_corpus(rows)
    broken.write_text(broken.read_text().replace('"row-41",', '"row-41"'))
    refused("42", prebuilt(), broken)
