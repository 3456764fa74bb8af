"""What the driver does when a part of the system misbehaves, and what `check` finds beforehand."""

import asyncio
import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from deepcontrol.cluster import connection
from deepcontrol.cluster.job import Job
from deepcontrol.training import check
from deepcontrol.training.rollouts import Rollouts
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.records import Request
from deepcontrol_core.settings import RetrievalSettings
from tests.support import QUESTION, make_retriever, make_trajectory


def test_a_call_that_never_returns_is_named():
    with pytest.raises(TrainingError, match=r"The learner: step took over 0\.01 s"):
        asyncio.run(Job(RetrievalSettings(), deadline=0.01).call("The learner: step", asyncio.Event().wait()))


class FlakyRollouts(Rollouts):
    """Each run loses the next so many episodes to the retriever."""

    def __init__(self, *failures):
        self.failures, self.asked = list(failures), []

    async def run(self, requests, done=None):
        lost = self.failures.pop(0) if self.failures else len(requests)
        self.asked.append(len(requests))
        good = make_trajectory([("answer", 1, 0.0)])
        return [replace(good, end="retrieval_failed") if i < lost else good for i in range(len(requests))]


def test_a_failing_retriever_pauses_the_job_and_then_ends_it(monkeypatch):
    monkeypatch.setattr("deepcontrol.training.rollouts.PAUSE_SECONDS", 0.01)
    requests = [Request(QUESTION)] * 8
    rollouts = FlakyRollouts(8, 5, 1)
    ends = [trajectory.end for trajectory in asyncio.run(rollouts.run_patiently(requests, patience=60))]
    assert (rollouts.asked, ends.count("retrieval_failed")) == ([8, 8, 5], 1)
    with pytest.raises(TrainingError, match="failed 8 of 8 episodes, and was not back"):
        asyncio.run(FlakyRollouts().run_patiently(requests, patience=0.05))


@pytest.fixture
def own_data(tiny_model, tmp_path):
    make_retriever(tmp_path)
    rows = [
        {"question": QUESTION.question, "answer": "Tolvik"},
        {"question": "Who saw comets?", "answer": "Halley"},
    ]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "test.jsonl").write_text(json.dumps({"question": "who saw comets", "answer": "Halley"}))
    data = f"data.train={tmp_path}/train.jsonl", f"data.validation={tmp_path}/test.jsonl"
    return [f"model={tiny_model}", "device=cpu", *data, f"retrieval.index={tmp_path}/index"]


def test_check_reports_recall_overlap_and_memory(ray_cluster, own_data):
    findings = "\n".join(check.check(load_settings(None, own_data)))
    assert "top 5 for 50% of 2" in findings and "A rank needs about" in findings
    assert "1 validation questions are also trained on, such as 'who saw comets'" in findings


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=missing.jsonl"], "missing.jsonl"),
        (["retrieval.index=nowhere"], "nowhere"),
        (["retrieval.index=null"], "nothing to search"),
        (["model=/no/such/model"], "Cannot load the model /no/such/model"),
        (["protocol.episode_tokens=9000"], "reads 8192 tokens"),
        (["protocol.episode_tokens=32"], "prompt alone takes"),
        (["protocol.kind=flat", "protocol.templates.prompt=<expand> {question}"], "offers <expand>"),
        (["train.questions=1000", "train.samples=101"], "at most 100,000 episodes"),
        (["rollout.workers=5000"], "cores, for at most"),
        (["device=cuda", "rollout.workers=99"], "GPU"),
    ],
)
def test_check_names_the_mistake(ray_cluster, own_data, overrides, message):
    with pytest.raises(UserError, match=message):
        check.check(load_settings(None, [*own_data, *overrides]))


def test_an_encoder_that_control_needs_is_loaded_before_training(
    ray_cluster, own_data, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("retrieval_service.index.build.DEFAULT_ENCODER", "nobody/nothing")  # It loads late.
    own = [*own_data, "retrieval.index=null", f"retrieval.corpus={tmp_path}/corpus.jsonl"]
    own.append("retrieval.encoder=nobody/nothing")
    with pytest.raises(UserError, match="Cannot load the encoder"):
        check.check(load_settings(None, own))
    assert check.check(load_settings(None, [*own, "control.schedule=[0]", "control.monitor=0"]))


def test_without_a_cluster_check_starts_none(own_data, monkeypatch):
    monkeypatch.setattr(connection, "is_absent", lambda: True)
    monkeypatch.delattr(connection, "connect")
    assert "1 rollout worker(s) on transformers" in check.check(load_settings(None, own_data))[0]
    with pytest.raises(UserError, match="needs a running cluster"):
        check.check(load_settings(None, [*own_data, "retrieval.index=null", "retrieval.address=wiki"]))


def test_check_finds_a_retriever_that_does_not_answer(ray_cluster, own_data, monkeypatch):
    monkeypatch.setattr(check, "REACH_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"retrieval.address=http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(UserError, match=r"On 127\.0\.0\.1, retrieval\.address does not answer"):
            check.check(load_settings(None, [*own_data, "retrieval.index=null", address]))


def test_a_misspelt_setting_exits_2_without_a_traceback_or_a_folder(tmp_path):
    command = [sys.executable, "-m", "deepcontrol", "train", "smoke", "train.step=1", "--out", tmp_path / "a"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert (
        result.stderr
        == "Error: The command line: there is no setting train.step. Did you mean train.steps?\n"
    )
