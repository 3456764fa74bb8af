"""What a run keeps on disk, and whether a job may go on with it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepcontrol.console import say
from deepcontrol.runs.checkpoints import FORMAT, Checkpoints, read_versioned
from deepcontrol.runs.trajectories import as_row
from deepcontrol_core.config import as_started, differences, from_yaml, to_yaml
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replace_text
from deepcontrol_core.folders import require_durable, writing_to
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings

# Where and how fast a run goes may change between starts; what it learns from may not. These are prefixes.
MAY_CHANGE = (
    *("device", "dtype", "threads", "log."),
    *("data.train", "data.validation"),  # the training questions are compared by content instead
    *("retrieval.address", "retrieval.index"),
    *("rollout.engine", "rollout.workers", "rollout.concurrency", "rollout.gpu_memory"),
    *("rollout.deterministic", "rollout.colocate", "rollout.tensor_parallel", "rollout.sync"),
    *("control.replicas", "control.monitor"),
    *("learner.ranks", "learner.pack_tokens", "learner.recompute", "learner.offload"),
    *("train.steps", "train.checkpoint_every", "train.keep", "train.storage", "train.validate_every"),
    *("train.deadline", "train.patience", "train.stop_on_collapse"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.trajectories = self.path / "trajectories"
        self.model = self.path / "model"
        self.warm_start = self.path / "warm-start"
        self.inputs = self.path / "inputs"  # what the run made for itself: a world, an index, a tiny model
        self.marker = self.path / "run.json"

    def settings(self) -> Settings:
        if not self.marker.is_file():
            raise UserError(f"{self.path} is not a run's folder: it has no {self.marker.name}.")
        read_versioned(self.marker.read_text(), self.marker)
        return from_yaml(self.config.read_text(encoding="utf-8"), self.config)

    def checkpoints(self, settings: Settings) -> Checkpoints:
        return Checkpoints(settings.train.storage or str(self.path / "checkpoints"))

    @contextmanager
    def claim(self, settings: Settings) -> Iterator[tuple[Settings, Checkpoints]]:
        """Starts or resumes a run here, as its only writer. Yields the settings to go on with."""
        require_durable(settings.train.storage)
        if settings.train.storage and Path(settings.train.storage).resolve() == self.path:
            raise UserError("train.storage is the run's own folder. Leave it unset.")
        with writing_to(self.path, "a run", self.marker.exists()):
            checkpoints = self.checkpoints(settings)
            settings = self._same_run(settings, checkpoints)
            if not self.marker.exists():
                self.note_model(None)
            if not (self.has_learnt and self.config.exists()):
                self.save(settings)
            yield settings, checkpoints

    def save(self, settings: Settings) -> None:
        """Later commands read these, so a resumed run saves them only once they have passed every check."""
        replace_text(self.config, to_yaml(settings))

    @property
    def has_learnt(self) -> bool:
        return self.warm_start.exists() or bool(self.read_metrics())

    @property
    def model_step(self) -> int | None:
        """The step that `model` holds, if that is known."""
        return read_versioned(self.marker.read_text(), self.marker).get("model_step")

    def note_model(self, step: int | None) -> None:
        replace_text(self.marker, json.dumps({"format": FORMAT, "model_step": step}))

    def log(self, metrics: dict[str, Any], trajectories: Sequence[Trajectory]) -> None:
        self.trajectories.mkdir(exist_ok=True)
        rows = "".join(json.dumps(as_row(trajectory)) + "\n" for trajectory in trajectories)
        replace_text(self.trajectories / f"step-{metrics['step']:06d}.jsonl", rows)
        with self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # a crash may have cut the last line

    def trajectory_files(self) -> list[Path]:
        """One for each step, in order."""
        return sorted(self.trajectories.glob("step-*.jsonl"))

    def texts(self) -> dict[str, str]:
        """What each checkpoint also holds, so that a run can resume where this folder does not exist."""
        return {file.name: file.read_text(encoding="utf-8") for file in (self.config, self.metrics)}

    def rewind(self, checkpoints: Checkpoints, step: int) -> None:
        """Forgets the steps after a checkpoint, which are about to run again."""
        replace_text(self.metrics, checkpoints.text(step, self.metrics.name) if step else "")
        for file in self.trajectory_files():
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()

    def _same_run(self, settings: Settings, checkpoints: Checkpoints) -> Settings:
        saved = checkpoints.saved()
        earlier = [from_yaml(checkpoints.text(saved[-1].step, self.config.name))] if saved else []
        if self.config.exists():
            earlier.append(self.settings())
            if not saved and (before := self.checkpoints(earlier[-1])).saved():
                raise UserError(
                    f"This run's checkpoints are in {before.address}. Copy them to train.storage."
                )
        if not (earlier and (saved or self.has_learnt)):
            return settings
        given, settings = settings, as_started(settings, earlier[0])
        for key, (_, kept) in differences(given, settings).items():
            say(f"This run keeps {key}={json.dumps(kept)}, which it began with.")
        changes = (change for other in earlier for change in differences(other, settings).items())
        if changed := {key: values for key, values in changes if not key.startswith(MAY_CHANGE)}:
            named = "; ".join(f"{key} was {old!r}, is now {new!r}" for key, (old, new) in changed.items())
            raise UserError(f"{self.path} holds a run with other settings: {named}. Choose another --out.")
        return settings
