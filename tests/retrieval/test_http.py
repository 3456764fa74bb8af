"""Both HTTP interfaces on a real socket, without Ray."""

import asyncio
import shutil
import socket
import threading
import time
from contextlib import contextmanager

import pytest
import requests
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from deepcontrol.agent import chat_api
from deepcontrol.agent.answer import Answer
from deepcontrol_core.records import Turn
from retrieval_service.calls import MAX_HEAD_BYTES
from retrieval_service.client import open_local
from retrieval_service.server.connections import TimedConnection, http_server
from retrieval_service.server.http_api import create_api, digest, listen

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
QUESTION = {"model": "agent", "messages": [{"role": "user", "content": "Who?"}]}
TOOL = {"type": "function", "function": {"name": "weather"}}


@contextmanager
def serving(api):
    server, listener = http_server(api), listen("127.0.0.1", 0)
    address = listener.getsockname()
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        yield address
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def retriever(corpus, make_index):
    return open_local(make_index(corpus))


@pytest.fixture
def service(retriever):
    with TestClient(create_api(retriever, retriever, None), base_url="http://127.0.0.1") as client:
        yield client


def agent_api(delay=0.0, asked=None):
    async def events(request):
        if asked is not None:
            asked.append(request)
        yield (turn := Turn(0, 1, "<answer>Ada, a poet</answer>", "answer"))
        await asyncio.sleep(delay)
        yield Answer(request.question, "Ada, a poet", "answered", [], [turn], 2, 1)

    return chat_api.create_api(events, "agent", None)


def chat(fields, **options):
    client = TestClient(agent_api(**options), base_url="http://127.0.0.1")
    return client.post("/v1/chat/completions", json=QUESTION | fields)


def test_retrieve_takes_one_query_or_thousands(service, rows):
    one = service.post("/retrieve", json={"query": "key5", "topk": 3, "return_scores": True}).json()
    assert [[entry["document"] for entry in found] for found in one["result"]] == [[rows[5]]]
    many = service.post("/retrieve", json={"queries": [f"key{n % 600}" for n in range(5120)], "topk": 20})
    assert many.json()["result"] == [[rows[n % 600]] for n in range(5120)]
    for body, named in [({}, "query"), ({"query": "a", "queries": []}, "either"), ({"top_k": 9}, "top_k")]:
        refused = service.post("/retrieve", json=body)
        assert (refused.status_code, named in refused.text) == (422, True)


def test_retrieve_gives_contents_as_the_corpus_has_them(write_corpus, make_index):
    given = {"raku": "Raku\nFast.", "salt": '"Salt glaze"\nRough.', "tin": "Tin\tWhite."}
    local = open_local(make_index(write_corpus([{"contents": contents} for contents in given.values()])))
    with TestClient(create_api(local, local, None), base_url="http://127.0.0.1") as client:
        found = client.post("/retrieve", json={"queries": [*given]}).json()["result"]
    assert [best["contents"] for (best,) in found] == [*given.values()]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [TOOL]},
        {"tool_choice": "required"},
        {"functions": [TOOL["function"]]},
        {"response_format": {"type": "json_object"}},
        {"logprobs": True},
        {"n": 2},
        {"top_p": 0.5, "temperature": 1},
        {"presence_penalty": 1},
        {"guided_choice": ["yes"]},
        {"messages": [*QUESTION["messages"], {"role": "assistant", "content": "It was"}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_chat_field_that_cannot_be_honoured_is_refused_by_name(fields):
    refused = chat(fields)
    assert refused.status_code == 400
    assert f"`{next(iter(fields))}`" in refused.json()["error"]["message"]


def test_chat_fields_that_can_be_honoured_are():
    neutral = {"tools": [TOOL], "tool_choice": "none", "response_format": {"type": "text"}, "top_p": 0.5}
    neutral |= {"frequency_penalty": 0.0, "user": "me", "audio": None}
    asked = []
    reply = chat(neutral | {"max_completion_tokens": 7}, asked=asked).json()
    assert (reply["choices"][0]["message"]["content"], asked[0].max_tokens) == ("Ada, a poet", 7)
    assert chat({"stop": ["poet", ","]}).json()["choices"][0]["message"]["content"] == "Ada"
    assert '{"content": "Ada"}' in chat({"stop": ",", "stream": True}).text


def test_an_answer_has_a_deadline(monkeypatch):
    monkeypatch.setattr(chat_api, "ANSWER_SECONDS", 0.05)
    assert chat({}, delay=60).status_code == 504
    assert "did not answer within" in chat({"stream": True}, delay=60).text


def test_a_half_sent_request_times_out_and_a_slow_answer_does_not(monkeypatch):
    monkeypatch.setattr(TimedConnection, "seconds", 0.5)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with serving(agent_api(delay=0.8)) as address:
        halves = [b"", head, head + b"Content-Length: 9\r\n\r\n{", health, head]
        clients = [socket.create_connection(address, timeout=20) for _ in halves]
        for client, half in zip(clients, halves, strict=True):
            client.sendall(half)
        assert clients[3].recv(9999).startswith(b"HTTP/1.1 200")
        clients[3].sendall(head)
        with pytest.raises(OSError):  # A trickle does not extend the deadline.
            for _ in range(200):
                clients[4].sendall(b"a: b\r\n")
                time.sleep(0.05)
        clients.pop().close()
        for client in clients:
            with client, client.makefile("rb") as stream:
                assert b"HTTP/1.1 408" in stream.read()
        assert requests.post(
            "http://{}:{}/v1/chat/completions".format(*address), json=QUESTION, timeout=20
        ).ok


def test_an_endless_head_and_an_unread_answer_end_their_connections(monkeypatch):
    api = agent_api()
    api.get("/large")(lambda: "x" * 2**24)
    with serving(api) as address:
        with socket.create_connection(address, timeout=20) as client:
            client.sendall(b"GET / HTTP/1.1\r\na: ".ljust(MAX_HEAD_BYTES + 1, b"b"))
            assert client.recv(9999).startswith(b"HTTP/1.1 431")
        monkeypatch.setattr(TimedConnection, "seconds", 0.2)
        with socket.create_connection(address, timeout=20) as client, client.makefile("rb") as stream:
            client.sendall(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert stream.read(12) == b"HTTP/1.1 200"
            time.sleep(0.7)
            assert len(stream.read()) < 2**24 - 1000


@pytest.mark.skipif(not CHROMIUM, reason="No chromium is on the PATH.")
def test_the_docs_page_works_offline_and_takes_a_token(retriever):
    with (
        serving(create_api(retriever, retriever, digest("sesame"))) as address,
        sync_playwright() as playwright,
    ):
        url, asked = "http://{}:{}/".format(*address), []
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.route(lambda other: not other.startswith(url), lambda route: route.abort())
        page.goto(f"{url}docs")
        page.locator(".auth-wrapper button").click()
        page.locator(".modal-ux input").fill("sesame")
        page.locator(".modal-ux button[type=submit]").click()
        page.locator(".close-modal").click()
        page.locator("[data-path='/retrieve']").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
        assert all(each.startswith((url, "data:")) for each in asked)


def test_the_agents_docs_page_is_the_same_kind():
    client = TestClient(chat_api.create_api(None, "agent", digest("sesame")))
    assert "https://" not in client.get("/docs").text
    assert client.get("/docs/files/swagger-ui.css").status_code == 200
    assert client.get("/openapi.json").json()["components"]["securitySchemes"]["Token"]["scheme"] == "bearer"
    assert client.get("/v1/models").status_code == 401
