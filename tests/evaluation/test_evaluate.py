import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import deepcontrol
from deepcontrol.cli import app
from deepcontrol.evaluation.datasets import read_datasets
from deepcontrol.training.inputs import _read
from deepcontrol_core.errors import RetrievalError, UserError
from tests.evaluation.scripted import OPEN, QUESTIONS, playing, read_rows, reader, write_rows


def test_all_125_questions_are_scored_at_batch_256_as_validation_scores_them(smoke_run, tmp_path):
    trained = smoke_run.settings()
    validation = _read(
        [str(smoke_run.inputs / "world" / "test.jsonl")], trained.data.validation_limit, trained.data
    )
    rows = [vars(question) | {"data_source": "validation"} for question in validation]
    rows += [QUESTIONS[n % 4] | {"id": str(n), "data_source": "other"} for n in range(125 - len(rows))]
    file = write_rows(tmp_path / "questions.jsonl", rows)
    overrides = ["rollout.concurrency=256", "threads=1", "dtype=float32"]

    evaluation = deepcontrol.evaluate(smoke_run.path, [file], overrides, out=tmp_path / "out")

    results, episodes = evaluation.results, read_rows(evaluation.trajectories)
    assert sorted(row["group"] for row in episodes) == list(range(125))
    assert results["mean"]["count"] == 125 and results["failed"] == []
    assert {row["mode"] for row in episodes} == {"autonomous"}
    copies = [row for row in episodes if row["question"] == QUESTIONS[0]["question"]]
    assert len({tuple(turn["text"] for turn in row["turns"]) for row in copies}) == 1  # greedy
    last, scored = smoke_run.read_metrics()[-1], results["datasets"]["validation"]
    assert scored["f1"]["value"] == pytest.approx(last["validation_f1"])
    assert scored["tokens"] == pytest.approx(last["validation_tokens"])
    setup = results["setup"]
    assert (setup["decoding"], setup["protocol"]["top_k"]) == ("greedy", trained.protocol.top_k)
    assert setup["retrieval"]["retriever"] == "bm25" and "float32" in results["engines"][0]
    assert str(smoke_run.path) not in evaluation.summary.read_text()


def test_with_no_cluster_it_runs_here_and_scores_the_same(smoke_run, tmp_path, monkeypatch):
    on_cluster = smoke_run.read_metrics()[-1]
    validation = _read([str(smoke_run.inputs / "world" / "test.jsonl")], 16, smoke_run.settings().data)
    file = write_rows(tmp_path / "questions.jsonl", [vars(q) | {"data_source": "all"} for q in validation])
    monkeypatch.setattr("deepcontrol.cluster.connection.is_absent", lambda: True)
    monkeypatch.delattr("deepcontrol.cluster.connection.connect")
    overrides = ["device=cpu", "dtype=float32"]
    here = deepcontrol.evaluate(smoke_run.path, [file], overrides, out=tmp_path / "out").results["mean"]
    assert here["f1"]["value"] == pytest.approx(on_cluster["validation_f1"])
    assert here["tokens"] == pytest.approx(on_cluster["validation_tokens"])


@pytest.mark.parametrize(
    ("kind", "em", "searches", "expansions"),
    [("tree", 1, 1, 1), ("flat", 1, 1, 0), ("rag", 1, 0, 0), ("direct", 0.25, 0, 0)],
)
def test_an_endpoint_plays_every_protocol(
    endpoint, index, questions, tmp_path, kind, em, searches, expansions
):
    overrides = [index, f"protocol.kind={kind}", "protocol.top_k=1"]
    evaluation = deepcontrol.evaluate("m", [questions], overrides, out=tmp_path / "e", endpoint=endpoint.url)
    mean = evaluation.results["mean"]
    assert (mean["em"]["value"], mean["searches"], mean["expansions"]) == (em, searches, expansions)
    assert {(request["model"], request["temperature"]) for request in endpoint.requests} == {("m", 0)}


def test_an_endpoint_gets_only_its_own_key_and_no_invented_results(
    endpoint, index, questions, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai-only")
    action = "<think>Not <answer>x</answer> yet.</think><search>Ada</search>"
    endpoint.write = playing(f"{action}<information>Invented.</information>", OPEN, "<answer>Tolvik</answer>")
    deepcontrol.evaluate("m", [questions], [index], out=tmp_path / "e", endpoint=endpoint.url, limit=1)
    assert endpoint.requests[-1]["messages"][1] == {"role": "assistant", "content": action}
    assert endpoint.keys == {"Bearer none"}


def test_a_long_turn_that_the_endpoint_allowed_is_not_cut(endpoint, index, questions, tmp_path):
    endpoint.write = playing(f"<think>{'1 ' * 50}</think><answer>Tolvik</answer>")
    overrides = [index, "protocol.turn_tokens=10"]
    evaluation = deepcontrol.evaluate("m", [questions], overrides, out=tmp_path / "e", endpoint=endpoint.url)
    assert evaluation.results["ends"] == {"answered": 4}


def test_failures_are_retried_then_reported_and_run_again(endpoint, index, questions, tmp_path):
    hiccups = [502]

    def unreliable(messages):
        if "Ada" in messages[0] and hiccups:
            return hiccups.pop()
        return 502 if "Bram" in messages[0] else reader(messages)

    endpoint.write = unreliable
    command = ["evaluate", "m", index, "--endpoint", endpoint.url, "--questions", str(questions)]
    command += ["--out", str(tmp_path / "e"), "--json"]
    first = CliRunner().invoke(app, command)
    results = json.loads(first.stdout)
    assert first.exit_code == 1 and "1 of 4 episodes failed" in first.stderr
    assert [(each["id"], "502" in each["reason"]) for each in results["failed"]] == [("Bram", True)]
    assert (results["mean"]["count"], results["mean"]["em"]["value"]) == (3, 1)  # not scored as 0

    endpoint.write, endpoint.requests = reader, []
    second = CliRunner().invoke(app, command)
    assert second.exit_code == 0 and json.loads(second.stdout)["mean"]["count"] == 4
    assert all("Bram" in request["messages"][0]["content"] for request in endpoint.requests)


def test_an_episode_that_the_retriever_failed_is_not_scored(
    endpoint, index, questions, tmp_path, monkeypatch
):
    from retrieval_service.clients.local import LocalRetriever

    search = LocalRetriever.search

    async def failing(self, query, k):
        if query == "Cora":
            raise RetrievalError("down")
        return await search(self, query, k)

    monkeypatch.setattr(LocalRetriever, "search", failing)
    results = deepcontrol.evaluate(
        "m", [questions], [index], out=tmp_path / "e", endpoint=endpoint.url
    ).results
    assert results["failed"] == [{"data_source": "towns", "id": "Cora", "reason": "The retriever failed."}]
    assert results["mean"]["em"]["value"] == 1


@pytest.mark.parametrize(("status", "error"), [(500, RetrievalError), (401, UserError)])
def test_a_dead_endpoint_ends_the_job_early(endpoint, index, tmp_path, status, error):
    endpoint.write = lambda messages: status
    many = write_rows(tmp_path / "many.jsonl", QUESTIONS * 50)
    with pytest.raises(error, match=str(status)):
        deepcontrol.evaluate(
            "m", [many], [index, "rollout.concurrency=1"], out=tmp_path / "e", endpoint=endpoint.url
        )
    assert len(endpoint.requests) < 50


def test_it_resumes_after_a_crash_but_never_with_other_settings(
    endpoint, index, questions, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    evaluation = deepcontrol.evaluate("m", [questions], [index], endpoint=endpoint.url)
    whole = evaluation.results
    evaluation.trajectories.write_bytes(evaluation.trajectories.read_bytes()[:-20])
    evaluation.summary.unlink()
    endpoint.requests.clear()
    assert deepcontrol.evaluate("m", [questions], [index], endpoint=endpoint.url).results == whole
    assert len(endpoint.requests) == 2  # one episode

    other = [index, "protocol.top_k=1"]
    assert deepcontrol.evaluate("m", [questions], other, endpoint=endpoint.url).path != evaluation.path
    with pytest.raises(UserError, match=r"another protocol\.top_k"):
        deepcontrol.evaluate("m", [questions], other, endpoint=endpoint.url, out=evaluation.path)
    with pytest.raises(UserError, match="something other than an evaluation"):
        deepcontrol.evaluate("m", [questions], other, endpoint=endpoint.url, out=tmp_path)


def test_files_of_one_name_stay_apart_and_weigh_the_same(endpoint, tmp_path):
    files = [
        write_rows(tmp_path / "a/test.jsonl", QUESTIONS[:1]),
        write_rows(tmp_path / "b/test.jsonl", QUESTIONS[1:]),
    ]
    command = [
        "evaluate",
        "m",
        "--questions",
        *map(str, files),
        "protocol.kind=direct",
        "--endpoint",
        endpoint.url,
    ]
    lines = CliRunner().invoke(app, [*command, "--out", str(tmp_path / "e")]).stdout.splitlines()
    assert [line.split()[:3] for line in lines[1:4]] == [
        ["a/test", "1", "1.000"],
        ["b/test", "3", "0.000"],
        ["Mean", "4", "0.500"],
    ]
    rescored = CliRunner().invoke(app, ["score", str(tmp_path / "e" / "predictions.jsonl"), "--json"])
    assert json.loads(rescored.stdout) == {"em": 0.25, "f1": 0.25, "count": 4}


def test_a_corpus_is_indexed_and_a_changed_one_is_another_set_up(endpoint, questions, tmp_path):
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"title": "Ada", "text": "Ada was born in Tolvik."}])
    overrides = [f"retrieval.corpus={corpus}", "retrieval.encoder=words", "protocol.kind=flat"]
    evaluation = deepcontrol.evaluate("m", [questions], overrides, out=tmp_path / "e", endpoint=endpoint.url)
    assert read_rows(evaluation.predictions)[0]["prediction"] == "Tolvik"
    write_rows(corpus, [{"title": "Ada", "text": "Ada was born in Velmar."}])
    with pytest.raises(UserError, match="corpus_sha256"):
        deepcontrol.evaluate("m", [questions], overrides, out=tmp_path / "e", endpoint=endpoint.url)


def test_benchmarks_are_fetched_by_name(questions, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file, **options: fetched.append(file) or questions
    )
    found = read_datasets(["paper", "NQ"], limit=2)
    assert len(fetched) == 7 and {"nq/test.jsonl", "hotpotqa/dev.jsonl"} < set(fetched)
    assert len(found) == 14 and {question.data_source for question in found} == {
        f.split("/")[0] for f in fetched
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "nothing to search"),
        (["learner.lr=0.1"], "only affects training"),
        (["protocol.topk=3"], "Did you mean protocol.top_k"),
        (["protocol.kind=direct"], "--questions"),
    ],
)
def test_bad_input_is_named(tiny_model, overrides, message):
    with pytest.raises(UserError, match=message):
        deepcontrol.evaluate(tiny_model, [], overrides)


def test_an_unfinished_run_or_a_mistyped_folder_is_named(smoke_run, tmp_path):
    shutil.copy(smoke_run.marker, tmp_path)
    with pytest.raises(UserError, match="no model yet"):
        deepcontrol.evaluate(tmp_path)
    with pytest.raises(UserError, match="There is no folder"):
        deepcontrol.evaluate(tmp_path / "typo")


def test_importing_the_api_leaves_ray_to_the_cluster_module():
    code = "import sys; from deepcontrol import compare, evaluate, train; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
