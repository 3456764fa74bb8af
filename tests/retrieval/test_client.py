"""Clients against a server that behaves as Search-R1's does, and that can be told to misbehave."""

import asyncio
import pickle
import re
from contextlib import asynccontextmanager

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from deepcontrol_core.errors import RetrievalError, UserError
from retrieval_service.client import connect

CORPUS = [
    *({"id": str(n), "contents": f'"Owls"\nOwl fact {n}: owl music.'} for n in range(20)),
    {"id": "20", "contents": '"Barns"\nA barn by the river. An owl lives there.'},
    {"id": "21", "contents": '"Barns"\nHay is kept dry for the market.'},
    {"id": "22", "contents": "Kings\nA king went to war."},
]


@asynccontextmanager
async def their_server(faults=(), ids=True):
    faults, seen = list(faults), []

    async def retrieve(request):
        seen.append(body := await request.json())
        if faults and (fault := faults.pop(0)):
            await asyncio.sleep(5 if fault == "hang" else 0)
            return web.Response(status=fault if isinstance(fault, int) else 200, text="<html>\n  <body>")
        assert body["return_scores"]
        result = []
        for query in body["queries"]:
            scored = [
                (sum(word in query.split() for word in re.findall(r"\w+", row["contents"].lower())), row)
                for row in CORPUS
            ]
            ranked = sorted(scored, key=lambda pair: -pair[0])[: body["topk"]]
            ranked += [(-3.4e38, CORPUS[-1])] * (body["topk"] - len(ranked))
            result.append(
                [{"document": row if ids else {"contents": row["contents"]}, "score": s} for s, row in ranked]
            )
        return web.json_response({"result": result})

    app = web.Application()
    app.router.add_post("/retrieve", retrieve)
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/retrieve")), seen


@pytest.mark.parametrize("ids", [True, False])
def test_one_worker_expands_and_embeds_what_another_found(ids):
    async def main():
        async with their_server(ids=ids) as (url, _):
            one = connect(url, encoder="words")
            other = pickle.loads(pickle.dumps(one))
            owls, barns = await one.search("owl", 2)
            assert (owls.title, barns.title, len(barns.passages)) == ("Owls", "Barns", 1)
            assert barns.passages[0].path == (barns.id,)
            (child,) = await other.expand(owls.id, "fact 7", 1)
            assert (child.id, child.text) == (owls.passages[7].id, "Owl fact 7: owl music.")
            assert len({passage.corpus_id for passage in owls.passages}) == len(owls.passages)
            vectors = await other.vectors([child.id, owls.passages[0].id, barns.passages[0].id])
            np.testing.assert_array_equal(vectors[:1], await one.vectors([child.id]))
            assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2]
            assert 0.3 < await one.background_distance() == await other.background_distance()
            everything = await one.search("king", 50)
            assert [(hit.title, len(hit.passages)) for hit in everything[::2]] == [("Kings", 1), ("Barns", 2)]
            assert await one.search(" ", 5) == []
            await one.close()

    asyncio.run(main())


def test_their_server_is_never_asked_for_more_than_512_passages():
    async def main():
        async with their_server() as (url, seen):
            assert len(await connect(url).search("owl", 129)) == 3
        assert [body["topk"] for body in seen] == [512]

    asyncio.run(main())


def test_concurrent_calls_share_a_request_and_outlast_faults():
    async def main():
        async with their_server([502, "hang"]) as (url, seen):
            client = connect(url, deadline=6)
            results = await asyncio.gather(*(client.search(f"fact {n}", 1) for n in range(20)))
        assert [hits[0].passages[0].corpus_id for hits in results] == [str(n) for n in range(20)]
        assert [len(body["queries"]) for body in seen] == [20, 20, 20]

    asyncio.run(main())


@pytest.mark.parametrize(
    ("faults", "limits", "error", "message", "requests"),
    [
        ([503] * 9, {"retries": 1}, RetrievalError, "2 times.*503", 2),
        (["garbage"] * 9, {"retries": 0}, RetrievalError, "JSON", 1),
        (["hang"] * 9, {"deadline": 0.6}, RetrievalError, "did not answer", 1),
        ([404] * 9, {}, UserError, "404: <html> <body>", 1),
    ],
)
def test_retries_are_bounded(faults, limits, error, message, requests):
    async def main():
        async with their_server(faults) as (url, seen):
            with pytest.raises(error, match=message):
                await connect(url, **limits).search("owl", 1)
            assert len(seen) == requests

    asyncio.run(main())


@pytest.mark.parametrize(
    "address", ["localhost:8000", "ftp://localhost", "http://", "http://localhost:x", "a/b"]
)
def test_a_malformed_address_is_refused_at_once(address):
    with pytest.raises(UserError, match="http://HOST:PORT"):
        connect(address)
