"""The driver's side of the seams: bad input, refilling and schedules."""

import asyncio
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from controller.schedule import Schedule
from deepcontrol.agent.source import agent_settings
from deepcontrol.runs.folder import RunFolder
from deepcontrol.shipped import find_config
from deepcontrol.training.batches import refill_requests, step_requests
from deepcontrol.training.coefficients import scheduled_values
from deepcontrol.training.refill import refill, teaches
from deepcontrol.training.run import train
from deepcontrol.training.warm_start import updates
from deepcontrol_core.config import from_yaml, load_settings, to_yaml
from deepcontrol_core.errors import ExtensionError, UserError
from deepcontrol_core.records import Question
from tests.support import AFTER_WARM_START, make_trajectory

GRPO = "learner.algorithm=grpo", "train.samples=2"


def smoke(*overrides):
    return load_settings(find_config("smoke"), overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.loss=gpso", "one of ppo, gspo, cispo, or module:name"),
        ("learner.loss=nowhere:loss", "cannot load nowhere:loss"),
        ("learner.loss=broken_module:loss", "cannot load broken_module:loss .*not defined"),
        ("learner.loss=tests.extensions:scalar_loss", r"returned the shape \(\)"),
        ("learner.loss=tests.extensions:constant_loss", "no gradient"),
        ("learner.loss=tests.extensions:nan_loss", "returned NaN"),
        ("learner.loss=tests.extensions:loss_with_nan_gradient", "gradient of NaN"),
        ("learner.loss=tests.extensions:loss_over_the_pack", "depend on packing"),
        ("learner.advantage=tests.extensions:one_number", "one array for each sample"),
        ("learner.advantage=tests.extensions:one_advantage_a_sample", "for each sampled token"),
        ("control.signal=tests.extensions:one_number", "for each search step"),
        ("control.signal=tests.extensions:nan_signal", "returned NaN"),
        ("control.rules=[stop,tests.extensions:raises]", "raises raised KeyError"),
        ("control.rules=tests.extensions:expanding_rule", "Return Guidance"),
        ("control.rules=examples.control:shows_answer", "takes 2 positional arguments"),
    ],
)
def test_a_bad_function_is_refused_before_the_cluster_starts(tmp_path, monkeypatch, override, message):
    (tmp_path / "broken_module.py").write_text("loss = undefined\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("deepcontrol.cluster.connection.connect", lambda: pytest.fail("Ray was started."))
    with pytest.raises(UserError, match=f"^{override.partition('=')[0]}.*{message}"):
        train(smoke(override), tmp_path / "run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["learner.advantage=dr_grpo"], "Set learner.algorithm=grpo"),
        ([*GRPO, "learner.advantage=gae"], "needs a critic"),
        (["train.refill=1"], "PPO still learns"),
        (["learner.schedules.epochs=[[0,1],[1,0]]"], "cannot be scheduled"),
        (["learner.schedules.kl=[[0,1],[1,0]]", "learner.kl=0"], "set that above 0"),
        (["learner.schedules.lr=[[0,1],[100,0]]"], "rise from 0 to at most 1"),
        (["learner.schedules.lr=[[0,1],[1,-1]]"], "negative"),
        (["learner.schedules.lr=[1,0]"], "learner.schedules.lr is 1"),
        (["learner.schedules={lr: 3}"], "learner.schedules.lr is 3"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_settings(None, overrides)


def test_code_that_a_stored_run_names_runs_only_if_the_user_names_it(tmp_path, monkeypatch, tiny_model):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    keys = "learner.loss", "learner.advantage", "control.signal", "control.rules"
    run = RunFolder(tmp_path / "run")
    with run.claim(smoke(*(f"{key}=theirs:function" for key in keys))):
        run.warm_start.mkdir()
        shutil.copytree(tiny_model, run.model)
    used = agent_settings(str(run.path), ["protocol.kind=direct"])
    assert "theirs" in to_yaml(run.settings()) and "theirs" not in to_yaml(used)
    with pytest.raises(UserError, match=r"learner\.loss was 'theirs:function'"):
        train(smoke(), run.path)
    assert not (tmp_path / "ran").exists()


def test_schedules_by_hand():
    settings = load_settings(
        None,
        [
            "learner.lr=0.1",
            "learner.schedules={lr: [[0,0],[0.2,1],[1,0.2]]}",
            "learner.schedules.kl=[[0,1],[0.5,0]]",
        ],
    )
    assert from_yaml(to_yaml(settings)) == settings
    values = [scheduled_values(settings.learner, step, horizon=10) for step in (1, 2, 3, 7, 11, 99)]
    assert [each["lr"] for each in values] == pytest.approx([0, 0.05, 0.1, 0.06, 0.02, 0.02])
    assert [each["kl"] for each in values] == pytest.approx([0.05, 0.04, 0.03, 0, 0, 0])


def test_the_warm_starts_learning_rate_rises_and_falls():
    rates = [lr for _, lr in updates(range(20), smoke("warm_start.epochs=1", "warm_start.batch=1"), 1e9)]
    assert rates == pytest.approx([0.005, *(0.01 * (1 - index / 20) for index in range(1, 20))])


def test_rllib_is_imported_only_when_a_schedule_is_read():
    code = (
        "import sys, controller.schedule, deepcontrol.training.coefficients; assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def group(number, *rewards):
    return [make_trajectory([("answer", 2, reward)], group=number) for reward in rewards]


def test_a_group_teaches_if_its_returns_differ_or_it_has_an_action_to_imitate():
    assert teaches(group(0, 1.0, 0.0), False) and not teaches(group(0, 0.1, 0.1), False)
    right, wrong = group(0, 1.0, 0.0)
    assert not teaches([right, replace(wrong, end="retrieval_failed"), make_trajectory([])], False)
    guided = make_trajectory([("search", 2, 0.0, "stop"), ("answer", 2, 1.0)])
    guided.turns[-1].complied, guided.success = True, 1.0
    assert teaches([right, guided], True) and not teaches([right, guided], False)


@pytest.mark.parametrize(
    ("rounds", "asked", "trained", "missing"),
    [
        (0, [], [0, 1, 2, 3], None),
        (1, [range(4, 8)], [0, 5, 2, 3], 1),
        (9, [range(4, 8), range(8, 11)], [0, 5, 2, 9], 0),
    ],
)
def test_refilling_by_hand(rounds, asked, trained, missing):
    calls = []

    def episodes(numbers):
        return [episode for n in numbers for episode in group(n, 1.0, float(n not in (0, 2, 5, 9, 10)))]

    async def run(numbers):
        calls.append(numbers)
        return episodes(numbers)

    batch = asyncio.run(refill(episodes(range(4)), smoke(*GRPO, f"train.refill={rounds}"), run))
    assert calls == asked and batch.metrics.get("refill_missing") == missing
    assert [episode.request.group for episode in batch.trained[::2]] == trained
    assert [episode.request.group for episode in batch.drawn[::2]] == [0, 1, 2, 3]
    assert [episode.request.group for episode in batch.added[::2]] == [n for n in trained if n > 3]


def test_refills_depend_on_the_seed_the_step_and_the_groups_alone():
    questions, settings = [Question(str(i), f"q{i}", ("a",)) for i in range(500)], smoke(*GRPO)

    def draw(step, groups):
        return refill_requests(questions, settings, Schedule(settings.control, 4, 0), step, 0, groups)

    first = step_requests(questions, settings, Schedule(settings.control, 4, 0), 1, 0)
    assert draw(1, range(16, 20)) == draw(1, range(16, 20))
    draws = first, draw(1, range(16, 20)), draw(1, range(20, 24)), draw(2, range(16, 20))
    assert len({tuple(request.question.id for request in each[:8]) for each in draws}) == 4
    assert len({request.seed for each in draws for request in each}) == 32 + 3 * 8


def test_a_run_on_a_users_functions_refills_repeatably_and_saves_when_one_fails(smoke_run, tmp_path):
    settings = smoke(
        *GRPO,
        *("train.steps=3", "train.questions=4", "train.refill=2", "train.checkpoint_every=9"),
        *("data.validation_limit=2", "learner.schedules.lr=[[0,1],[1,0.25]]"),
        *("learner.advantage=examples.advantage:rloo", "learner.loss=examples.loss:clip_turns"),
        *("control.signal=examples.control:shows_answer", "control.rules=examples.control:until_shown"),
    )

    def break_the_third_step(rank):
        from examples import loss

        sound = loss.clip_turns
        loss.clip_turns = lambda tokens, s: sound(tokens, s) / (s.lr > 2e-4)

    async def script(trainer):
        await trainer.learner.actors[0].__ray_call__.remote(break_the_third_step)
        await trainer.warm_start()
        with pytest.raises(ExtensionError, match=r"learner\.loss: examples\.loss:clip_turns returned NaN"):
            await trainer.fit()
        (_, first), (_, again) = await trainer._collect(3), await trainer._collect(3)
        assert first.metrics["refill_groups"] > 0
        assert [t.tokens.tolist() for t in first.trained] == [t.tokens.tolist() for t in again.trained]

    run = RunFolder(shutil.copytree(smoke_run.path, tmp_path / "run", ignore=AFTER_WARM_START))
    run.save(settings)
    rows = train(settings, run.path, script).read_metrics()
    assert [progress.step for progress in run.checkpoints(settings).saved()] == [2]
    assert [row["scheduled_lr"] for row in rows] == pytest.approx([3e-4, 2.25e-4])
    assert [row["episodes"] for row in rows] == [8, 8]
    logged = map(json.loads, run.trajectory_files()[0].read_text().splitlines())
    scored = [step["utility"] for row in logged if row["mode"] == "controlled" for step in row["steps"]]
    assert scored and set(scored) <= {0, 1}
