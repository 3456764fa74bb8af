"""A checkpoint's policy as a Hugging Face model."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from deepcontrol.runs.checkpoints import Checkpoints, Progress, best_of
from deepcontrol.runs.first_format import missing_state
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.model_folder import check_model, export_model
from deepcontrol.training.inputs import TINY_MODEL
from deepcontrol_core.errors import UserError
from deepcontrol_core.records import Weights
from deepcontrol_core.settings import Settings
from learner.learner import Learner, policy_tensors
from learner.ranks import Ranks
from learner.shards import to_shards


def export_checkpoint(run: Path, out: Path, step: int | None = None) -> int:
    """Writes that step's model, or else the best one's, and returns the step."""
    folder = RunFolder(run)
    settings = folder.settings()
    checkpoints = folder.checkpoints(settings)
    if out.exists():
        raise UserError(f"{out} exists. Give --out a new folder.")
    model = str(folder.inputs / TINY_MODEL) if settings.model == "tiny" else settings.model
    settings = replace(settings, model=model, device="cpu", dtype="float32")
    step = _whole_step(checkpoints, step, settings)
    if settings.learner.lora:  # the checkpoint holds only adapters, to merge into the base
        check_model(Path(model))
        learner = Learner(settings, Ranks())
        for shard in checkpoints.shards(step):
            learner.restore(shard)
        tensors = learner.tensors()
    else:
        tensors = policy_tensors(checkpoints.shards(step))
    export_model(Weights(step + 1, list(to_shards(tensors)), {}, [], []), settings, out)
    return step


def _whole_step(checkpoints: Checkpoints, step: int | None, settings: Settings) -> int:
    def pick(saved: list[Progress]) -> Progress | None:
        if step is None:
            return best_of(saved) or saved[-1]
        return next((progress for progress in saved if progress.step == step), None)

    if chosen := checkpoints.choose(pick, partial(missing_state, settings)):
        return chosen.step
    if not (steps := [progress.step for progress in checkpoints.saved()]):
        raise UserError(f"{checkpoints.address} holds no whole checkpoint. Train further, or restore one.")
    raise UserError(f"There is no whole checkpoint of step {step}. Choose one of {steps}.")
