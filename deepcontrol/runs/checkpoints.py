"""Checkpoints, on a local disk or in an object store. One exists only once its progress file does."""

import asyncio
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import ArrowException
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem, copy_files
from pydantic import TypeAdapter, ValidationError

from deepcontrol.agent.card import MODEL
from deepcontrol.console import warn
from deepcontrol.runs.model_folder import WEIGHTS
from deepcontrol.runs.tensor_files import tensor_names
from deepcontrol_core.errors import DamagedError, TrainingError, UserError
from deepcontrol_core.files import flush
from deepcontrol_core.stored import FORMAT, Fingerprint, Kind, fingerprint

PROGRESS, OWNER = "progress.json", "deepcontrol-owner"
CHECKPOINT = Kind(
    "checkpoint", PROGRESS, ("step", "horizon", "questions"), "Restore it from a copy, or delete it."
)
STEP, SHARD = r"step-\d{6,}", r"state-\d+\.safetensors"

# From the names of a checkpoint's tensors to those that it should also hold.
MissingTensors = Callable[[set[str]], list[str]]


@dataclass(frozen=True)
class Progress:
    """With the seed, this fixes every later step's questions and modes."""

    step: int
    horizon: int  # of the annealing schedule
    questions: str  # a digest of the training questions
    score: float | None = None  # validation EM; in a run with no validation, recent reward
    seconds: float = 0.0  # spent on training so far
    format: int = FORMAT


def best_of(saved: list[Progress]) -> Progress | None:
    scored = [progress for progress in saved if progress.score is not None]
    return max(scored, key=lambda progress: (progress.score, progress.step), default=None)


class Checkpoints:
    """A run's checkpoints. A damaged one is named once, and is then neither offered nor rotated out."""

    def __init__(self, address: str, on_save: Callable[[int], None] = lambda step: None) -> None:
        self.address, self._on_save = address, on_save
        with self._explained(UserError, "Cannot open"):
            self.fs, self.root = FileSystem.from_uri(address if "://" in address else Path(address).resolve())
        self._owner = secrets.token_hex(8)
        self.damaged: dict[int, DamagedError] = {}  # by step
        self._sound: set[Progress] = set()  # those whose checksums have been verified

    def saved(self) -> list[Progress]:
        """Returns those whose files are all there at their full sizes, oldest first."""
        found = []
        with self._explained(UserError, "Cannot read"):
            for step in self._steps():
                if step not in self.damaged and self._list(self._folder(step), PROGRESS):
                    with self._noting_damage(step):
                        found.append(self._inspect(step))
        return found

    def choose(
        self, pick: Callable[[list[Progress]], Progress | None], missing: MissingTensors
    ) -> Progress | None:
        """Returns the checkpoint that `pick` takes from those that are whole, having read all of it."""
        while (saved := self.saved()) and (progress := pick(saved)):
            with self._explained(UserError, "Cannot read"), self._noting_damage(progress.step):
                for name in self._record(progress.step)["files"] if progress not in self._sound else ():
                    self._verified(progress.step, name)
                self._sound.add(progress)
                if progress.format == 1 and (absent := missing(self._tensors(progress.step))):
                    problem = f"it lacks {len(absent):,} tensors, such as {absent[0]}"
                    raise CHECKPOINT.damaged(self._folder(progress.step), problem)
                return progress
        return None

    def text(self, step: int, name: str) -> str:
        return self._verified(step, name).decode()

    def shards(self, step: int) -> Iterator[np.ndarray]:
        for name in sorted(self._record(step)["files"]) or self._list(self._folder(step), SHARD):
            if re.fullmatch(SHARD, name):
                yield np.frombuffer(self._verified(step, name), np.uint8)

    @property
    def is_claimed(self) -> bool:
        """Whether a job has ever started with this place."""
        with self._explained(UserError, "Cannot read"):
            return bool(self._list(self.root, OWNER))

    def claim(self) -> None:
        """An object store has no locks, so the latest job to start wins, and an earlier one stops."""
        with self._explained(UserError, "Cannot write to"):
            # Old checkpoints and models get deleted from here, so it must hold nothing of anyone else's.
            if self._list(self.root) and not (self.is_claimed or self.saved()):
                raise UserError(f"{self.address} holds other files. Set train.storage to a new place.")
            self.fs.create_dir(self.root)
            self._write(f"{self.root}/{OWNER}", self._owner.encode())

    def require_room(self, size: float, count: int) -> None:
        """For `count` checkpoints of `size` bytes, those that are there included. Object stores have it."""
        if isinstance(self.fs, LocalFileSystem):
            needed, free = size * (count - len(self.saved())), shutil.disk_usage(self.root).free
            if needed > free:
                raise UserError(
                    f"The checkpoints need {needed / 1e9:,.0f} GB more in {self.address}, which has "
                    f"{free / 1e9:,.0f} GB free. Lower train.keep, or set train.storage to a larger place."
                )

    async def save(
        self, progress: Progress, texts: Mapping[str, str], shards: AsyncIterator[np.ndarray], keep: int
    ) -> None:
        step, folder = progress.step, self._folder(progress.step)
        with self._explained(TrainingError, f"Earlier checkpoints are intact, but step {step} failed in"):
            self._require_ownership()
            self._remove(step, texts)  # what a crash left of this step, or a damaged checkpoint of it
            try:
                self.fs.create_dir(folder)
                files = {name: self._write(f"{folder}/{name}", text.encode()) for name, text in texts.items()}
                async for shard in shards:
                    name = f"state-{len(files) - len(texts) + 1:05d}.safetensors"
                    files[name] = await asyncio.to_thread(self._write, f"{folder}/{name}", shard.data)
                record = CHECKPOINT.dumps(asdict(progress), files)
                self._write(f"{folder}/{PROGRESS}.partial", record.encode())
            except OSError:
                self._remove(step, texts)  # gives a full disk its space back
                raise
            self._require_ownership()
            self.fs.move(f"{folder}/{PROGRESS}.partial", f"{folder}/{PROGRESS}")
            self._flush(folder, self.root)
            self.damaged.pop(step, None)
            saved = self.saved()
            kept = {p.step for p in [*saved[-keep:], best_of(saved)] if p}
            for old in set(self._steps()) - kept - self.damaged.keys():
                await asyncio.to_thread(self._remove, old, texts)
        self._on_save(step)

    def upload(self, model: Path) -> None:
        """Copies an exported model's own files, in place of those of an earlier copy."""
        target = f"{self.root}/{model.name}"
        with self._explained(TrainingError, f"Cannot copy {model} to"):
            self.fs.create_dir(target)
            # The record goes first, so that half a copy is refused as a damaged model.
            self._write(f"{target}/{MODEL.record}", (model / MODEL.record).read_bytes())
            for name in self._list(target, WEIGHTS):
                self.fs.delete_file(f"{target}/{name}")
            for name in ("README.md", *MODEL.read(model)["files"]):
                copy_files(str(model / name), f"{target}/{name}", destination_filesystem=self.fs)

    def _inspect(self, step: int) -> Progress:
        folder, record = self._folder(step), self._record(step)
        try:
            progress = TypeAdapter(Progress).validate_python(record)
        except ValidationError as error:
            raise CHECKPOINT.damaged(folder, f"{PROGRESS} has a bad {error.errors()[0]['loc'][0]}") from None
        if progress.step != step:
            raise CHECKPOINT.damaged(folder, f"{PROGRESS} is that of step {progress.step}")
        sizes = {name: info.size for name, info in self._list(folder).items()}
        for name, listed in record["files"].items():
            CHECKPOINT.compare(folder, name, listed, sizes.get(name))
        if progress.format == 1:  # it lists no files, so each must speak for itself
            for name in ("config.yaml", "metrics.jsonl", "state-00001.safetensors"):
                if name not in sizes:
                    raise CHECKPOINT.damaged(folder, f"{name} is missing")
            if self._read(f"{folder}/metrics.jsonl").count(b"\n") < step:
                raise CHECKPOINT.damaged(folder, "metrics.jsonl is cut short")
            self._tensors(step)
        return progress

    def _tensors(self, step: int) -> set[str]:
        folder, names = self._folder(step), set[str]()
        for name, info in self._list(folder, SHARD).items():
            with self.fs.open_input_file(info.path) as file:
                if (found := tensor_names(file, info.size)) is None:
                    raise CHECKPOINT.damaged(folder, f"{name} is cut short")
            names |= found
        return names

    def _record(self, step: int) -> dict[str, Any]:
        return CHECKPOINT.loads(self._read(f"{self._folder(step)}/{PROGRESS}"), self._folder(step))

    def _verified(self, step: int, name: str) -> bytes:
        with self._explained(UserError, "Cannot read"):
            content = self._read(f"{self._folder(step)}/{name}")
            if listed := self._record(step)["files"].get(name):
                CHECKPOINT.verify(self._folder(step), name, listed, fingerprint(content))
        return content

    @contextmanager
    def _noting_damage(self, step: int) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            self.damaged[step] = error
            warn(str(error))

    def _require_ownership(self) -> None:
        if self._read(f"{self.root}/{OWNER}").decode() != self._owner:
            raise TrainingError(f"Another job has taken over {self.address}, so this one stops.")

    def _folder(self, step: int) -> str:
        return f"{self.root}/step-{step:06d}"

    def _steps(self) -> list[int]:
        folders = (name for name, info in self._list(self.root, STEP).items() if info.type != FileType.File)
        return sorted(int(name.removeprefix("step-")) for name in folders)

    def _list(self, folder: str, pattern: str = ".*") -> dict[str, FileInfo]:
        infos = self.fs.get_file_info(FileSelector(folder, allow_not_found=True))
        ordered = sorted(infos, key=lambda info: info.base_name)
        return {info.base_name: info for info in ordered if re.fullmatch(pattern, info.base_name)}

    def _read(self, file: str) -> bytes:
        with self.fs.open_input_stream(file) as stream:
            return stream.read()

    def _write(self, file: str, content: bytes | memoryview) -> Fingerprint:
        with self.fs.open_output_stream(file) as stream:
            stream.write(content)
        self._flush(file)
        return fingerprint(content)

    def _flush(self, *paths: str) -> None:
        for path in paths if isinstance(self.fs, LocalFileSystem) else ():
            flush(Path(path))

    def _remove(self, step: int, texts: Collection[str]) -> None:
        """Deletes a checkpoint's own files, and its folder unless someone has put others there."""
        folder = self._folder(step)
        ours = "|".join([SHARD, *map(re.escape, [PROGRESS, f"{PROGRESS}.partial", *texts])])
        # The progress file goes first, so that half a checkpoint is none.
        for name in sorted(self._list(folder, ours), key=lambda name: name != PROGRESS):
            self.fs.delete_file(f"{folder}/{name}")
        if not self._list(folder):
            with suppress(FileNotFoundError):
                self.fs.delete_dir(folder)

    @contextmanager
    def _explained(self, kind: type[Exception], lead: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            raise kind(f"{lead} {self.address}: {error}") from None
