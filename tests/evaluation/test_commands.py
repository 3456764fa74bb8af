"""What a new user meets: above all the ordinary mistakes, told before anything slow starts."""

import shutil
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from deepcontrol.agent.source import agent_settings
from deepcontrol.cli import app
from deepcontrol.cluster import connection
from deepcontrol.runs.folder import RunFolder
from deepcontrol.training.inputs import prepare_inputs
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError

REFUSAL = """
import sys
from deepcontrol.cli import main
try:
    main()
finally:
    print(*{"ray", "torch", "transformers", "scipy.stats"} & set(sys.modules))
"""
TWO_CLUSTERS = """
from deepcontrol.cluster import connection
for _ in range(2):
    with connection.connect():
        from retrieval_service.server.deployment import remove, start_serve
        assert not remove("none")
        start_serve("none")
"""


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo foo=1", "no setting foo"),
        ("check smok", "or one of demo, "),
        ("check smoke retrieval.index=nowhere", "not a finished index"),
        ("export nowhere --out model", "not a run's folder"),
        ("ask runs/mistyped Who?", "no run or model runs/mistyped"),
        ("ask run Who is it", "question in quotes"),
        ("evaluate .", "no run or model ."),
        ("search localhost:8000 refunds", "Write it as http://HOST:PORT"),
        ("serve", "Name the run"),
        ("serve --stop", "needs RAY_ADDRESS"),
    ],
)
def test_a_mistake_is_named_without_slow_imports(command, message, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = [sys.executable, "-c", REFUSAL, *command.split()]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert message in result.stderr
    assert (result.returncode, result.stdout.strip()) == (2, "")


@pytest.mark.parametrize("command", ["serve", "serve-retrieval"])
def test_a_busy_port_is_refused_before_ray_starts(command, index, monkeypatch):
    monkeypatch.delattr(connection, "connect")
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(UserError, match="Cannot listen"):
        invoke(command, index.partition("=")[2], "--port", busy.getsockname()[1])


def test_a_setting_that_the_index_contradicts_is_refused(index, tiny_model, questions, tmp_path):
    training = [f"model={tiny_model}", f"data.train={questions}", index]
    prepare_inputs(load_settings(None, training), tmp_path)
    agent_settings(tiny_model, [index, "retrieval.encoder=words"])
    with pytest.raises(UserError, match=r"retrieval\.retriever is dense, but .* was built with bm25"):
        prepare_inputs(load_settings(None, [*training, "retrieval.retriever=dense"]), tmp_path)
    with pytest.raises(UserError, match="was built with words"):
        agent_settings(tiny_model, [index, "retrieval.encoder=other/encoder"])


@pytest.mark.parametrize(
    "command",
    [
        "index ../towns.jsonl --out index",
        "export run --out model",
        "report run",
        "evaluate model protocol.kind=direct --endpoint http://127.0.0.1:1/v1 --questions ../towns.jsonl",
    ],
)
def test_a_job_writes_nothing_where_ray_would_delete_it(command, questions, tmp_path, monkeypatch):
    (uploaded := tmp_path / "working_dir_files").mkdir()
    monkeypatch.chdir(uploaded)
    with pytest.raises(UserError, match="which Ray deletes"):
        invoke(*command.split())


def test_a_validation_set_in_another_folder_is_named(tiny_model, index, tmp_path):
    run = RunFolder(tmp_path / "run")
    with run.claim(load_settings(None, ["data.validation=elsewhere.csv", index])):
        shutil.copytree(tiny_model, run.model)
    with pytest.raises(UserError, match=r"validation set, elsewhere\.csv"):
        invoke("evaluate", run.path)


def test_a_missing_chat_template_is_told_before_a_short_context(tiny_model, index, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(UserError, match="no chat template"):
        invoke("ask", base, "Who?", index, "protocol.episode_tokens=1000000")


def test_bm25_refuses_an_encoder_that_training_could_not_load(tmp_path):
    (corpus := tmp_path / "notes.md").write_text("Refunds take a week.")
    with pytest.raises(UserError, match="Cannot load the encoder"):
        invoke("index", corpus, "--out", tmp_path / "index", "--encoder", tmp_path)


def test_one_process_starts_a_second_cluster_as_train_then_evaluate_does():
    subprocess.run([sys.executable, "-c", TWO_CLUSTERS], check=True)


def test_a_dashboards_address_in_place_of_the_clusters_is_named(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    words = [sys.executable, "-m", "deepcontrol", "serve", "--stop"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 2 and "Cannot join the cluster" in result.stderr


def test_version():
    assert invoke("--version").stdout == f"{version('deepcontrol')}\n"
