import asyncio
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from dataclasses import replace

import openai
import pytest
import ray
import torch
from fastapi.testclient import TestClient
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import deepcontrol
from actors.chat import Chat, load_tokenizer
from deepcontrol.agent.answer import Answer
from deepcontrol.agent.card import write_card
from deepcontrol.agent.chat_api import TOKEN_VARIABLE, create_api
from deepcontrol.agent.source import agent_settings, standalone_settings
from deepcontrol.cli import app
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import RetrievalError, TrainingError, UserError
from deepcontrol_core.records import Shown, Turn
from retrieval_service.server.http_api import token_for
from tests.evaluation.scripted import read_rows
from tests.support import as_first_format, make_trajectory


@pytest.fixture(scope="module")
def question(smoke_run):
    return read_rows(smoke_run.inputs / "world" / "test.jsonl")[0]["question"]


@pytest.fixture(scope="module")
def answer(smoke_run, question):
    return deepcontrol.load_agent(smoke_run.path).ask(question)


def test_ask_shows_the_steps_and_cites_what_was_read(smoke_run, question, answer):
    result = CliRunner().invoke(app, ["ask", str(smoke_run.path), question])
    assert all(turn.text in result.stderr for turn in answer.turns)
    read = [item.text for turn in answer.turns for item in turn.shown if item.corpus_id]
    assert read and all(text in result.stdout for text in read)


def test_ask_searches_a_service_on_the_cluster_by_its_name(smoke_run, question, answer):
    from retrieval_service.server.app import deploy
    from retrieval_service.server.deployment import remove

    deploy(smoke_run.inputs / "index", name="test-ask")
    try:
        command = [sys.executable, "-m", "deepcontrol", "ask", smoke_run.path, question, "--json"]
        cluster = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        said = subprocess.check_output([*command, "retrieval.address=test-ask"], env=os.environ | cluster)
    finally:
        remove("test-ask")
    assert json.loads(said)["citations"] == [vars(citation) for citation in answer.citations] != []


def test_a_temperature_near_zero_is_greedy_and_a_notebook_is_told_to_await(smoke_run, question, answer):
    agent = deepcontrol.load_agent(smoke_run.path, "threads=1")

    async def in_a_notebook():
        with pytest.raises(UserError, match="await agent"):
            agent.ask(question)
        return await agent.answer(question, temperature=1e-40)

    assert [turn.text for turn in asyncio.run(in_a_notebook()).turns] == [turn.text for turn in answer.turns]


def test_a_model_that_is_behind_its_run_is_pointed_out(smoke_run, tmp_path, capsys):
    run = shutil.copytree(smoke_run.path, tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7}\n')
    agent_settings(str(run))
    assert "reached step 7, but its model is step 6's" in capsys.readouterr().err


def test_the_passage_with_the_answer_is_cited_first():
    trajectory = make_trajectory([("search", 1, 0), ("expand", 1, 0), ("answer", 1, 0)])
    search, expand, last = trajectory.turns
    search.shown, last.argument = [Shown("s", "Ada", "From Tolvik.", 1)], "Tolvik"
    expand.shown = [
        Shown("p", "Ada", "A baker.", corpus_id="1"),
        Shown("q", "Ada", "In Tolvik.", corpus_id="2"),
    ]
    assert [(c.id, c.has_answer) for c in Answer.of(trajectory).citations] == [("2", True), ("1", False)]
    del expand.shown[1]
    assert [(c.id, c.has_answer) for c in Answer.of(trajectory).citations] == [(None, True), ("1", False)]


def test_the_export_runs_in_plain_transformers_with_its_own_prompt(smoke_run, question, answer):
    prompt = json.loads((smoke_run.model / "deepcontrol.json").read_text())["protocol"]["templates"]["prompt"]
    tokenizer, model = (
        kind.from_pretrained(smoke_run.model) for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    messages = [{"role": "user", "content": prompt.replace("{question}", question)}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    first = answer.turns[0]
    with torch.inference_mode():
        tokens = model.generate(inputs["input_ids"], max_new_tokens=first.end - first.start)[0]
    assert tokenizer.decode(tokens[first.start :]) == first.text


def test_the_export_names_no_local_path(smoke_run):
    files = {file.name: file.read_bytes() for file in smoke_run.model.iterdir()}
    assert b"deepcontrol ask" in files["README.md"]
    assert not [name for name, content in files.items() if str(smoke_run.path).encode() in content]


def test_a_model_brings_its_protocol_and_nothing_of_its_machine(tiny_model, index, tmp_path):
    prompt = 'Use <search>: "{question}"\n# é 🔍'
    trained = load_settings(None, [f"protocol.templates.prompt={prompt}", "protocol.top_k=7", "device=cuda"])
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    chat = Chat(load_tokenizer(tiny_model), trained.protocol)
    write_card(replace(trained, model="owner/base"), chat, folder)
    settings = agent_settings(str(folder), [index])
    assert (settings.protocol, settings.device) == (replace(trained.protocol, format="tags"), "auto")
    assert "base_model: owner/base" in (folder / "README.md").read_text()
    assert agent_settings(str(folder), ["protocol.kind=direct"]).protocol.templates.prompt is None

    chat.protocol = replace(chat.protocol, tools=("os:system",))
    write_card(trained, chat, folder)
    with pytest.raises(UserError, match="If you trust it"):
        agent_settings(str(folder), [index])
    assert agent_settings(str(folder), [index, "protocol.tools=[]"]).protocol.tools == ()
    (folder / "deepcontrol.json").write_text('{"kind": "deepcontrol-model", "format": 3}')
    with pytest.raises(UserError, match="newer DeepControl"):
        agent_settings(str(folder), [index])


def test_the_openai_client_talks_to_the_served_agent(smoke_run, question, answer, monkeypatch):
    from deepcontrol.agent.app import deploy
    from retrieval_service.server.deployment import remove

    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    url = deploy(standalone_settings(str(smoke_run.path), ["threads=1"]), "test-agent", port=0)
    try:
        client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
        assert [model.id for model in client.models.list()] == ["test-agent"]
        assert urllib.request.urlopen(url.replace("/v1", "/health")).status == 200

        def ask(content, client=client, **options):
            messages = [{"role": "user", "content": "Earlier."}, {"role": "user", "content": content}]
            return client.chat.completions.create(model="test-agent", messages=messages, **options)

        whole = ask(question)
        assert whole.choices[0].message.content == (answer.text or "")
        assert whole.citations == [vars(citation) for citation in answer.citations]
        assert whole.usage.total_tokens == answer.tokens

        short = ask(question, max_tokens=1).choices[0].message.content
        assert (answer.text or "").startswith(short)

        parts = [{"type": "text", "text": question}]
        *chunks, last = ask(parts, stream=True, stream_options={"include_usage": True})
        deltas = [chunk.choices[0].delta for chunk in chunks]
        steps = [delta.reasoning_content for delta in deltas if hasattr(delta, "reasoning_content")]
        assert (
            len(steps) == len(answer.turns) and "".join(steps) == whole.choices[0].message.reasoning_content
        )
        assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
        assert (chunks[-1].choices[0].finish_reason, last.usage) == (
            whole.choices[0].finish_reason,
            whole.usage,
        )

        for bad, message in (("why " * 2000, "does not fit"), (" ", "must be a question")):
            with pytest.raises(openai.BadRequestError, match=message):
                ask(bad, stream=True)
        with pytest.raises(openai.AuthenticationError):
            ask(question, client.with_options(api_key="wrong"))
    finally:
        remove("test-agent")


def test_on_a_cluster_the_index_gets_replicas_of_its_own(smoke_run, question, answer, monkeypatch):
    from ray import serve

    from deepcontrol.agent.app import deploy
    from retrieval_service.server.deployment import remove

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    url = deploy(standalone_settings(str(smoke_run.path), ["threads=1"]), "acme/agent:7b", port=0)
    try:
        assert "Replica" in serve.status().applications["acme/agent:7b"].deployments
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
        reply = client.chat.completions.create(model="", messages=[{"role": "user", "content": question}])
        assert reply.citations == [vars(citation) for citation in answer.citations]
        assert reply.usage.total_tokens == answer.tokens
    finally:
        remove("acme/agent:7b")


def test_an_agent_that_cannot_start_says_why(smoke_run, tmp_path, monkeypatch):
    from deepcontrol.agent.app import deploy

    index = shutil.copytree(smoke_run.inputs / "index", tmp_path / "index")
    settings = standalone_settings(str(smoke_run.path), [f"retrieval.index={index}"])
    as_first_format(index / "index.json")
    next(index.glob("*/passages.arrow")).unlink()  # without a list of files, only a replica finds this out
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    with pytest.raises(TrainingError, match=r"did not start.*is damaged"):
        deploy(settings, "test-refused", port=0)


def test_without_a_token_it_serves_loopback_only(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    assert token_for("127.0.0.1", TOKEN_VARIABLE) is None
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        token_for("0.0.0.0", TOKEN_VARIABLE)
    refused = TestClient(create_api(None, "agent", None)).get("/v1/models")  # its Host is not loopback
    assert refused.status_code == 403 and TOKEN_VARIABLE in refused.json()["error"]["message"]


def test_max_tokens_cuts_the_answer(tiny_model):
    from deepcontrol.agent.app import within

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    whole = Answer("Who?", "the river and the town", "answered", [], [], 9, 9)
    assert within(whole, None, tokenizer) == within(whole, 100, tokenizer) == whole
    cut = within(whole, 2, tokenizer)
    assert (len(tokenizer.encode(cut.text, add_special_tokens=False)), cut.end) == (2, "token_limit")
    assert whole.text.startswith(cut.text)


def test_a_failed_retriever_is_an_error_and_not_an_empty_answer():
    async def events(asked):
        yield Turn(0, 1, "<search>x</search>", "search")
        yield RetrievalError("down")

    client = TestClient(create_api(events, "agent", None), base_url="http://127.0.0.1")
    body = {"messages": [{"role": "user", "content": "Who?"}]}
    assert client.post("/v1/chat/completions", json=body).status_code == 503
    assert (
        '"error": {"message": "down"'
        in client.post("/v1/chat/completions", json=body | {"stream": True}).text
    )
