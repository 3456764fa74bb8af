"""`doctor`, and the checks that it shares with `train`. Small programs stand in for NVIDIA's driver."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from deepcontrol.cli import app
from deepcontrol.cluster import hosts
from deepcontrol.cluster.hosts import Gpu, Host
from deepcontrol.doctor import trial
from deepcontrol.doctor.findings import failure
from deepcontrol.doctor.resources import judge_host, judge_plan
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings
from deepcontrol_core.errors import UserError

HEALTHY = Host(
    address="10.0.0.2",
    offers_gpus=True,
    system="Linux",
    versions={"python": "3.14.1", "torch": "2.14.0", "vllm": "0.36.0"},
    gpus=[Gpu("H100", "580.1", 80e9, 79e9)],
    driver_cuda=13,
    torch_cuda="13.0",
    compiler="gcc",
    has_headers=True,
    memory=1e11,
    free_disk=1e11,
)


def doctor(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments, "--json"], catch_exceptions=False)
    record = json.loads(result.stdout)
    assert result.exit_code == (0 if record["ok"] else 1)
    return record, {row["check"]: row for row in record["checks"]}


def test_every_path_runs_and_a_fallback_or_a_lost_restore_fails(ray_cluster, monkeypatch):
    """One run serves for the paths that pass and those that fail, since its actors are slow to start."""
    from deepcontrol.training.weight_sync import WeightSync
    from deepcontrol_core.errors import TrainingError
    from learner.actor import LearnerGroup

    transfer, call = WeightSync._transfer, LearnerGroup.call

    async def fail_last_transfer(self, version):
        if version == 3:
            raise TrainingError("The link is down.")
        await transfer(self, version)

    async def lose_restore(self, method, *arguments):
        return None if method == "restore" and is_broken else await call(self, method, *arguments)

    async def broken_checkpoint(trainer):
        nonlocal is_broken
        await trial._log_probabilities(trainer)
        is_broken = True
        return await trial._checkpoint(trainer)

    is_broken = False
    monkeypatch.setattr(WeightSync, "_transfer", fail_last_transfer)
    monkeypatch.setattr(LearnerGroup, "call", lose_restore)
    monkeypatch.setitem(trial.PATHS, "lost restore", (broken_checkpoint, "Mend it."))
    record, checks = doctor("smoke", "rollout.sync=direct", "learner.lora=4")

    assert {name for name, row in checks.items() if row["status"] == "pass"} == {
        *("versions", "disk", "memory plan", "checkpoint disk"),
        *("start", "retrieval", "engine", "weight sync", "learner", "checkpoint"),
    }
    assert "directly" in checks["weight sync"]["detail"]
    assert "rollout.sync=store" in checks["log-probabilities"]["fix"]
    assert checks["lost restore"]["status"] == "fail" and not record["ok"]
    assert [machine["versions"]["ray"] for machine in record["machines"]] == [sys.modules["ray"].__version__]


def test_a_failed_start_skips_the_paths_and_names_the_setting(ray_cluster):
    record, checks = doctor("device=cpu", "rollout.workers=100000")
    assert not record["ok"] and "rollout.workers" in checks["start"]["detail"]
    assert {checks[name]["status"] for name in trial.PATHS} == {"skip"} and "memory plan" not in checks


def test_a_model_that_is_too_large_fails_the_plan(ray_cluster, tmp_path):
    from transformers import LlamaConfig

    LlamaConfig(hidden_size=2**17, intermediate_size=2**19, num_hidden_layers=8).save_pretrained(tmp_path)
    plan, disk = judge_plan(load_settings(None, [f"model={tmp_path}", "device=cpu"]))
    assert (plan.status, disk.status) == ("fail", "warn") and "learner.lora" in plan.fix


def test_a_plan_for_a_larger_gpu_than_the_cluster_has_does_not_pass(tiny_model, monkeypatch):
    from deepcontrol.cluster import machines

    monkeypatch.setattr(machines, "running_machines", lambda: [machines.Machine(8, 1, 1)])
    settings = load_settings(None, [f"model={tiny_model}"])
    host = replace(HEALTHY, gpus=[Gpu("H100", "580.1", 1e12, 1e12)])
    monkeypatch.setattr("deepcontrol.cluster.hosts.survey", lambda only_gpus: [host])
    assert next(judge_plan(settings)).status == "pass"
    host = replace(HEALTHY, gpus=[*host.gpus, Gpu("L4", "580.1", 1e5, 1e5)])
    with pytest.raises(UserError, match="but the smallest has"):
        next(judge_plan(settings))


@pytest.mark.parametrize(
    ("change", "check", "status", "fix"),
    [
        ({"driver_cuda": 12}, "driver", "fail", "R580"),
        ({"driver_cuda": None}, "driver", "fail", "libcuda"),
        ({"torch_cuda": None}, "driver", "fail", "deepcontrol[gpu]"),
        ({"compiler": None}, "compiler", "fail", "apt install gcc"),
        ({"has_headers": False}, "compiler", "fail", "python3.14-dev"),
        ({"versions": {"python": "3.14.1"}}, "versions", "fail", "deepcontrol[gpu]"),
        ({"versions": HEALTHY.versions | {"torch": "2.11.0"}}, "versions", "warn", "same torch"),
        ({"free_disk": 1e8}, "disk", "fail", "TMPDIR"),
        ({"gpus": [Gpu("H100", "580.1", 80e9, 20e9)]}, "GPU memory", "warn", "rollout.gpu_memory"),
    ],
)
def test_each_fault_of_a_machine_has_its_own_fix(change, check, status, fix):
    findings = judge_host(replace(HEALTHY, **change), HEALTHY, load_settings())
    (finding,) = [finding for finding in findings if finding.status != "pass"]
    assert (finding.check, finding.status) == (check, status) and fix in finding.fix


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_machines_facts_come_from_its_driver_and_compiler(tmp_path, monkeypatch):
    source = "int cuDriverGetVersion(int *version) { *version = 12080; return 0; }"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source.encode())
    (smi := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'L4, 570.1, 1024, 512\nGB10, 570.1, N/A, N/A'"
    )
    smi.chmod(0o755)
    code = "from deepcontrol.cluster.hosts import inspect_host; print(inspect_host('here', True))"
    environment = os.environ | {"PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path), "CC": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    gpus = [Gpu("L4", "570.1", 2**30, 2**29), Gpu("GB10", "570.1", None, None)]
    assert f"gpus={gpus}, driver_cuda=12," in printed and "compiler=None" in printed

    monkeypatch.setenv("CC", "gcc")
    (tmp_path / "include").mkdir()
    monkeypatch.setattr(hosts.sysconfig, "get_path", lambda *_: tmp_path / "include")
    assert "Python.h" in hosts.inspect_host("here", True).compiler_problem
    (tmp_path / "include" / "Python.h").write_text("#include <stdio.h>\n")
    assert hosts.inspect_host("here", True).compiler_problem is None


def test_train_refuses_an_old_driver_on_another_machine_before_it_reads_data(
    ray_cluster, monkeypatch, tmp_path
):
    import ray

    (node,) = ray.nodes()
    old = replace(HEALTHY, driver_cuda=12)
    monkeypatch.setattr(hosts, "inspect_host", lambda address, offers_gpus: replace(old, address=address))
    with_gpu = node | {"Resources": {"GPU": 1}, "NodeManagerAddress": "gpu-worker"}
    monkeypatch.setattr(ray, "nodes", lambda: [node | {"Resources": {}}, with_gpu])
    with pytest.raises(UserError, match=r"On gpu-worker: .* R580"):
        train(load_settings(), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="no questions"):
        train(load_settings(None, ["device=cpu"]), tmp_path / "run")


def test_an_error_is_reported_without_secrets(monkeypatch):
    monkeypatch.setenv("LOGNAME", "opal")
    monkeypatch.setenv("WANDB_API_KEY", "0123abcdef")
    text = (
        f"{Path.home()}/a /home/bram/b /tmp/cache_opal/c 0123abcdef hf_{'x' * 30} "
        "https://leo:p@ss@example.org/d?signature=1 opalescent"
    )
    assert failure("start", OSError(text), "Retry.").detail == (
        "OSError: ~/a ~/b /tmp/cache_<user>/c <secret> <secret> https://<secret>@example.org/d opalescent"
    )
