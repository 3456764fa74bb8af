"""What a run keeps on disk."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from deepcontrol.files import remove_folder, replace_text, replacing_folder
from deepcontrol.trajectories import as_row
from deepcontrol_core.config import differences, load_settings, to_yaml
from deepcontrol_core.errors import UserError
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings

FORMAT = 1
# Where and how fast a run goes may change between starts; what it learns from may not.
MAY_CHANGE = (
    "device",
    "dtype",
    "threads",
    "data.train",  # compared by content instead
    "data.validation",
    "retrieval.address",
    "retrieval.index",
    "rollout.engine",
    "rollout.workers",
    "rollout.concurrency",
    "rollout.gpu_memory",
    "control.replicas",
    "control.monitor",
    "learner.ranks",
    "learner.pack_tokens",
    "learner.recompute",
    "train.steps",
    "train.checkpoint_every",
    "train.keep",
    "train.validate_every",
    "train.deadline",
)


@dataclass(frozen=True)
class Progress:
    """With the seed, this fixes every later step's questions and modes."""

    step: int
    horizon: int  # of the annealing schedule
    questions: str  # a digest of the training questions
    format: int = FORMAT


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.trajectories = self.path / "trajectories"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.warm_start = self.path / "warm-start"
        self.inputs = self.path / "inputs"  # what the run made for itself: a world, an index, a tiny model
        self.marker = self.path / "run.json"

    def settings(self, overrides: Sequence[str] = ()) -> Settings:
        if not self.marker.is_file():
            raise UserError(f"{self.path} is not a run's folder: it has no {self.marker.name}.")
        _require_known_format(self.marker)
        return load_settings(self.config, overrides)

    @contextmanager
    def claim(self, settings: Settings) -> Iterator[None]:
        """Starts or resumes a run here, as its only writer."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.marker.exists() and any(not p.name.startswith(".") for p in self.path.iterdir()):
                raise UserError(f"{self.path} holds other files. Give --out a new or empty folder.")
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another job is writing to {self.path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        with lock:
            if self.config.exists():
                self._require_same_run(settings)
            replace_text(self.marker, json.dumps({"format": FORMAT}))
            replace_text(self.config, to_yaml(settings))
            yield

    def progress(self) -> Progress | None:
        if not (saved := self._checkpoints()):
            return None
        return Progress(**_require_known_format(saved[-1] / "progress.json"))

    def latest_shards(self) -> Iterator[np.ndarray]:
        return read_shards(self._checkpoints()[-1])

    async def checkpoint(self, progress: Progress, shards: AsyncIterator[np.ndarray], keep: int) -> None:
        with replacing_folder(self.checkpoints / f"step-{progress.step:06d}") as draft:
            (draft / "progress.json").write_text(json.dumps(asdict(progress)))
            index = 0
            async for shard in shards:
                (draft / f"state-{(index := index + 1):05d}.safetensors").write_bytes(shard.data)
        for old in self._checkpoints()[:-keep]:
            remove_folder(old)

    def log(self, metrics: dict[str, Any], trajectories: Sequence[Trajectory]) -> None:
        self.trajectories.mkdir(exist_ok=True)
        rows = "".join(json.dumps(as_row(trajectory)) + "\n" for trajectory in trajectories)
        replace_text(self.trajectories / f"step-{metrics['step']:06d}.jsonl", rows)
        with self.metrics.open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]  # a crash may have cut the last line

    def rewind(self, step: int) -> None:
        """Forgets the steps after a checkpoint, which are about to run again."""
        kept = [row for row in self.read_metrics() if row["step"] <= step]
        replace_text(self.metrics, "".join(json.dumps(row) + "\n" for row in kept))
        for file in self.trajectories.glob("step-*.jsonl"):
            if int(file.stem.removeprefix("step-")) > step:
                file.unlink()

    def _checkpoints(self) -> list[Path]:
        return sorted(self.checkpoints.glob("step-*"))

    def _require_same_run(self, settings: Settings) -> None:
        changed = {
            k: v for k, v in differences(self.settings(), settings).items() if not k.startswith(MAY_CHANGE)
        }
        if changed and (self._checkpoints() or self.warm_start.exists() or self.read_metrics()):
            named = "; ".join(f"{key} was {old!r}, is now {new!r}" for key, (old, new) in changed.items())
            raise UserError(f"{self.path} holds a run with other settings: {named}. Choose another --out.")
        if changed:
            remove_folder(self.inputs)  # the first start failed before it had learnt anything


def read_shards(folder: Path) -> Iterator[np.ndarray]:
    return (np.fromfile(file, np.uint8) for file in sorted(folder.glob("*.safetensors")))


def _require_known_format(file: Path) -> dict[str, Any]:
    content = json.loads(file.read_text())
    if content["format"] > FORMAT:
        raise UserError(
            f"{file} has format {content['format']}, from a newer DeepControl. Upgrade to read it."
        )
    return content
