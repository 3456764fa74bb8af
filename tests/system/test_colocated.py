"""Sharing GPUs, on a cluster whose GPUs exist only in Ray's books. Shared memory stands in for CUDA IPC."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from tests.support import AFTER_WARM_START


def run_on_pretend_gpus(out):
    import torch

    from deepcontrol.shipped import find_config
    from deepcontrol.training import check
    from deepcontrol.training.run import train
    from deepcontrol_core.config import load_settings

    def on_cpu(settings, planned=check.cluster_layout):
        layout = planned(replace(settings, device="cuda", dtype="float32"))
        return replace(
            layout,
            settings=replace(layout.settings, device="cpu"),
            engine=replace(layout.engine, device="cpu"),
        )

    async def script(trainer):
        def everywhere(actors, function):
            import ray

            return ray.get([actor.__ray_call__.remote(function) for actor in actors])

        def share_by(strategy):
            everywhere(trainer.learner.actors, lambda _: torch.multiprocessing.set_sharing_strategy(strategy))

        def after_step(row):
            seen["direct"].append(trainer.sync.direct)
            if row["step"] == 1:
                import ray

                ray.kill(trainer.rollouts.workers[0], no_restart=False)
            if row["step"] == 2:
                share_by("file_descriptor")  # which unrelated processes cannot open

        groups = trainer.learner.actors, trainer.rollouts.workers
        seen["gpus"] = [everywhere(group, lambda _: os.environ["CUDA_VISIBLE_DEVICES"]) for group in groups]
        share_by("file_system")
        trainer.journal.listeners.append(after_step)
        await trainer.warm_start()
        await trainer.fit()

    check.cluster_layout, seen = on_cpu, {"direct": []}
    settings = load_settings(find_config("smoke"), ["rollout.engine=transformers", "train.steps=4"])
    seen["gaps"] = [row["logprob_gap"] for row in train(settings, out, script).read_metrics()]
    (out / "seen.json").write_text(json.dumps(seen))


def test_each_gpu_has_a_rank_and_a_worker_and_a_failed_transfer_falls_back(smoke_run, tmp_path):
    shutil.copytree(smoke_run.path, tmp_path / "run", ignore=AFTER_WARM_START)
    (tmp_path / "run" / "config.yaml").unlink()
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    result = subprocess.run(
        [sys.executable, __file__, tmp_path / "run"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    seen = json.loads((tmp_path / "run" / "seen.json").read_text())
    ranks, workers = seen["gpus"]
    assert ranks == workers and sorted(ranks) == ["0", "1"]
    assert seen["direct"] == [True, True, False, False] and "through the object store" in result.stderr
    assert max(seen["gaps"]) < 1e-4


if __name__ == "__main__":
    run_on_pretend_gpus(Path(sys.argv[1]))
