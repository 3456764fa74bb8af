"""Stored things are whole or are refused by name, and nothing of anyone else's is lost. No cluster starts."""

import json
import os
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import deepcontrol
from deepcontrol.agent.source import agent_settings
from deepcontrol.evaluation.folder import Evaluation
from deepcontrol.runs.export import export_checkpoint
from deepcontrol.runs.first_format import missing_state
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.lines import read_lines
from deepcontrol.runs.model_folder import check_model, export_model
from deepcontrol.training.indexes import forget_outdated
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Weights
from learner.learner import Learner
from learner.ranks import Ranks
from learner.shards import from_shard, to_shards
from retrieval_service.index.build import build_index
from tests.support import as_first_format, make_batch
from tests.system.test_run_state import run_steps, save, steps


class ReadyToStart(Exception):
    """Raised in place of starting Ray, once a run has passed every check."""


@pytest.fixture(autouse=True)
def no_cluster(smoke_run, monkeypatch):
    def connect():
        raise ReadyToStart

    monkeypatch.setattr("deepcontrol.cluster.connection.connect", connect)


@pytest.fixture
def run(smoke_run, tmp_path):
    """A finished run of six steps, with checkpoints of the last two."""
    return RunFolder(shutil.copytree(smoke_run.path, tmp_path / "run"))


@pytest.fixture
def old_run(tmp_path):
    """A finished run of format 1, with a checkpoint of its second and last step."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.tar.xz"), tmp_path / "old", filter="data")
    return RunFolder(tmp_path / "old" / "run")


def resume(run, *overrides):
    train(load_settings(run.config, overrides), run.path)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def flip(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


@contextmanager
def full_disk(room):
    """The operating system refuses to let any file grow beyond `room` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("moved", ["checkpoints", "checkpoints/step-*"])
@pytest.mark.parametrize("which", ["run", "old_run"])
def test_a_run_whose_checkpoints_were_moved_is_refused_and_untouched(request, which, moved):
    run = request.getfixturevalue(which)
    for folder in list(run.path.glob(moved)):
        shutil.rmtree(folder)
    before = contents(run.path)
    with pytest.raises(UserError, match="checkpoints holds no whole checkpoint"):
        resume(run, "train.steps=9")
    assert contents(run.path) == before


def test_unmounted_storage_is_refused_but_a_run_that_never_saved_starts_over(tmp_path):
    folder, storage = RunFolder(tmp_path / "run"), f"train.storage={tmp_path / 'mount' / 'store'}"
    run_steps(folder, [1, 2], storage, "train.checkpoint_every=3")
    assert run_steps(folder, [3, 4, 5], storage, "train.checkpoint_every=3").progress.step == 3
    (tmp_path / "mount").rename(tmp_path / "away")
    with pytest.raises(UserError, match="store holds no whole checkpoint"):
        run_steps(folder, [], storage)
    assert [row["reward"] for row in folder.read_metrics()] == [3, 4, 5]
    assert not (tmp_path / "mount").exists()


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("state-00001.safetensors", Path.unlink),
        ("state-00001.safetensors", cut),
        ("state-00001.safetensors", flip),
        ("progress.json", cut),
        ("metrics.jsonl", cut),
        ("config.yaml", flip),
    ],
)
def test_a_damaged_checkpoint_is_named_and_blocks_no_other(run, tmp_path, capsys, name, harm):
    harm(run.path / "checkpoints/step-000006" / name)
    with pytest.raises(UserError, match=r"no whole checkpoint of step 6. Choose one of \[5\]"):
        export_checkpoint(run.path, tmp_path / "model", 6)
    assert f"step-000006 is damaged: {name}" in capsys.readouterr().err
    assert export_checkpoint(run.path, tmp_path / "model") == 5
    metrics = run.metrics.read_text()
    with pytest.raises(ReadyToStart):
        resume(run, "train.steps=9")
    assert run.read_metrics()[-1]["step"] == 5
    (aside,) = run.path.glob("after-step-000005-*")
    assert (aside / "metrics.jsonl").read_text() == metrics and (aside / "step-000006.jsonl").exists()


def test_rotation_counts_only_whole_checkpoints_and_deletes_only_their_files(tmp_path):
    folder, store = RunFolder(tmp_path), tmp_path / "checkpoints"
    run_steps(folder, [1, 1, 1], "train.checkpoint_every=1", "train.keep=3")
    (store / "step-000001/notes.txt").write_text("mine")
    cut(store / "step-000002/state-00001.safetensors")
    assert steps(run_steps(folder, [1], "train.checkpoint_every=1", "train.keep=3").checkpoints) == [1, 3, 4]
    assert steps(run_steps(folder, [1], "train.checkpoint_every=1", "train.keep=3").checkpoints) == [3, 4, 5]
    assert [file.name for file in (store / "step-000001").iterdir()] == ["notes.txt"]
    assert (store / "step-000002/progress.json").exists()


def test_every_tensor_of_the_first_format_is_accounted_for(old_run, tmp_path, capsys):
    agent_settings(str(old_run.path))
    assert export_checkpoint(old_run.path, tmp_path / "whole") == 2
    shard = old_run.path / "checkpoints/step-000002/state-00001.safetensors"
    for file in shard, old_run.model / "model.safetensors":
        save_file({name: t for name, t in load_file(file).items() if "layers.0.mlp.up_" not in name}, file)
    with pytest.raises(UserError, match=r"lacks 1 tensors, such as model\.layers\.0\.mlp\.up_proj"):
        agent_settings(str(old_run.path))
    for harm, problem in (id, "it lacks"), (cut, "is cut short"), (Path.unlink, "is missing"):
        harm(shard)
        with pytest.raises(UserError, match="no whole checkpoint"):
            export_checkpoint(old_run.path, tmp_path / "model")
        assert problem in capsys.readouterr().err
        with pytest.raises(UserError, match="no whole checkpoint"):
            train(load_settings(old_run.path.with_name("given.yaml"), ["train.steps=3"]), old_run.path)
    assert len(old_run.read_metrics()) == 2 and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    "overrides",
    [[], ["learner.critic=shared", "learner.lora=2"], ["learner.algorithm=grpo", "train.samples=2"]],
)
def test_the_loss_of_any_weight_or_of_the_last_tensors_is_seen(tiny_model, overrides):
    settings = load_settings(None, [f"model={tiny_model}", "device=cpu", "dtype=float32", *overrides])
    learner = Learner(settings, Ranks())
    learner.step(make_batch())
    names = {name for shard in learner.state() for name in from_shard(shard)}
    assert missing_state(settings, names) == []
    assert set(missing_state(settings, set())) == {name for name in names if name.endswith("/weight")}
    role, trainable = list(learner.trainables.items())[-1]
    last = {f"{role}:{key}" for key, _ in list(trainable.state())[-3:]}
    assert set(missing_state(settings, names - last)) == last


@pytest.mark.parametrize("record", ['{"format": 1}', '{"format": 7, "name": "x"}', "[]", "not JSON"])
def test_another_programs_folder_is_never_taken_over(tmp_path, record):
    (tmp_path / "inputs").mkdir()
    names = "run.json", "evaluation.json", "results.json", "index.json", "config.yaml", "inputs/survey.csv"
    for name in names:
        (tmp_path / name).write_text(record)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="something other than a run"):
        deepcontrol.train("smoke", tmp_path)
    with pytest.raises(UserError, match="other than an evaluation"), Evaluation(tmp_path).claim({}):
        pass
    with pytest.raises(UserError, match="something other than an index"):
        build_index([Path(__file__).parents[2] / "README.md"], tmp_path)
    assert contents(tmp_path) == before


def test_files_that_a_user_adds_to_a_run_stay(run):
    added = [run.inputs / "mine.csv", run.model / "LICENSE", run.trajectories / "step-best.jsonl"]
    for file in added:
        file.write_text("mine")
    with pytest.raises(ReadyToStart):
        resume(run, "train.steps=9")
    shards = list(to_shards(load_file(run.model / "model.safetensors").items()))
    export_model(Weights(1, shards, {}, [], []), load_settings(None, [f"model={run.warm_start}"]), run.model)
    forget_outdated(load_settings(None, [f"retrieval.index={run.inputs / 'index'}"]), run.inputs)
    assert all(file.read_text() == "mine" for file in added)
    assert (run.inputs / "index").exists() and not (run.inputs / "world").exists()
    (run.model / "deepcontrol.json").unlink()
    with pytest.raises(UserError, match="Move it away"):
        resume(run, "train.steps=9")


def test_a_run_refuses_an_index_that_was_rebuilt_from_other_text(tiny_model, tmp_path):
    corpus, index, questions = tmp_path / "towns.txt", tmp_path / "index", tmp_path / "questions.jsonl"
    questions.write_text("".join(f'{{"question": "Q{i}?", "answer": "A"}}\n' for i in range(40)))
    overrides = [f"model={tiny_model}", f"data.train={questions}", f"retrieval.index={index}"]
    overrides += [f"data.validation={questions}", f"train.storage={tmp_path / 'store'}"]
    overrides.append("train.checkpoint_every=1")

    def start(text, out="run"):
        corpus.write_text(text)
        build_index([corpus], index, encoder="words")
        with pytest.raises(ReadyToStart):
            train(load_settings(None, overrides), tmp_path / out)

    start("A draft.")
    start("Tolvik lies on the Amber.")
    run_steps(RunFolder(tmp_path / "run"), [1], *overrides, questions=read_questions(questions))
    start("Tolvik lies on the Amber.")
    for out in "run", "on-another-machine":
        with pytest.raises(UserError, match=r"The index .* has changed"):
            start("Tolvik lies on the Umber.", out)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_a_damaged_model_is_named_and_its_run_exports_it_again(run, name):
    (run.model / "README.md").write_text("My own card.")
    resume(run)
    cut(run.model / name)
    with pytest.raises(UserError, match=f"model is damaged: {name} has"):
        deepcontrol.load_agent(run.path)
    with pytest.raises(ReadyToStart):
        resume(run)


def test_a_base_model_that_is_cut_short_or_lacks_a_shard_is_named(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "base")
    cut(model / "model.safetensors")
    with pytest.raises(UserError, match=r"model\.safetensors is cut short"):
        deepcontrol.train("smoke", tmp_path / "run", [f"model={model}"])
    (model / "model.safetensors").unlink()
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "second.safetensors"}}')
    with pytest.raises(UserError, match=r"second\.safetensors is missing"):
        check_model(model)


def test_damaged_logs_are_named_and_their_whole_lines_stay_usable(run, capsys):
    first, rows = run.trajectory_files()[0], run.read_metrics()
    episodes = list(read_lines(first))
    os.truncate(first, first.stat().st_size - 9)
    run.metrics.write_bytes(b"\xff\0" + run.metrics.read_bytes()[2:])
    assert list(read_lines(first)) == episodes[:-1] and run.read_metrics() == rows[1:]
    said = capsys.readouterr().err
    assert f"{first}, line {len(episodes)}, is damaged" in said and f"{run.metrics}, line 1," in said
    resume(run)
    assert run.read_metrics() == rows


@pytest.mark.parametrize("name", ["run.json", "config.yaml"])
def test_a_runs_damaged_record_or_settings_are_named_and_a_checkpoint_has_a_copy(run, tmp_path, name):
    cut(run.path / name)
    with pytest.raises(UserError, match=f"is damaged: {name}"):
        agent_settings(str(run.path))
    shutil.copy(run.path / "checkpoints/step-000006" / name, run.path)
    assert export_checkpoint(run.path, tmp_path / "model", 6) == 6


def finished_evaluation(path):
    evaluation, rows = Evaluation(path), [{"group": group} for group in range(3)]
    with evaluation.claim({"questions": {"count": 3}}):
        for row in rows:
            evaluation.append(row)
        evaluation.finish({"failed": []}, rows)
    return evaluation


def test_an_evaluation_that_lost_rows_is_refused_and_only_those_run_again(tmp_path):
    evaluation = finished_evaluation(tmp_path)
    evaluation.trajectories.write_text('{"group": 0}\n{"gro\0\0\n{"group": 2}\n')
    with pytest.raises(UserError, match=r"damaged: trajectories\.jsonl"):
        _ = evaluation.results
    with evaluation.claim({"questions": {"count": 3}}):
        assert evaluation.trajectories.read_text() == '{"group": 0}\n{"group": 2}\n'
    as_first_format(evaluation.summary)
    assert evaluation.results["failed"] == []
    evaluation.predictions.write_text('{"group": 0}\n')
    with pytest.raises(UserError, match=r"predictions\.jsonl has 1 of 3 rows"):
        _ = evaluation.results


def test_results_without_their_trajectories_are_not_overwritten_by_another_evaluation(tmp_path):
    evaluation = finished_evaluation(tmp_path)
    evaluation.trajectories.unlink()
    with pytest.raises(UserError, match="another questions"), evaluation.claim({"questions": {"count": 4}}):
        pass
    assert json.loads(evaluation.summary.read_text())["setup"] == {"questions": {"count": 3}}


def test_a_full_disk_is_named_and_leaves_what_was_there(run, tmp_path):
    evaluation, small = finished_evaluation(tmp_path / "evaluation"), RunFolder(tmp_path / "small")
    journal = run_steps(small, [1], "train.checkpoint_every=1")
    before = contents(run.path), small.metrics.read_text(), evaluation.trajectories.read_text()
    with pytest.raises(UserError, match=r"Cannot write .*exported"), full_disk(50_000):
        export_checkpoint(run.path, tmp_path / "exported")
    with pytest.raises(UserError, match=r"Cannot write .*trajectories\.jsonl"), full_disk(100):
        evaluation.append({"text": "long " * 50})
    with pytest.raises(UserError, match=r"Cannot write .*metrics\.jsonl"), full_disk(200):
        small.log({"step": 2, "text": "long " * 50}, [])
    with pytest.raises(TrainingError, match="Earlier checkpoints are intact"), full_disk(200):
        save(journal.checkpoints, 2, text="long " * 50)
    assert (contents(run.path), small.metrics.read_text(), evaluation.trajectories.read_text()) == before
    assert steps(journal.checkpoints) == [1] and not list(tmp_path.glob("*exported*"))


def test_half_a_copy_of_a_model_in_storage_is_refused(run, tmp_path):
    store = run.checkpoints(load_settings(None, [f"train.storage={tmp_path / 'store'}"]))
    with pytest.raises(TrainingError, match="Cannot copy"), full_disk(50_000):
        store.upload(run.model)
    with pytest.raises(UserError, match=r"damaged: model\.safetensors"):
        check_model(tmp_path / "store/model")
    store.upload(run.model)
    check_model(tmp_path / "store/model")
