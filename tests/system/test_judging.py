"""A run is judged by its policy alone, on whole validations, and keeps what it has learnt."""

import asyncio
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

from deepcontrol.rewards.reward import Reward
from deepcontrol.runs.checkpoints import best_of
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.journal import Journal
from deepcontrol.runs.validations import Validations
from deepcontrol.shipped import find_config
from deepcontrol.training import warm_start
from deepcontrol.training.inputs import Inputs, hold_out
from deepcontrol.training.loop import Trainer
from deepcontrol.training.metrics import step_metrics
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings, to_yaml
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.records import Question
from deepcontrol_core.settings import DataSettings
from tests.support import QUESTION, make_retriever, make_trajectory
from tests.system.test_failures import FlakyRollouts
from tests.system.test_run_state import shards


def episode(mode="autonomous", reward=0.0, group=0):
    made = make_trajectory([("answer", 1, 0.0)], group=group)
    return replace(made, request=replace(made.request, mode=mode), reward=reward)


@pytest.mark.parametrize(("failures", "is_scored"), [((11, 2, 1, 0), True), ((11, 1, 1, 1, 1), False)])
def test_a_validation_counts_only_if_it_is_complete(tmp_path, monkeypatch, failures, is_scored):
    monkeypatch.setattr("deepcontrol.training.rollouts.PAUSE_SECONDS", 0)
    trainer = Trainer.__new__(Trainer)
    trainer.settings, trainer.rollouts = load_settings(), FlakyRollouts(*failures)
    trainer.rollouts.version, trainer.journal = 0, SimpleNamespace(folder=RunFolder(tmp_path))
    trainer.inputs = Inputs(trainer.settings, [], [QUESTION] * 12)
    trainer.reward = Reward(trainer.settings.reward)
    assert asyncio.run(trainer.validate("base")).get("episodes") == (12 if is_scored else None)
    assert Validations(tmp_path).stages() == ["base"] * is_scored


def test_the_best_step_and_the_collapse_alarm_ignore_guided_episodes(tmp_path, capsys):
    settings, folder = load_settings(None, ["train.checkpoint_every=5"]), RunFolder(tmp_path)
    with folder.claim(settings) as (settings, checkpoints):
        journal = Journal(Inputs(settings, [QUESTION], []), folder, checkpoints)
        for step in range(1, 21):
            episodes = [episode("controlled", 0.9)] * (144 if step <= 10 else 0) + [
                episode(reward=step / 80)
            ] * 16
            journal.log({"step": step} | step_metrics(episodes, settings.reward), [])
            if journal.checkpoint_due:
                asyncio.run(journal.checkpoint(shards()))
    assert best_of(journal.saved).step == 20 and "collapse" not in capsys.readouterr().err


def test_questions_are_held_out_by_default_and_no_wording_is_on_both_sides():
    questions = [Question(str(i), f"Who is number {i % 50}{'?' * (i // 50)}", ("a",)) for i in range(100)]
    kept, held = hold_out(questions, DataSettings())
    assert (len(kept), len(held)) == (90, 5)
    assert not {q.question.rstrip("?") for q in kept} & {q.question.rstrip("?") for q in held}


def test_a_step_is_saved_though_publishing_it_fails_and_a_budget_ends_the_run(smoke_run, tmp_path):
    async def script(trainer):
        publish = trainer.sync.publish

        async def failing(version):
            if version == 8:
                raise TrainingError("No worker took the weights.")
            await publish(version)

        trainer.sync.publish = failing
        await trainer.fit()

    run = RunFolder(shutil.copytree(smoke_run.path, tmp_path / "run"))
    settings = load_settings(find_config("smoke"), ["train.steps=999", "train.checkpoint_every=999"])
    with pytest.raises(TrainingError, match="No worker took"):
        train(settings, run.path, script)
    last = run.checkpoints(settings).saved()[-1]
    assert last.step == 7

    train(replace(settings, train=replace(settings.train, minutes=(last.seconds + 1) / 60)), run.path)
    assert run.model_step == 8
    assert Validations(run.path).stages() == ["base", "warm-start", "step-000006", "step-000008"]


CALLS = []


def moody(trajectory):
    CALLS.append(group := trajectory.request.group)
    if group == 1 and CALLS.count(1) == 1:
        raise ConnectionError("The judge is away.")
    if group == 2:
        threading.Event().wait()
    return 0.5


def test_a_reward_function_is_retried_and_then_its_episode_is_dropped_and_counted():
    settings = load_settings(None, [f"reward.function={__name__}:moody", "reward.deadline=0.2"])
    episodes = asyncio.run(Reward(settings.reward).of_all([episode(group=group) for group in range(4)]))
    metrics = step_metrics(episodes, settings.reward)
    assert (metrics["reward"], metrics["episodes"], metrics["end_reward_failed"]) == (0.5, 3, 1)
    with pytest.raises(TrainingError, match=r"2 episodes in a row.*reward\.deadline"):
        asyncio.run(Reward(settings.reward).of_all([episode(group=2)] * 2))


def test_a_warm_start_on_paraphrased_answers_is_refused_with_the_count_and_the_cause(tmp_path):
    questions = [QUESTION, *(Question("", f"Why {i}?", (f"for reason number {i}",)) for i in range(14))]

    async def demonstrate(requests):
        return [replace(episode(), request=request) for request in requests if request.question == QUESTION]

    rollouts = SimpleNamespace(
        demonstrate=demonstrate, job=SimpleNamespace(retriever=make_retriever(tmp_path))
    )
    with pytest.raises(UserError, match=r"could use 1 of 15 questions\. Of 14 others, 14 .* paraphrase"):
        asyncio.run(
            warm_start.demonstrations(rollouts, questions, load_settings(None, ["warm_start.episodes=8"]))
        )


@pytest.mark.parametrize("for_editing", [False, True])
def test_a_printed_config_still_gives_lora_its_own_rate(tmp_path, for_editing):
    (file := tmp_path / "mine.yaml").write_text(to_yaml(load_settings(find_config("paper-3b")), for_editing))
    assert load_settings(file) == load_settings(find_config("paper-3b"))
    assert load_settings(file, ["learner.lora=16"]).learner.lr == 1e-5
    assert load_settings(file, ["learner.lora=16", "learner.lr=5e-7"]).learner.lr == 5e-7
    if for_editing:
        content = yaml.safe_load(file.read_text())
        content["learner"]["lora"] = 16
        file.write_text(yaml.safe_dump(content))
        assert load_settings(file).learner.critic_lr == 1e-4


def test_a_password_in_an_address_and_a_date_for_a_number_are_refused():
    with pytest.raises(UserError, match="no password") as refusal:
        load_settings(None, ["retrieval.address=http://me:hunter2@127.0.0.1:1"])
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(UserError, match="seed is '2024-13-45'"):
        load_settings(None, ["seed=2024-13-45"])
