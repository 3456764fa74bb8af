"""What a run keeps on disk, and whether a job may go on with it."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from deepcontrol.console import say
from deepcontrol.runs.checkpoints import Checkpoints
from deepcontrol.runs.first_format import missing_state
from deepcontrol.runs.lines import read_lines
from deepcontrol.runs.trajectories import as_row
from deepcontrol.runs.validations import Validations
from deepcontrol_core.config import as_started, differences, from_yaml, to_yaml
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import append_line, replace_text, writing
from deepcontrol_core.folders import require_durable, writing_to
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings
from deepcontrol_core.stored import Kind

# Where and how fast a run goes may change between starts; what it learns from may not. These are prefixes.
MAY_CHANGE = (
    *("device", "dtype", "threads", "log.", "label"),
    *("data.train", "data.validation"),  # the training questions are compared by content instead
    *("retrieval.address", "retrieval.index"),
    *("rollout.engine", "rollout.workers", "rollout.concurrency", "rollout.gpu_memory"),
    *("rollout.deterministic", "rollout.colocate", "rollout.tensor_parallel", "rollout.sync"),
    *("control.replicas", "control.monitor"),
    *("learner.ranks", "learner.pack_tokens", "learner.recompute", "learner.compile", "learner.offload"),
    *("train.steps", "train.checkpoint_every", "train.keep", "train.storage", "train.validate_every"),
    *("train.deadline", "train.patience", "train.stop_on_collapse", "train.minutes"),
    *("reward.deadline", "reward.judge_endpoint", "warm_start.teacher_endpoint", "protocol.tool_deadline"),
)
RUN = Kind("run", "run.json", (), "Restore the file from a copy; each checkpoint holds one.")
# Saved settings spell out every section. A file that was cut short would otherwise read as the defaults.
SECTIONS = {"data", "retrieval", "protocol", "rollout", "control", "reward", "learner", "train", "log"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.trajectories = self.path / "trajectories"
        self.model = self.path / "model"
        self.warm_start = self.path / "warm-start"
        self.inputs = self.path / "inputs"  # what the run made for itself: a world, an index, a tiny model
        self.marker = self.path / RUN.record

    @property
    def is_run(self) -> bool:
        """Whether the content of the folder shows that it is a run's. A run's damaged record is refused."""
        if self.marker.exists() and self._config_text():
            return bool(RUN.read(self.path))
        # A record of format 1 says no more than its number, as another program's might.
        return RUN.is_in(self.path) and RUN.read(self.path)["format"] > 1

    def settings(self) -> Settings:
        if not self.marker.is_file():
            raise UserError(f"{self.path} is not a run's folder: it has no {self.marker.name}.")
        RUN.read(self.path)
        if not (text := self._config_text()):
            raise RUN.damaged(self.path, f"{self.config.name} is missing or cut short")
        return from_yaml(text, self.config)

    def checkpoints(self, settings: Settings) -> Checkpoints:
        address = settings.train.storage or str(self.path / "checkpoints")
        return Checkpoints(address, lambda step: self._note(checkpoint_step=step))

    @contextmanager
    def claim(self, settings: Settings) -> Iterator[tuple[Settings, Checkpoints]]:
        """Starts or resumes a run here, as its only writer. Yields the settings to go on with."""
        require_durable(settings.train.storage)
        if settings.train.storage and Path(settings.train.storage).resolve() == self.path:
            raise UserError("train.storage is the run's own folder. Leave it unset.")
        with writing_to(self.path, "a run", self.is_run):
            checkpoints = self.checkpoints(settings)
            settings = self._same_run(settings, checkpoints)
            self._require_checkpoint(checkpoints)
            if not self.marker.exists():
                RUN.write(self.path, {"model_step": None, "checkpoint_step": 0})
            if not (self.has_learnt and self.config.exists()):
                self.save(settings)
            yield settings, checkpoints

    def save(self, settings: Settings) -> None:
        """Later commands read these, so a resumed run saves them only once they have passed every check."""
        replace_text(self.config, to_yaml(settings))

    @property
    def has_learnt(self) -> bool:
        return self.warm_start.exists() or (self.metrics.exists() and self.metrics.stat().st_size > 0)

    @property
    def model_step(self) -> int | None:
        """The step that `model` holds, if that is known."""
        return RUN.read(self.path).get("model_step")

    def note_model(self, step: int | None) -> None:
        self._note(model_step=step)

    def account_for_tensors(self, checkpoints: Checkpoints, settings: Settings) -> None:
        """Passes over checkpoints that lack tensors, which shows only once `settings` names a real model."""
        checkpoints.choose(lambda saved: saved[-1], partial(missing_state, settings))
        self._require_checkpoint(checkpoints)

    def keep_index(self, checkpoints: Checkpoints, index: str, identity: str) -> None:
        """Notes which index the run searches, and refuses another once the run has learnt from one."""
        saved, noted = checkpoints.saved(), RUN.read(self.path).get("index")
        if saved and saved[-1].format > 1:
            noted = json.loads(checkpoints.text(saved[-1].step, RUN.record)).get("index") or noted
        if noted and noted != identity and (saved or self.warm_start.exists()):
            raise UserError(
                f"The index {index} has changed: its corpus or its options are not those that {self.path} "
                "was trained with. Build it as it was, or choose another --out. To go on from this run's "
                "weights there, set `model` to what `deepcontrol export` writes."
            )
        self._note(index=identity)

    def log(self, metrics: dict[str, Any], trajectories: Sequence[Trajectory]) -> None:
        with writing(self.trajectories):
            self.trajectories.mkdir(exist_ok=True)
        rows = "".join(json.dumps(as_row(trajectory)) + "\n" for trajectory in trajectories)
        replace_text(self.trajectories / f"step-{metrics['step']:06d}.jsonl", rows)
        append_line(self.metrics, json.dumps(metrics))

    def read_metrics(self) -> list[dict[str, Any]]:
        return list(read_lines(self.metrics)) if self.metrics.exists() else []

    def trajectory_files(self) -> list[Path]:
        """One for each step, in order."""
        return sorted(f for f in self.trajectories.glob("*") if re.fullmatch(r"step-\d+\.jsonl", f.name))

    def texts(self) -> dict[str, str]:
        """What each checkpoint also holds, so that a run can resume where this folder does not exist."""
        files = self.config, self.metrics, self.marker
        return {file.name: file.read_text(encoding="utf-8") for file in files}

    def rewind(self, checkpoints: Checkpoints, step: int) -> None:
        """Forgets the steps after a checkpoint, which are about to run again.

        If a later checkpoint was lost, the logs of those steps are set aside instead.
        """
        metrics = checkpoints.text(step, self.metrics.name) if step else ""
        later = [f for f in self.trajectory_files() if int(f.stem.removeprefix("step-")) > step]
        reached = max([RUN.read(self.path).get("checkpoint_step", 0), *checkpoints.damaged])
        if later and reached >= int(later[0].stem.removeprefix("step-")):
            with writing(self.path):
                aside = Path(mkdtemp(prefix=f"after-step-{step:06d}-", dir=self.path))
                for file in filter(Path.exists, [self.metrics, *later]):
                    shutil.copy(file, aside)
            say(f"The last whole checkpoint is step {step}'s. The logs of later steps are kept in {aside}.")
        replace_text(self.metrics, metrics)
        for file in later:
            file.unlink()
        Validations(self.path).rewind(step)
        self._note(checkpoint_step=step)

    def _note(self, **fields: Any) -> None:
        RUN.write(self.path, RUN.read(self.path) | fields)

    def _config_text(self) -> str | None:
        """Returns the saved settings, if all of them are there."""
        text = self.config.read_text(encoding="utf-8", errors="replace") if self.config.is_file() else ""
        return text if set(re.findall(r"^(\w+):", text, re.MULTILINE)) >= SECTIONS else None

    def _require_checkpoint(self, checkpoints: Checkpoints) -> None:
        """Refuses to start over in a run that has lost its checkpoints, since that would erase its logs."""
        if checkpoints.saved():
            return
        steps = len(self.read_metrics())
        is_lost = bool(checkpoints.damaged)
        if steps or self.trajectory_files() or self.model.exists():
            record, earlier = RUN.read(self.path), self.settings()
            if "checkpoint_step" in record:
                is_lost |= record["checkpoint_step"] > 0
            else:
                was_due = steps > earlier.train.checkpoint_every or self.model.exists()
                is_lost |= was_due or not self.checkpoints(earlier).is_claimed
        if is_lost:
            raise UserError(
                f"{self.path} has been trained, but {checkpoints.address} holds no whole checkpoint of it. "
                "Put the checkpoints back, or set train.storage to where they are. "
                "To start over, choose another --out."
            )

    def _same_run(self, settings: Settings, checkpoints: Checkpoints) -> Settings:
        saved = checkpoints.choose(lambda saved: saved[-1], lambda tensors: [])
        earlier = [from_yaml(checkpoints.text(saved.step, self.config.name))] if saved else []
        if self.config.exists():
            earlier.append(self.settings())
            before = self.checkpoints(earlier[-1])
            if not saved and before.address != checkpoints.address and before.saved():
                raise UserError(
                    f"This run's checkpoints are in {before.address}. Copy them to train.storage."
                )
        if not (earlier and (saved or self.has_learnt)):
            return settings
        given, settings = settings, as_started(settings, earlier[0])
        for key, (_, kept) in differences(given, settings).items():
            say(f"This run keeps {key}={json.dumps(kept)}, which it began with.")
        changes = (change for other in earlier for change in differences(other, settings).items())
        # These two have no say over a ready index, which is compared by its content instead.
        free = (
            (*MAY_CHANGE, "retrieval.retriever", "retrieval.encoder")
            if settings.retrieval.index
            else MAY_CHANGE
        )
        if changed := {key: values for key, values in changes if not key.startswith(free)}:
            named = "; ".join(f"{key} was {old!r}, is now {new!r}" for key, (old, new) in changed.items())
            raise UserError(f"{self.path} holds a run with other settings: {named}. Choose another --out.")
        return settings
