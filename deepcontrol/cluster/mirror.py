"""A model in a folder of the driver's machine, for actors on machines that do not see it."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import ray
from filelock import FileLock
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from deepcontrol_core.errors import UserError
from deepcontrol_core.files import remove_folder, replacing_folder

CHUNK_BYTES = 64 * 2**20
Listing = dict[str, tuple[int, int]]  # each file's size, and when it was written


class Mirror:
    """Made by the driver, and used by its actors."""

    def __init__(self, model: str) -> None:
        self.model, self.is_folder = model, Path(model).is_dir()
        self.node = ray.get_runtime_context().get_node_id()

    def here(self) -> str:
        """The name under which this machine can load the model."""
        if not self.is_folder or self.node == ray.get_runtime_context().get_node_id():
            return self.model
        os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # an actor has nothing else to do yet
        # A folder at the same path proves nothing: it may hold the run's weights of last week.
        return self.model if _listing(self.model) == self._original() else str(self.copy())

    def copy(self) -> Path:
        """This machine's copy, which stays for at least as long as this process."""
        from huggingface_hub import cached_assets_path

        files, cache = self._original(), cached_assets_path("deepcontrol", subfolder="models")
        copy = cache / hashlib.sha256(repr((self.model, files)).encode()).hexdigest()[:16]
        with FileLock(cache / ".lock"):
            if not copy.exists():
                _remove_unused(cache)
                with replacing_folder(copy) as draft:
                    self._fetch(files, draft)
            fcntl.flock(os.open(copy, os.O_RDONLY), fcntl.LOCK_SH)
        return copy

    def _original(self) -> Listing:
        return ray.get(ray.remote(_listing).options(**self._at_source()).remote(self.model))

    def _fetch(self, files: Listing, folder: Path) -> None:
        read = ray.remote(_chunks).options(**self._at_source(), _generator_backpressure_num_objects=4)
        for reference in read.remote(self.model, files):
            name, chunk = ray.get(reference)
            with (folder / name).open("ab") as file:
                file.write(chunk)
        if not files or self._original() != files:
            raise UserError(f"{self.model} has changed since this job started. Start it again.")

    def _at_source(self) -> dict:
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=False)}


def _listing(model: str) -> Listing:
    """Subfolders are left out: transformers reads none, and some hold the weights again in another format."""
    found = {file.name: file.stat() for file in sorted(Path(model).glob("[!.]*")) if file.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def _chunks(model: str, files: Listing) -> Iterator[tuple[str, np.ndarray]]:
    for name, (size, _) in files.items():
        for start in range(0, size or 1, CHUNK_BYTES):
            yield name, np.fromfile(Path(model, name), np.uint8, min(CHUNK_BYTES, size - start), offset=start)


def _remove_unused(cache: Path) -> None:
    for copy in filter(Path.is_dir, list(cache.iterdir())):
        opened = os.open(copy, os.O_RDONLY)
        with suppress(OSError):  # a process holds it
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_folder(copy)
        os.close(opened)
