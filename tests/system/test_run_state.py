"""Run folders, checkpoints and the driver's bookkeeping, with no cluster."""

import asyncio
import errno
import json
import shutil

import numpy as np
import pytest

from controller.schedule import Schedule
from deepcontrol.demo.world import write_world
from deepcontrol.runs.checkpoints import Checkpoints, Progress
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.journal import Journal, has_collapsed
from deepcontrol.training.batches import step_requests
from deepcontrol.training.indexes import forget_outdated, indexed
from deepcontrol.training.inputs import Inputs
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.settings import RetrievalSettings
from retrieval_service.client import open_local
from tests.support import QUESTION


async def shards(failure=None):
    yield np.arange(9, dtype=np.uint8)
    if failure:
        raise failure


def save(store, step, score=None, failure=None, text=None):
    asyncio.run(
        store.save(Progress(step, 10, "", score), {"note": text or str(step)}, shards(failure), keep=2)
    )


def steps(store):
    return [progress.step for progress in store.saved()]


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    store = Checkpoints(
        request.getfixturevalue("s3_bucket") if request.param == "s3" else str(tmp_path / "a #b")
    )
    store.claim()
    return store


def test_the_last_checkpoints_and_the_best_are_kept(store):
    for step, score in enumerate([0.1, 0.9, None, 0.2, 0.0], 1):
        save(store, step, score)
    assert steps(store) == [2, 4, 5]
    assert (store.text(2, "note"), next(store.shards(2)).tolist()) == ("2", list(range(9)))


def test_a_full_disk_or_a_crash_costs_no_earlier_checkpoint(store):
    save(store, 1)
    with pytest.raises(TrainingError, match=r"Earlier checkpoints are intact.*No space left"):
        save(store, 2, failure=OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(SystemExit):
        save(store, 3, failure=SystemExit())
    assert steps(store) == [1]
    save(store, 3)
    assert steps(store) == [1, 3]


def test_the_earlier_of_two_jobs_stops_writing(store):
    Checkpoints(store.address).claim()
    with pytest.raises(TrainingError, match="Another job has taken over"):
        save(store, 1)
    assert steps(store) == []


def run_steps(folder, rewards, *overrides, questions=(QUESTION,)):
    settings = load_settings(None, overrides)
    with folder.claim(settings) as (settings, checkpoints):
        journal = Journal(Inputs(settings, list(questions), []), folder, checkpoints)
        for reward in rewards:
            journal.log({"step": journal.progress.step + 1, "reward": reward, "episodes": 16}, [])
            if journal.checkpoint_due:
                asyncio.run(journal.checkpoint(shards()))
            journal.raise_on_collapse()
        return journal


def test_a_resume_forgets_unsaved_steps_and_keeps_the_horizon(tmp_path):
    folder = RunFolder(tmp_path)
    run_steps(folder, [1, 2, 3], "train.checkpoint_every=2", "train.steps=4")
    with folder.metrics.open("a") as file:
        file.write('{"step": 4, "rew')
    journal = run_steps(folder, [7], "train.steps=9", "rollout.workers=3")
    assert [(row["step"], row["reward"]) for row in folder.read_metrics()] == [(1, 1), (2, 2), (3, 7)]
    assert journal.progress.horizon == 4


def test_what_would_make_a_resume_wrong_is_refused_and_nothing_is_lost(tmp_path):
    folder = RunFolder(tmp_path / "run")
    run_steps(folder, [], "seed=5")  # nothing learnt yet, so anything may change
    run_steps(folder, [1], "train.checkpoint_every=1")
    with pytest.raises(UserError, match="seed was 0, is now 1"):
        run_steps(folder, [], "seed=1")
    with pytest.raises(UserError, match=r"data\.train is not what"):
        run_steps(folder, [], questions=[Question("0", "Other?", ("a",))])
    with pytest.raises(UserError, match=r"Copy them to train\.storage"):
        run_steps(folder, [], f"train.storage={tmp_path / 'elsewhere'}")
    with pytest.raises(UserError, match="seed was 0"):
        run_steps(RunFolder(tmp_path / "new"), [], "seed=1", f"train.storage={folder.path / 'checkpoints'}")
    assert run_steps(folder, []).progress.step == 1


def test_a_refused_resume_keeps_the_saved_settings_and_the_other_jobs_hold_on_the_store(tmp_path):
    folder, storage = RunFolder(tmp_path / "run"), f"train.storage={tmp_path / 'store'}"
    running = run_steps(folder, [1], "train.checkpoint_every=1", storage)
    before = folder.settings()
    for out in folder, RunFolder(tmp_path / "elsewhere"):
        with pytest.raises(UserError, match=r"data\.train is not what"):
            run_steps(out, [], storage, "data.train=other.csv", questions=[Question("0", "Other?", ("a",))])
    assert folder.settings() == before
    save(running.checkpoints, 2)


def test_an_index_outlives_a_failed_start_unless_its_corpus_changes(tmp_path, capsys):
    corpus, inputs = tmp_path / "corpus.txt", tmp_path / "inputs"

    def start(*overrides):
        settings = load_settings(None, [f"retrieval.corpus={corpus}", "retrieval.encoder=words", *overrides])
        forget_outdated(settings, inputs)
        indexed(settings.retrieval, inputs / "index")
        return list(inputs.glob("index/data-*"))

    corpus.write_text("The wrong text.")
    assert start() == start("learner.lr=0.1")
    corpus.write_text("Ada was born in Tolvik.")
    start()
    assert asyncio.run(open_local(inputs / "index").search("Tolvik", 1))
    corpus.write_text("Changed once the run has learnt.")
    indexed(RetrievalSettings(corpus=(str(corpus),)), inputs / "index")
    assert "keeps the index it began with" in capsys.readouterr().err
    assert not start("retrieval.corpus=[]", "retrieval.address=http://127.0.0.1:1")


def test_unsuitable_folders_are_refused(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(UserError, match="something other than a run"):
        run_steps(RunFolder(tmp_path), [])
    for storage, message in (tmp_path, "Set train.storage to a new place"), (tmp_path / "a", "own folder"):
        with pytest.raises(UserError, match=message):
            run_steps(RunFolder(tmp_path / "a"), [], f"train.storage={storage}")
    with pytest.raises(UserError, match="The checkpoints need 4,000,000 GB"):
        run_steps(RunFolder(tmp_path / "a"), []).require_room(1e15)
    with pytest.raises(UserError, match="which Ray deletes"):
        run_steps(RunFolder(tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1/runs/a"), [])
    with (
        RunFolder(tmp_path / "run").claim(load_settings()),
        pytest.raises(UserError, match="Another process"),
    ):
        run_steps(RunFolder(tmp_path / "run"), [])


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-000001/progress.json"])
def test_a_newer_format_is_refused(tmp_path, file):
    run_steps(RunFolder(tmp_path), [1], "train.checkpoint_every=1")
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="newer DeepControl"):
        run_steps(RunFolder(tmp_path), [])


def test_a_collapse_is_named_keeps_the_best_checkpoint_and_can_stop_the_run(tmp_path, capsys):
    assert not has_collapsed([0.1, 0.0] * 5 + [0.0] * 5) and not has_collapsed([0.6] * 8 + [0.4] * 8)
    folder, rewards = RunFolder(tmp_path / "run"), [0.6] * 8 + [0.0] * 8
    assert steps(run_steps(folder, rewards, "train.checkpoint_every=1").checkpoints) == [8, 15, 16]
    assert capsys.readouterr().err.count("Reward collapse at step 11") == 1
    shutil.rmtree(folder.path)
    with pytest.raises(TrainingError, match="collapsed by step 11"):
        run_steps(folder, rewards, "train.stop_on_collapse=true")


def test_each_epoch_sees_every_question_and_groups_follow_the_question():
    # As from two files that both number their rows from 0.
    questions = [Question(str(i % 3), f"Q{i}", ("a",)) for i in range(6)]
    settings = load_settings(None, ["train.questions=3", "train.samples=2"])

    def requests(step):
        return step_requests(questions, settings, Schedule(settings.control, 4, 0), step, version=0)

    first, second = (
        [r.question.question for s in pair for r in requests(s)[::2]] for pair in ((1, 2), (3, 4))
    )
    assert sorted(first) == sorted(second) == [f"Q{i}" for i in range(6)] and first != second
    assert (
        len({(r.group, r.question, r.mode) for r in requests(3)}) == len({r.group for r in requests(3)}) == 3
    )
    assert len({r.seed for r in requests(3)}) == 6
    assert requests(3) == requests(3)


def test_the_world_repeats_answers_its_questions_and_holds_entities_out(tmp_path):
    for name in "ab":
        write_world(tmp_path / name, people=30, hops=3, seed=1)
    assert (tmp_path / "a/corpus.jsonl").read_text() == (tmp_path / "b/corpus.jsonl").read_text()
    corpus = {
        row["id"]: row for row in map(json.loads, (tmp_path / "a/corpus.jsonl").read_text().splitlines())
    }
    titles = []
    for split in ("train", "test"):
        questions = read_questions(tmp_path / f"a/{split}.jsonl")
        assert {len(question.supporting_ids) for question in questions} == {1, 2, 3}
        assert all(q.golden_answers[0] in corpus[q.supporting_ids[-1]]["text"] for q in questions)
        titles.append({corpus[i]["title"] for question in questions for i in question.supporting_ids})
    assert not titles[0] & titles[1]
