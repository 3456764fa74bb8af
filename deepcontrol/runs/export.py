"""A checkpoint's policy as a Hugging Face model."""

from dataclasses import replace
from pathlib import Path

from deepcontrol.runs.checkpoints import best_of
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.model_folder import export_model
from deepcontrol.training.inputs import TINY_MODEL
from deepcontrol_core.errors import UserError
from deepcontrol_core.records import Weights
from learner.learner import Learner, policy_tensors
from learner.ranks import Ranks
from learner.shards import to_shards


def export_checkpoint(run: Path, out: Path, step: int | None = None) -> int:
    """Writes that step's model, or else the best one's, and returns the step."""
    folder = RunFolder(run)
    settings = folder.settings()
    checkpoints = folder.checkpoints(settings)
    if not (saved := checkpoints.saved()):
        raise UserError(f"{checkpoints.address} holds no checkpoint yet.")
    step = (best_of(saved) or saved[-1]).step if step is None else step
    if step not in (steps := [progress.step for progress in saved]):
        raise UserError(f"There is no checkpoint of step {step}. Choose one of {steps}.")
    if out.exists():
        raise UserError(f"{out} exists. Give --out a new folder.")
    model = str(folder.inputs / TINY_MODEL) if settings.model == "tiny" else settings.model
    settings = replace(settings, model=model, device="cpu", dtype="float32")
    if settings.learner.lora:  # the checkpoint holds only adapters, to merge into the base
        learner = Learner(settings, Ranks())
        for shard in checkpoints.shards(step):
            learner.restore(shard)
        tensors = learner.tensors()
    else:
        tensors = policy_tensors(checkpoints.shards(step))
    export_model(Weights(step + 1, list(to_shards(tensors)), {}, [], []), settings, out)
    return step
