"""Whole runs, through real actors and the real retrieval service."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import ray
import torch
from ray import serve
from ray._common.utils import get_default_ray_temp_dir
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from deepcontrol.demo.run import run_demo
from deepcontrol.runs.export import export_checkpoint
from deepcontrol.runs.folder import RunFolder
from deepcontrol.shipped import find_config
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import TrainingError, UserError
from tests.support import AFTER_WARM_START

# A short warm start leaves the format half learnt, so that RL has something within reach.
LEARNING = [
    "warm_start.episodes=16",
    "warm_start.epochs=16",
    "warm_start.guided=0",
    "rollout.deterministic=false",
    "learner.lr=1.5e-3",
    "learner.entropy=0",
    "learner.kl=0",
    "learner.mini_batch=16",
    "train.steps=36",
    "train.questions=32",
    "train.checkpoint_every=100",
    "data.validation_limit=4",
]


def smoke(*overrides):
    return load_settings(find_config("smoke"), overrides)


def weights(folder):
    return load_file(folder / "model.safetensors")


def episodes(run, step):
    lines = (run.trajectories / f"step-{step:06d}.jsonl").read_text().splitlines()
    return [(row["id"], row["mode"], row["prediction"]) for row in map(json.loads, lines)]


def reward_gain(run):
    rewards = [row["reward"] for row in run.read_metrics()]
    print(rewards)
    return fmean(rewards[len(rewards) * 3 // 4 :]) - fmean(rewards[:2])


def test_the_smoke_run_leaves_metrics_checkpoints_and_a_model(smoke_run, tmp_path):
    rows = smoke_run.read_metrics()
    assert [row["control_probability"] for row in rows] == [0.9, 0.9, 0.5, 0.2, 0, 0]
    assert rows[0]["controlled"] > 8 and rows[-1]["controlled"] == 0 and rows[0]["utility"] > 0
    assert all(row["logprob_gap"] < 1e-4 and row["searches"] > 0.5 and row["seconds"] > 0 for row in rows)
    assert rows[-1]["validation_episodes"] == 16
    assert smoke_run.settings() == smoke()
    assert [progress.step for progress in smoke_run.checkpoints(smoke()).saved()] == [5, 6]

    model, info = AutoModelForCausalLM.from_pretrained(smoke_run.model, output_loading_info=True)
    assert not info["missing_keys"] and AutoTokenizer.from_pretrained(smoke_run.model).chat_template
    assert not torch.equal(model.model.norm.weight, weights(smoke_run.warm_start)["model.norm.weight"])
    assert export_checkpoint(smoke_run.path, tmp_path / "best") == 6
    torch.testing.assert_close(weights(tmp_path / "best"), weights(smoke_run.model), atol=0, rtol=0)


def test_a_finished_run_is_left_as_it_is_without_a_cluster(smoke_run, tmp_path, monkeypatch, capsys):
    run = RunFolder(shutil.copytree(smoke_run.path, tmp_path / "run"))
    monkeypatch.delattr("deepcontrol.cluster.connection.connect")
    train(smoke(), run.path)
    assert "has finished its 6 steps" in capsys.readouterr().err
    with pytest.raises(UserError, match="not a finished index"):
        train(smoke("retrieval.index=typo"), run.path)
    assert run.settings() == smoke() and run.read_metrics() == smoke_run.read_metrics()


def test_infinite_gradients_end_the_job_and_reach_no_checkpoint(smoke_run, tmp_path):
    def poison(_):
        from learner import losses

        losses.kl_divergence = losses.value_loss = lambda new, *_: new * torch.inf

    async def script(trainer):
        await trainer.learner.actors[0].__ray_call__.remote(poison)
        await trainer.fit()

    run = RunFolder(shutil.copytree(smoke_run.path, tmp_path / "run"))
    with pytest.raises(TrainingError, match="3 steps in a row"):
        train(smoke("train.steps=99", "train.keep=9"), run.path, script)
    assert [row["skipped_updates"] > 0 for row in run.read_metrics()[5:]] == [False, True, True]
    export_checkpoint(run.path, tmp_path / "last", step=8)
    torch.testing.assert_close(weights(tmp_path / "last"), weights(smoke_run.model), atol=0, rtol=0)


@pytest.fixture(scope="module")
def demo(ray_cluster, tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("demo"))
    return run, "\n".join(run_demo(smoke(*LEARNING), run.path))


def test_ppo_raises_the_reward_and_the_demo_reports_it(demo):
    run, text = demo
    assert reward_gain(run) > 0.15
    assert (run.path / "report.html").stat().st_size > 10_000
    assert all(
        word in text for word in ("Base", "Warm-started", "After RL", "Paired on", "novelty", str(run.model))
    )


def test_with_the_advantage_flipped_it_does_not(ray_cluster, tmp_path):
    def flip(_):
        from learner import losses

        loss = losses.policy_loss
        losses.policy_loss = lambda new, old, advantages, *clips: loss(new, old, -advantages, *clips)

    async def script(trainer):
        await trainer.learner.actors[0].__ray_call__.remote(flip)
        await trainer.warm_start()
        await trainer.fit()

    assert reward_gain(train(smoke(*LEARNING, "train.steps=5"), tmp_path, script)) < 0


def test_overlapped_grpo_on_several_actors_learns_too(ray_cluster, tmp_path, capsys):
    grpo = "learner.algorithm=grpo", "train.questions=8", "train.samples=4", "train.max_staleness=1"
    several = "rollout.workers=2", "control.replicas=2", "rollout.sync=direct"
    run = train(smoke(*LEARNING, *grpo, *several), tmp_path)
    assert "object store" not in capsys.readouterr().err
    assert reward_gain(run) > 0.15
    rows = [json.loads(line) for line in (run.trajectories / "step-000005.jsonl").read_text().splitlines()]
    assert {row["version"] for row in rows} == {4}  # one step behind the learner
    assert len({(row["group"], row["id"], row["mode"]) for row in rows}) == 8


def test_lora_learns_too_and_its_exports_are_merged(demo, tmp_path):
    # LoRA cannot teach random embeddings the format, so it starts where PPO did.
    start = f"model={demo[0].warm_start}", "warm_start.epochs=1", "warm_start.lr=1e-4"
    lora = "learner.lora=32", "learner.lr=2e-3", "learner.critic_lr=1e-4", "learner.mini_batch=8"
    run = train(smoke(*LEARNING, *start, *lora), tmp_path / "run")
    assert reward_gain(run) > 0.15
    _, info = AutoModelForCausalLM.from_pretrained(run.model, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    export_checkpoint(run.path, tmp_path / "last", step=36)
    torch.testing.assert_close(weights(tmp_path / "last"), weights(run.model))


def kill(title):
    (process,) = [p for p in psutil.Process().children(recursive=True) if p.name() and is_titled(p, title)]
    os.kill(process.pid, signal.SIGKILL)


def is_titled(process, title):
    try:
        return title in " ".join(process.cmdline())
    except psutil.Error:
        return False


def test_a_run_survives_kills_and_ends_as_an_unbroken_one(smoke_run, s3_bucket, tmp_path):
    """Three kinds of process are replaced in the run. The learner's death ends it, and it resumes from S3
    in a new folder."""
    settings = smoke(f"train.storage={s3_bucket}")
    first = tmp_path / "first"
    shutil.copytree(smoke_run.path, first, ignore=AFTER_WARM_START)

    async def script(trainer):
        name = trainer.job.service
        victims = {
            1: "ray::RolloutActor",
            2: "ray::UtilityController",
            3: f"{name}:Replica",
            5: "ray::LearnerRank",
        }
        trainer.journal.listeners.append(lambda row: row["step"] in victims and kill(victims[row["step"]]))
        await trainer.warm_start()
        await trainer.fit()

    with pytest.raises(TrainingError, match=r"The learner: .* its process died"):
        train(settings, first, script)
    assert not [name for name in ray.util.list_named_actors() if name.startswith("deepcontrol-")]
    resumed = train(settings, tmp_path / "second")

    assert [row["step"] for row in resumed.read_metrics()] == [1, 2, 3, 4, 5, 6]
    assert sorted(file.stem for file in resumed.trajectories.iterdir()) == ["step-000005", "step-000006"]
    assert episodes(resumed, 6) == episodes(smoke_run, 6)
    torch.testing.assert_close(weights(resumed.model), weights(smoke_run.model), atol=0, rtol=0)


def test_sigterm_to_every_process_of_a_private_cluster_saves_the_run(smoke_run, tmp_path):
    run = RunFolder(shutil.copytree(smoke_run.path, tmp_path / "run"))
    overrides = "train.steps=999", "train.checkpoint_every=999", "train.validate_every=999"
    command = [sys.executable, "-m", "deepcontrol", "train", "smoke", *overrides, "--out", run.path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as driver:
        assert any(line.startswith("Step 7/") for line in driver.stderr)
        everyone = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
        for process in everyone:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        time.sleep(0.002)
        driver.terminate()  # `timeout` signals its child, and then the whole group
        log = driver.stderr.read()
    assert driver.returncode == 130 and "Traceback" not in log, log
    assert run.checkpoints(smoke()).saved()[-1].step == run.read_metrics()[-1]["step"] >= 7
    assert f"resumes after step {run.read_metrics()[-1]['step']}." in log
    assert not list(Path(get_default_ray_temp_dir()).glob(f"session_*_{driver.pid}"))


def test_a_killed_driver_resumes_and_clears_away_its_service(smoke_run, tmp_path):
    shutil.copytree(smoke_run.path, tmp_path / "run", ignore=AFTER_WARM_START)
    command = [sys.executable, "-m", "deepcontrol", "train", "smoke", "--out", tmp_path / "run"]
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    services = set(serve.status().applications)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as driver:
        reached = any(line.startswith("Step 4/") for line in driver.stderr)
        driver.kill()
    assert reached

    resumed = train(smoke(), tmp_path / "run")
    assert [row["step"] for row in resumed.read_metrics()] == [1, 2, 3, 4, 5, 6]
    torch.testing.assert_close(weights(resumed.model), weights(smoke_run.model), atol=0, rtol=0)
    assert set(serve.status().applications) == services
