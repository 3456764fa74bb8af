"""What release 0.1.0 stored still opens. The archive is a two-step run of it, with its index."""

import json
import shutil
from pathlib import Path

from deepcontrol.evaluation.setup import digest, recipe
from deepcontrol.runs.export import export_checkpoint
from deepcontrol.runs.folder import RunFolder
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")


def test_a_run_of_the_first_release_resumes_as_it_began(ray_cluster, tmp_path):
    shutil.unpack_archive(ARCHIVE, tmp_path, filter="data")
    run = RunFolder(tmp_path / "run")
    before = run.read_metrics()
    assert recipe(run) == json.loads((tmp_path / "recipe.json").read_text()) != digest({})
    assert export_checkpoint(run.path, tmp_path / "exported", 2) == 2

    train(load_settings(tmp_path / "given.yaml", ["train.steps=3"]), run.path)
    assert run.read_metrics()[:2] == before and run.read_metrics()[2]["step"] == 3
    assert (run.settings().learner.imitation, run.settings().control.bridges) == (0, False)
    assert load_settings().learner.imitation > 0
