"""Endpoints that answer in other ways than with plain text."""

import json

import deepcontrol
from tests.evaluation.scripted import reader


def test_a_reasoning_model_that_replies_with_tool_calls_is_scored(endpoint, index, questions, tmp_path):
    def write(messages):
        if {"max_tokens", "temperature"} & endpoint.requests[-1].keys():
            return 400, {"error": {"message": "Use max_completion_tokens.", "param": "max_tokens"}}
        if messages[1:]:
            return reader(messages)
        function = {"name": "search", "arguments": json.dumps({"query": messages[0].rpartition(":")[2]})}
        call = {"id": "1", "type": "function", "function": function}
        return 200, {"choices": [{"message": {"content": None, "tool_calls": [call]}}]}

    endpoint.write, overrides = write, [index, "rollout.concurrency=1", "protocol.top_k=1"]
    evaluation = deepcontrol.evaluate("m", [questions], overrides, out=tmp_path / "e", endpoint=endpoint.url)
    assert evaluation.results["mean"]["em"]["value"] == 1


def test_a_key_that_the_endpoint_echoes_reaches_no_file(endpoint, index, questions, tmp_path, monkeypatch):
    monkeypatch.setenv("DEEPCONTROL_ENDPOINT_KEY", key := "sk-hunter2hunter2")
    endpoint.write = lambda m: (
        (500, {"error": {"message": key}}) if "Ada" in m[0] else f"<answer>{key}</answer>"
    )
    evaluation = deepcontrol.evaluate("m", [questions], [index], out=tmp_path / "e", endpoint=endpoint.url)
    assert "[hidden]" in evaluation.results["failed"][0]["reason"]
    assert not [file for file in evaluation.path.rglob("*.json*") if "hunter2" in file.read_text()]
