"""Three long trials of the smoke run.

`kills`: SIGKILL the driver or the learner at random moments, half of them inside a checkpoint, resume each
time, and compare the end with an unbroken run. `memory`: watch every process's private memory, and the
object store, over many steps. `scale`: one step of the usual size, and one with ten times the episodes and
the questions.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

from deepcontrol.cluster import connection
from deepcontrol.runs.folder import RunFolder
from deepcontrol.shipped import find_config
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings

SMALL = "train.questions=4", "data.validation_limit=2", "warm_start.epochs=4"


def kills(count: int, folder: Path) -> dict[str, Any]:
    import ray

    from retrieval_service.server.app import deploy

    rng, steps = random.Random(0), 2 * count + 4
    overrides = [*SMALL, f"train.steps={steps}"]
    unbroken = train(load_settings(find_config("smoke"), overrides), folder / "unbroken")
    broken = RunFolder(folder / "broken")
    shutil.copytree(
        unbroken.path, broken.path, ignore=shutil.ignore_patterns("checkpoints", "model", "step-*")
    )
    broken.metrics.unlink()
    overrides.append(f"retrieval.address={deploy(unbroken.inputs / 'index', port=0)}")
    command = [sys.executable, "-m", "deepcontrol", "train", "smoke", *overrides, "--out", str(broken.path)]
    environment = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}

    def is_saving() -> bool:
        return any(
            not (step / "progress.json").exists() for step in (broken.path / "checkpoints").glob("step-*")
        )

    cut_short = 0
    for trial in range(count):
        job = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        assert job.stderr
        if not any(line.startswith("Step ") for line in job.stderr):
            raise SystemExit(f"Start {trial + 1} did not reach a step.")
        victim = psutil.Process(job.pid) if trial % 4 < 2 else _processes()["LearnerRank"]
        if trial % 2:
            while not is_saving() and job.poll() is None:
                time.sleep(0.001)
        else:
            time.sleep(rng.random())
        victim.kill()
        cut_short += is_saving()
        job.communicate(timeout=120)
        if job.returncode == 0:
            raise SystemExit(f"Start {trial + 1} was killed, yet reported success.")
    subprocess.run(command, env=environment, check=True)
    weights = {(run.model / "model.safetensors").read_bytes() for run in (broken, unbroken)}
    logged = [[(row["step"], row["reward"]) for row in run.read_metrics()] for run in (broken, unbroken)]
    return {
        "kills": count,
        "inside_a_checkpoint": cut_short,
        "same_metrics": logged[0] == logged[1],
        "same_weights": len(weights) == 1,
    }


def memory(steps: int, folder: Path) -> dict[str, Any]:
    import ray
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    megabytes: dict[str, list[float]] = {}

    def sample(row: dict[str, Any]) -> None:
        if row["step"] % (steps // 5) == 0:
            used = {name: process.memory_full_info().uss for name, process in _processes().items()}
            used["object store"] = get_memory_info_reply(
                get_state_from_address(ray.get_runtime_context().gcs_address)
            ).store_stats.object_store_bytes_used
            for name, size in used.items():
                megabytes.setdefault(name, []).append(round(size / 1e6, 1))

    async def script(trainer: Any) -> None:
        trainer.journal.listeners.append(sample)
        await trainer.warm_start()
        await trainer.fit()

    overrides = *SMALL, f"train.steps={steps}", "train.checkpoint_every=10", "rollout.deterministic=false"
    train(load_settings(find_config("smoke"), overrides), folder / "run", script)
    return {"steps": steps, "megabytes_at_each_fifth": megabytes}


def scale(episodes: int, folder: Path) -> dict[str, Any]:
    first = train(load_settings(find_config("smoke"), [*SMALL, "train.steps=1"]), folder / "first")
    rows = list(map(json.loads, (first.inputs / "world" / "train.jsonl").read_text().splitlines()))
    result: dict[str, Any] = {}

    async def script(trainer: Any) -> None:
        ready = time.perf_counter() - start
        await trainer.fit()
        # Linux's own record of each process's peak.
        status = {
            name: Path(f"/proc/{process.pid}/status").read_text() for name, process in _processes().items()
        }
        peaks = {name: int(text.split("VmHWM:")[1].split()[0]) // 1000 for name, text in status.items()}
        seconds = {
            k: round(v, 1) for k, v in trainer.journal.folder.read_metrics()[0].items() if "seconds_" in k
        }
        result[f"{times}x"] = {"seconds_to_start": round(ready, 1), **seconds, "peak_megabytes": peaks}

    for times in (1, 10):
        with (file := folder / f"{times}.jsonl").open("w") as questions:
            for number, row in zip(range(80 * episodes * times), cycle(rows)):
                print(
                    json.dumps(row | {"id": number, "question": f"{row['question']} {number}"}),
                    file=questions,
                )
        overrides = [
            *(f"model={first.model}", f"retrieval.index={first.inputs / 'index'}", "warm_start.episodes=0"),
            *("data.world=0", f"data.train={file}", "rollout.deterministic=false", "learner.mini_batch=256"),
            *("train.steps=1", f"train.questions={episodes * times}", "protocol.max_turns=2"),
        ]
        start = time.perf_counter()
        train(load_settings(find_config("smoke"), overrides), folder / f"run-{times}", script)
    return result


def _processes() -> dict[str, psutil.Process]:
    found = {"driver": psutil.Process()}
    for process in found["driver"].children(recursive=True):
        try:
            title = " ".join(process.cmdline())
        except psutil.Error:
            continue
        names = "LearnerRank", "RolloutActor", "UtilityController", "ServeReplica"
        found |= {name: process for name in names if title.startswith(f"ray::{name}")}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=["kills", "memory", "scale"])
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, connection.connect():
        if arguments.trial == "kills":
            result = kills(4 if arguments.quick else 20, Path(folder))
        elif arguments.trial == "scale":
            result = scale(64 if arguments.quick else 512, Path(folder))
        else:
            result = memory(50 if arguments.quick else 500, Path(folder))
    print(json.dumps(result))


if __name__ == "__main__":
    main()
