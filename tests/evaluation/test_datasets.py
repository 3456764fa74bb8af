import json
import shutil

from typer.testing import CliRunner

from deepcontrol.cli import app
from deepcontrol.evaluation.datasets import read_datasets
from deepcontrol_core.settings import DataSettings
from tests.evaluation.scripted import read_rows, write_rows

ROW = {"question": "Usual?", "answer": "usual", "task": {"ask": "Named?", "gold": "named"}}


def test_a_runs_fields_apply_to_its_own_files_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = write_rows(tmp_path / "a.jsonl", [ROW])
    shutil.copy(own, "b.jsonl")
    trained = DataSettings(validation=("a.jsonl",), question_field="task.ask", answer_field="task.gold")
    found = read_datasets([str(own), "b.jsonl"], trained=trained)
    assert [(q.question, *q.golden_answers) for q in found] == [("Named?", "named"), ("Usual?", "usual")]
    [found] = read_datasets(["a.jsonl"], answer_field="answer", trained=trained)
    assert (found.question, *found.golden_answers) == ("Named?", "usual")


def test_named_fields_leave_the_benchmarks_alone(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "mine.jsonl", [ROW])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **options: path)
    found = read_datasets([str(path), "nq"], answer_field="task.gold")
    assert {q.data_source: q.golden_answers for q in found} == {"mine": ("named",), "nq": ("usual",)}


def test_evaluate_takes_the_fields(endpoint, tmp_path):
    endpoint.write = lambda _: "<answer>named</answer>"
    path, out = write_rows(tmp_path / "mine.jsonl", [ROW]), tmp_path / "out"
    command = (
        f"evaluate m protocol.kind=direct --endpoint {endpoint.url} --questions {path} --out {out} --json"
    )
    result = CliRunner().invoke(app, f"{command} --question-field task.ask --answer-field task.gold")
    assert not json.loads(result.stdout)["failed"]
    assert [(row["question"], row["em"]) for row in read_rows(out / "predictions.jsonl")] == [("Named?", 1)]
