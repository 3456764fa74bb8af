"""What a search and an expansion mean, on every back end that needs no Java."""

import asyncio
import pickle
import random
import subprocess
import sys
from asyncio import run
from itertools import pairwise

import bm25s
import numpy as np
import pytest

from deepcontrol_core.errors import UserError
from retrieval_service.calls import MAX_DEPTH, MAX_HIT_PASSAGES, QUERY_CHARACTERS, Search
from retrieval_service.client import open_local
from retrieval_service.index import store
from retrieval_service.index.summary import summarize
from retrieval_service.rankers import bm25
from retrieval_service.rankers.encoders import background_distance
from retrieval_service.rankers.ranking import fuse
from retrieval_service.tree import Paragraph, Section

every_retriever = pytest.mark.parametrize("retriever", ["bm25", "dense", "hybrid"])


def leaf(name, text):
    return Paragraph(name, text)


TOWN = Section(
    "Town",
    [
        Section(
            "All",
            [
                leaf("intro", "A market place by the river."),
                Section("Empty", [Section("Emptier")]),
                Section("History", [Section("Early", [leaf("romans", "Romans built a fort.")])]),
                Section(
                    "Economy",
                    [Section("Mills", [leaf("wool", "Wool was spun.")]), leaf("tin", "Tin was mined.")],
                    summary="Trades.",
                ),
            ],
        )
    ],
)
LAKE = Section("Lake", [leaf("lake", "Pike swim here.")])


@every_retriever
def test_expanding_a_passages_path_shows_it_at_the_last_step_only(open_trees, retriever):
    index = open_trees([LAKE, Section("Nothing"), TOWN], retriever)
    for query, name, steps in [
        ("pike", "lake", 1),
        ("river", "intro", 1),
        ("fort", "romans", 2),
        ("wool", "wool", 3),
    ]:
        hit = run(index.search(query, 1))[0]
        passage = hit.passages[0]
        assert (passage.corpus_id, len(passage.path), passage.path[0]) == (name, steps, hit.id)
        firsts = [run(index.expand(node, query, 1))[0].id for node in passage.path]
        assert firsts == [*passage.path[1:], passage.id]


def test_children_are_summaries_or_whole_passages_and_keep_their_order_without_a_match(open_trees):
    index = open_trees([TOWN])
    children = run(index.expand(run(index.search("tin", 1))[0].id, "unheard", 9))
    assert [(child.title, child.text, child.corpus_id) for child in children] == [
        ("Town", "A market place by the river.", "intro"),
        ("History", "Romans built a fort.", None),
        ("Economy", "Trades.", None),
    ]


def test_search_walks_down_to_the_kth_source(open_trees):
    long = Section("Long", [leaf(f"long{n}", "owl owl owl") for n in range(300)])
    second = Section("Second", [leaf("a", "owl and barn"), leaf("b", "owl in a very old red barn")])
    hits = run(open_trees([second, long, LAKE]).search("owl", 2))
    assert [hit.title for hit in hits] == ["Long", "Second"]
    assert [p.corpus_id for p in hits[0].passages] == [f"long{n}" for n in range(MAX_HIT_PASSAGES)]
    assert [p.corpus_id for p in hits[1].passages] == ["a"]


def test_bm25_scores_equal_another_implementations_across_segments(rows, corpus, make_index, monkeypatch):
    monkeypatch.setattr(bm25, "SEGMENT", 250)
    monkeypatch.setattr(store, "BATCH_ROWS", 100)
    index = open_local(make_index(corpus))
    oracle = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
    oracle.index([row["contents"].replace('"', "").strip(".").split() for row in rows], show_progress=False)
    for query in ["word3 word90 word3", "word399 key251 word0"]:
        expected = oracle.get_scores(query.split())
        (found,) = run(index.call("retrieve", [Search(query, 20)]))
        assert [score for *_, score in found] == pytest.approx(np.sort(expected)[::-1][:20], rel=1e-5)
        assert all(expected[int(name[4:])] == pytest.approx(score, rel=1e-5) for name, *_, score in found)
    straddling = run(index.search("key250", 1))[0]
    assert [node.corpus_id for node in run(index.expand(straddling.id, "key250", 3))] == [
        "row-250",
        "row-249",
        "row-251",
    ]


@every_retriever
def test_odd_queries_get_ordinary_answers(open_trees, retriever):
    index = open_trees([LAKE, TOWN], retriever)
    assert run(index.search("", 5)) == run(index.search(" \n", 5)) == run(index.search("pike", 0)) == []
    assert [hit.title for hit in run(index.search("pike fort", 10**6))] in (
        ["Lake", "Town"],
        ["Town", "Lake"],
    )
    assert run(index.search("pike \ud800 \0 " + "x" * 10**6, 1))[0].title == "Lake"


def test_a_query_and_a_ranking_end_at_their_limits(open_trees):
    index = open_trees([LAKE, *(Section("Owl", [leaf(str(n), "owl")]) for n in range(MAX_DEPTH + 1))])
    assert len(run(index.search("owl", MAX_DEPTH + 1))) == MAX_DEPTH
    assert len(run(index.call("retrieve", [Search("owl", MAX_DEPTH + 1)]))[0]) == MAX_DEPTH
    longest = "x" * (QUERY_CHARACTERS - 5) + " pike"
    assert [len(run(index.search(query, 1))) for query in (longest, f"x{longest}")] == [1, 0]


def test_bm25_returns_nothing_that_does_not_match(open_trees):
    index = open_trees([LAKE, TOWN])
    assert [hit.title for hit in run(index.search("pike", 5))] == ["Lake"]
    assert run(index.search("the of ???", 5)) == []


@pytest.mark.parametrize(
    ("query", "title"),
    [
        ("中国的首都是哪里", "zh"),
        ("日本で一番高い山", "ja"),
        ("한국의 수도", "ko"),
        ("เมืองหลวงของประเทศไทย", "th"),
        ("गंगा कहाँ है", "hi"),
        ("ВОЛГА", "ru"),
        ("Dvorak's", "cs"),
        ("ｉＰｈｏｎｅ", "mixed"),
    ],
)
def test_other_scripts_are_found(open_trees, query, title):
    texts = {
        "zh": "北京是中国的首都。",
        "ja": "富士山は日本で最も高い山です。",
        "ko": "서울은 대한민국의 수도이다.",
        "th": "กรุงเทพเป็นเมืองหลวงของไทย",
        "hi": "गंगा भारत की नदी है।",
        "ru": "Волга впадает в Каспийское море.",
        "cs": "Antonín Dvořák byl skladatel.",
        "mixed": "苹果公司发布了iPhone手机。",
    }
    index = open_trees([Section(name, [leaf(name, text)]) for name, text in texts.items()])
    assert run(index.search(query, 1))[0].title == title


def test_the_index_remembers_its_language(open_trees):
    documents = [Section("Dorf", [leaf("1", "Die alten Häuser")]), LAKE]
    assert run(open_trees(documents, language="german").search("Haus", 1))[0].title == "Dorf"
    assert run(open_trees(documents).search("Haus", 1)) == []


def test_summaries():
    text = "Dr. J. Smith lived in the U.S. Army camp. He left. He came back."
    assert summarize([text], 2, 220) == "Dr. J. Smith lived in the U.S. Army camp."
    assert summarize([text], 10, 220) == "Dr. J. Smith lived in the U.S. Army camp. He left."
    assert summarize([text], 10, 21) == "Dr. J. Smith lived…"
    assert summarize(["One.", "Two\nwords.", "More."], 3, 220) == "One. Two words."
    assert summarize(["Al (d. 1093) was Bo's. He left."], 1, 220) == "Al (d. 1093) was Bo's."
    assert summarize(["北京" * 200], 20, 21) == "北京" * 10 + "…"


def test_fusion_and_background_distance_by_hand():
    found, scores = fuse([np.array([7, 3]), np.array([3])])
    assert (found.tolist(), scores.tolist()) == ([3, 7], pytest.approx([1 / 12 + 1 / 11, 1 / 11]))
    assert background_distance(np.array([[1, 0], [0, 1], [0.6, 0.8]])) == pytest.approx(1 - 1.4 / 3)


def test_vectors_on_demand_equal_stored_ones(corpus, make_index):
    lazy, stored = (open_local(make_index(corpus, retriever)) for retriever in ("bm25", "dense"))
    vectors = run(lazy.vectors(["p7", "p599", "p7"]))
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    np.testing.assert_array_equal(vectors, run(stored.vectors(["p7", "p599", "p7"])))
    assert run(lazy.background_distance()) == pytest.approx(run(stored.background_distance()), abs=0.03)


def test_a_bm25_index_is_built_and_searched_without_torch_faiss_or_ray(corpus, tmp_path):
    script = """
import asyncio, pathlib, sys
from retrieval_service.index import build
from retrieval_service import client
corpus, out = map(pathlib.Path, sys.argv[1:])
build.build_index([corpus], out)
hits = asyncio.run(client.open_local(out).search("key4", 1))
print(hits[0].title, {"torch", "faiss", "ray"} & {*sys.modules})
"""
    printed = subprocess.check_output([sys.executable, "-c", script, corpus, tmp_path], text=True)
    assert printed == "Article1 set()\n"


def test_a_bad_id_fails_only_its_own_call(corpus, make_index):
    index = pickle.loads(pickle.dumps(open_local(make_index(corpus))))

    async def together():
        calls = (index.expand(node, "", 5) for node in ("s0", "s200", "p0", "s-1", "s199"))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(result) for result in run(together())] == [list, UserError, UserError, UserError, list]


@every_retriever
def test_512_queries_at_once_are_batched_and_cached_and_equal_single_ones(corpus, make_index, retriever):
    path = make_index(corpus, retriever)
    busy, calm = open_local(path), open_local(path)
    batches, rank = [], busy.index.ranker.rank
    busy.index.ranker.rank = lambda queries, depth: batches.append(len(queries)) or rank(queries, depth)
    queries = [(f"key{n} word{n % 50}", 1 + n % 3) for n in range(512)]

    async def at_once():
        return await asyncio.gather(*(busy.search(*query) for query in queries))

    async def in_turn():
        return [await calm.search(*query) for query in queries]

    def scores(results):
        return [hit.score for hits in results for hit in hits]

    together = run(at_once())
    assert scores(together) == pytest.approx(scores(run(in_turn())), abs=1e-5)
    assert run(at_once()) == together
    assert batches == [256, 256]


def test_in_random_trees_every_passage_is_reached_once_and_by_its_path(open_trees):
    rng, names = random.Random(0), []

    def grow(depth):
        if depth == 0 or (depth < 4 and rng.random() < 0.4):
            names.append(f"key{len(names)}")
            return leaf(names[-1], f"Some text about {names[-1]}.")
        return Section("Part", [grow(depth - 1) for _ in range(rng.randrange(4))])

    index = open_trees([grow(4) for _ in range(40)])

    async def below(node):
        children = await index.expand(node, "", 100)
        return [n for c in children for n in ([c.corpus_id] if c.is_passage else await below(c.id))]

    async def scenario():
        roots = {}
        for name in names:
            passage = (await index.search(name, 1))[0].passages[0]
            roots[passage.path[0]] = None
            for outer, inner in pairwise([*passage.path, passage.id]):
                assert inner in [child.id for child in await index.expand(outer, name, 100)]
        return [name for root in roots for name in await below(root)]

    assert run(scenario()) == names and len(names) > 50
