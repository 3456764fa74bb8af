"""Checkpoints, on a local disk or in an object store. One exists only once its progress file does."""

import asyncio
import json
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import ArrowException
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem, copy_files

from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.files import flush

FORMAT = 1  # of run folders and checkpoints
PROGRESS, OWNER = "progress.json", "deepcontrol-owner"
STEP, SHARD = r"step-\d{6,}", r"state-\d+\.safetensors"


@dataclass(frozen=True)
class Progress:
    """With the seed, this fixes every later step's questions and modes."""

    step: int
    horizon: int  # of the annealing schedule
    questions: str  # a digest of the training questions
    score: float | None = None  # validation EM; in a run with no validation, recent reward
    seconds: float = 0.0  # spent on training so far
    format: int = FORMAT


def read_versioned(text: str, place: object) -> dict[str, Any]:
    content = json.loads(text)
    if content["format"] > FORMAT:
        raise UserError(
            f"{place} has format {content['format']}, from a newer DeepControl. Upgrade to read it."
        )
    return content


def best_of(saved: list[Progress]) -> Progress | None:
    scored = [progress for progress in saved if progress.score is not None]
    return max(scored, key=lambda progress: (progress.score, progress.step), default=None)


class Checkpoints:
    def __init__(self, address: str) -> None:
        self.address = address
        with self._explained(UserError, "Cannot open"):
            self.fs, self.root = FileSystem.from_uri(address if "://" in address else Path(address).resolve())
        self._owner = secrets.token_hex(8)

    def saved(self) -> list[Progress]:
        """Oldest first."""
        with self._explained(UserError, "Cannot read"):
            files = [f"{folder}/{PROGRESS}" for folder in self._list(self.root, STEP)]
            present = [info.path for info in self.fs.get_file_info(files) if info.type == FileType.File]
            return [Progress(**read_versioned(self._read(file).decode(), file)) for file in present]

    def text(self, step: int, name: str) -> str:
        return self._read(f"{self._folder(step)}/{name}").decode()

    def shards(self, step: int) -> Iterator[np.ndarray]:
        return (np.frombuffer(self._read(file), np.uint8) for file in self._list(self._folder(step), SHARD))

    def claim(self) -> None:
        """An object store has no locks, so the latest job to start wins, and an earlier one stops."""
        with self._explained(UserError, "Cannot write to"):
            # Old checkpoints and models get deleted from here, so it must hold nothing of anyone else's.
            if self._list(self.root, ".*") and not self._list(self.root, OWNER):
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
        folder = self._folder(progress.step)
        with self._explained(
            TrainingError, f"Earlier checkpoints are intact, but step {progress.step} failed in"
        ):
            self._require_ownership()
            self._remove(folder)  # what a crash left of this step
            try:
                self.fs.create_dir(folder)
                for name, text in texts.items():
                    self._write(f"{folder}/{name}", text.encode())
                index = 0
                async for shard in shards:
                    index += 1
                    await asyncio.to_thread(
                        self._write, f"{folder}/state-{index:05d}.safetensors", shard.data
                    )
                self._write(f"{folder}/{PROGRESS}.partial", json.dumps(asdict(progress)).encode())
            except OSError:
                self._remove(folder)  # gives a full disk its space back
                raise
            self._require_ownership()
            self.fs.move(f"{folder}/{PROGRESS}.partial", f"{folder}/{PROGRESS}")
            saved = self.saved()
            kept = {self._folder(p.step) for p in [*saved[-keep:], best_of(saved)] if p}
            for old in set(self._list(self.root, STEP)) - kept:
                await asyncio.to_thread(self._remove, old)

    def upload(self, folder: Path) -> None:
        with self._explained(TrainingError, f"Cannot copy {folder} to"):
            self._remove(target := f"{self.root}/{folder.name}")
            self.fs.create_dir(target)
            copy_files(str(folder), target, destination_filesystem=self.fs)

    def _require_ownership(self) -> None:
        if self._read(f"{self.root}/{OWNER}").decode() != self._owner:
            raise TrainingError(f"Another job has taken over {self.address}, so this one stops.")

    def _folder(self, step: int) -> str:
        return f"{self.root}/step-{step:06d}"

    def _list(self, folder: str, pattern: str) -> list[str]:
        infos = self.fs.get_file_info(FileSelector(folder, allow_not_found=True))
        return sorted(info.path for info in infos if re.fullmatch(pattern, info.base_name))

    def _read(self, file: str) -> bytes:
        with self.fs.open_input_stream(file) as stream:
            return stream.read()

    def _write(self, file: str, content: bytes | memoryview) -> None:
        with self.fs.open_output_stream(file) as stream:
            stream.write(content)
        if isinstance(self.fs, LocalFileSystem):
            flush(Path(file))

    def _remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.delete_file(f"{folder}/{PROGRESS}")  # first, so that half a checkpoint is none
        with suppress(FileNotFoundError):
            self.fs.delete_dir(folder)

    @contextmanager
    def _explained(self, kind: type[Exception], lead: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ArrowException) as error:
            raise kind(f"{lead} {self.address}: {error}") from None
