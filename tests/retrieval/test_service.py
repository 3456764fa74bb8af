"""The Serve application, by name and over HTTP, and the commands."""

import asyncio
import json
import subprocess
import sys
from asyncio import run
from urllib.parse import urlsplit

import numpy as np
import pytest
import ray
import requests
from fastapi.testclient import TestClient

from deepcontrol_core.errors import UserError
from retrieval_service.calls import MAX_BODY_BYTES, MAX_ITEMS, MAX_RESULTS, TOKEN_VARIABLE, Expand
from retrieval_service.client import connect, open_local
from retrieval_service.server.app import deploy
from retrieval_service.server.deployment import remove
from retrieval_service.server.http_api import create_api

TOKEN = {"Authorization": "Bearer sesame"}


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")


@pytest.fixture(scope="module")
def index(corpus, make_index):
    return make_index(corpus)


@pytest.fixture(scope="module")
def private(ray_cluster, index):
    yield deploy(index, name="private")
    remove("private")


@pytest.fixture(scope="module")
def url(private, index):
    """Deployed after an application without HTTP, and beside it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TOKEN_VARIABLE, "sesame")
        url = deploy(index, name="public", port=0)
    yield url
    remove("public")


def post(url, body):
    return requests.post(url, json=body, headers=TOKEN, timeout=60)


async def everything(retriever):
    hits = await retriever.search("key5 word7", 3)
    children = await retriever.expand(hits[0].id, "key5", 2)
    vectors = await retriever.vectors([child.id for child in children])
    return hits, children, vectors.tolist(), await retriever.background_distance()


def test_every_way_in_gives_the_same_answers(index, private, url):
    expected = run(everything(open_local(index)))
    assert expected[1][0].corpus_id == "row-5"
    for retriever in map(connect, (private, "public", url)):
        assert run(everything(retriever)) == run(everything(retriever)) == expected
        with pytest.raises(UserError, match=r"'s999' is no section"):
            run(retriever.expand("s999", "", 1))
        run(retriever.close())


def test_a_used_client_can_be_sent_to_a_worker(private, url):
    clients = [connect(private), connect(url)]
    expected = [run(client.search("key9", 1)) for client in clients]
    task = ray.remote(num_cpus=0)(lambda: [asyncio.run(client.search("key9", 1)) for client in clients])
    assert ray.get(task.remote()) == expected


def test_512_clients_at_once_while_health_checks_answer(index, url):
    queries = [f"key{n} word{n % 50}" for n in range(512)]

    async def ask(retrievers):
        return await asyncio.gather(*(r.search(q, 2) for r, q in zip(retrievers, queries, strict=True)))

    async def with_checks():
        checks = (
            asyncio.to_thread(requests.get, f"{url}/{path}", timeout=60) for path in ("health", "ready")
        )
        return await asyncio.gather(ask([connect(url) for _ in queries]), *checks)

    results, health, ready = run(with_checks())
    assert (health.status_code, ready.status_code) == (200, 200)
    assert results == run(ask([open_local(index)] * 512))


def test_search_r1s_call(rows, url):
    scored = post(f"{url}/retrieve", {"queries": ["key5", ""], "topk": 10**6, "return_scores": True})
    (entry,), nothing = scored.json()["result"]
    assert (entry["document"], nothing) == (rows[5], [])
    assert entry["score"] > 0
    bare = post(f"{url}/retrieve", {"queries": ["key5 word0"], "topk": None}).json()["result"][0]
    assert (len(bare), bare[0]) == (3, rows[5])
    assert post(f"{url}/retrieve", {"queries": []}).json() == {"result": []}
    through_theirs = run(everything(connect(f"{url}/retrieve", encoder="words")))
    np.testing.assert_array_equal(through_theirs[2][0], run(everything(connect(url)))[2][0])


def test_the_token_is_demanded(index, url, monkeypatch):
    assert urlsplit(url).hostname == "127.0.0.1"
    assert requests.post(f"{url}/retrieve", json={"queries": ["key5"]}, timeout=60).status_code == 401
    for password, status in [("sesame", 200), ("wrong", 401)]:
        with_password = url.replace("://", f"://x:{password}@")
        assert (
            requests.post(f"{with_password}/retrieve", json={"queries": []}, timeout=60).status_code == status
        )
    with pytest.raises(UserError, match="Take the password out"):
        connect(with_password)
    monkeypatch.setenv(TOKEN_VARIABLE, "wrong")
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        run(connect(url).search("key5", 1))
    monkeypatch.delenv(TOKEN_VARIABLE)
    with pytest.raises(UserError, match="needs a token"):
        deploy(index, name="open", host="0.0.0.0", port=0)


def test_a_request_just_past_a_limit_is_told_the_limit(url):
    most = [{"query": "", "k": MAX_RESULTS // MAX_ITEMS}] * MAX_ITEMS
    assert post(f"{url}/search", most).json() == [[]] * MAX_ITEMS
    for path, body, status, limit in [
        ("search", [*most, {"query": "", "k": 0}], 422, "16384"),
        ("expand", [{"node": "s0"}] * (MAX_ITEMS + 1), 422, "16384"),
        ("vectors", ["p0"] * (MAX_ITEMS + 1), 422, "16384"),
        ("retrieve", {"queries": [""] * (MAX_ITEMS + 1)}, 422, "16384"),
        ("search", [*most[1:], {"query": "", "k": 9}], 422, "131,072"),
        ("retrieve", {"queries": [""] * MAX_ITEMS, "topk": 9}, 422, "131,072"),
        ("expand", [{"node": "s0", "limit": 10**9}] * 65, 422, "131,072"),
        ("vectors", ["p" * (MAX_BODY_BYTES - 3)], 413, "16,777,216"),
    ]:
        answer = post(f"{url}/{path}", body)
        assert (answer.status_code, limit in answer.text) == (status, True)


def test_the_client_splits_expansions_that_one_request_cannot_hold(index, url):
    every_child = [Expand("s0", limit=10**9)] * 100
    found = run(connect(url).call("expand", every_child))
    assert found[0]
    assert found == run(open_local(index).call("expand", every_child))


def test_a_process_that_has_used_serve_can_start_another_clusters_daemons(url, capfd):
    assert run(connect("public").search("key1", 1))
    # As Ray starts them. gRPC's handlers log at every fork, and abort only some.
    assert all(subprocess.run(["true"], preexec_fn=lambda: None).returncode == 0 for _ in range(20))
    assert "fork() handlers" not in capfd.readouterr().err


def test_bad_requests_and_docs(index, ray_cluster):
    api = create_api(open_local(index), connect("not-deployed", retries=0), None)
    with TestClient(api, base_url="http://127.0.0.1") as client:
        assert client.post("/search", json=[{"query": "key1"}]).json()[0][0]["title"] == "Article0"
        assert client.post("/search", json=[], headers={"Host": "elsewhere.invalid"}).status_code == 403
        for body in ([{"k": -1}], {}):
            assert client.post("/search", json=body).status_code == 422
        for path, item in [("/search", {"query": "a", "topk": 9}), ("/expand", {"node": "s0", "topk": 9})]:
            misnamed = client.post(path, json=[item])
            assert (misnamed.status_code, "topk" in misnamed.text) == (422, True)
        as_form = client.post("/search", data={"query": "a"})  # as `curl -d` sends
        assert (as_form.status_code, "Content-Type" in as_form.text) == (422, True)
        assert (client.get("/health").status_code, client.get("/ready").status_code) == (200, 503)
        assert "No retrieval service has that name" in client.get("/ready").text
        assert {"/retrieve", "/search", "/expand"} <= set(client.get("/openapi.json").json()["paths"])


def test_what_cannot_be_deployed_is_named(index, url, corpus, make_index):
    with pytest.raises(UserError, match="Cannot listen"):
        deploy(index, name="second", port=urlsplit(url).port)
    with pytest.raises(UserError, match="already runs"):
        deploy(index, name="public")
    with pytest.raises(UserError, match="GPUs"):
        deploy(index, name="second", gpus=99)
    with pytest.raises(UserError, match=r"^Searching 600 vectors"):
        deploy(make_index(corpus, "dense"), name="second", memory_gb=0.0001)


def test_a_killed_replica_is_replaced_under_its_client(private):
    client = connect(private)
    before = run(client.search("key9", 1))
    (replica,) = [a for a in ray.util.list_named_actors(True) if f"{private}#Replica" in a["name"]]
    ray.kill(ray.get_actor(**replica))
    assert run(client.search("key9", 1)) == before


def test_the_commands(corpus, url, tmp_path):
    def command(*words):
        return subprocess.run([sys.executable, "-m", "deepcontrol", *words], capture_output=True, text=True)

    built = command("index", corpus, "--out", tmp_path, "--summary-characters", "30", "--json")
    assert json.loads(built.stdout)["passages"] == 600, built.stderr
    (hit,) = json.loads(command("search", tmp_path, "key5", "--json").stdout)
    assert (hit["title"], len(hit["summary"]) <= 30) == ("Article1", True)
    assert command("search", url, "key5").stdout.startswith("1. Article1")
    missing = command("serve-retrieval", tmp_path / "nothing")
    assert (missing.returncode, "Traceback" in missing.stderr) == (2, False)
