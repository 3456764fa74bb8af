"""How runs, checkpoints, models, indexes and evaluations are recognised, and known to be whole.

Each is a folder with a record: a JSON file that names its kind and its format, and lists the size and the
checksum of each file that it must hold. The record is written last, in one step.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from pydantic import BaseModel, ValidationError

from deepcontrol_core.errors import DamagedError, UserError
from deepcontrol_core.files import replace_text

FORMAT = 2  # the records of format 1 have no kind and no list of files
BLOCK_BYTES, SAMPLED_BLOCKS = 2**16, 16


class Fingerprint(TypedDict):
    bytes: int
    crc32: int


class _Envelope(BaseModel, strict=True):
    format: int
    kind: str | None = None
    files: dict[str, Fingerprint] = {}


def fingerprint(content: bytes | memoryview) -> Fingerprint:
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


@dataclass(frozen=True)
class Kind:
    """One kind of stored thing, with the methods that write and check its record."""

    name: str
    record: str  # the name of the record's file
    fields: tuple[str, ...]  # that every record of this kind has, in any format
    fix: str  # what to do about a damaged one
    sampled: bool = False  # checksums cover a spread of each large file, so that opening stays quick

    def damaged(self, place: object, problem: object) -> DamagedError:
        return DamagedError(f"The {self.name} {place} is damaged: {problem}. {self.fix}")

    def dumps(self, fields: Mapping[str, Any], files: Mapping[str, Fingerprint]) -> str:
        record = {**fields, "kind": f"deepcontrol-{self.name}", "format": FORMAT, "files": files}
        return json.dumps(record, indent=2) + "\n"

    def loads(self, content: bytes, place: object) -> dict[str, Any]:
        """Returns the record of the folder at `place`, if `content` is one of this kind."""
        foreign = f"{self.record} is cut short, or was not written by DeepControl"
        try:
            envelope = _Envelope.model_validate_json(content)
        except ValidationError:
            raise self.damaged(place, foreign) from None
        if envelope.kind != (None if envelope.format == 1 else f"deepcontrol-{self.name}"):
            raise self.damaged(place, foreign)
        if envelope.format > FORMAT:
            raise UserError(
                f"{place} has format {envelope.format}, from a newer DeepControl. Upgrade to read it."
            )
        if not (record := json.loads(content)).keys() >= set(self.fields):
            raise self.damaged(place, foreign)
        return record | {"files": envelope.files}

    def compare(self, place: object, name: str, listed: Fingerprint, size: int | None) -> None:
        """Refuses a file that is missing, or whose size is not the listed one."""
        if size is None:
            raise self.damaged(place, f"{name} is missing")
        if size != listed["bytes"]:
            raise self.damaged(place, f"{name} has {size:,} bytes instead of {listed['bytes']:,}")

    def verify(self, place: object, name: str, listed: Fingerprint, found: Fingerprint) -> None:
        """Refuses a file whose content is not the listed one."""
        if found != listed:
            raise self.damaged(place, f"{name} has changed since it was written")

    def write(self, folder: Path, fields: Mapping[str, Any], files: Iterable[Path] = ()) -> None:
        replace_text(folder / self.record, self.dumps(fields, self.inventory(folder, files)))

    def read(self, folder: Path) -> dict[str, Any]:
        """Returns the record, without looking at the files that it lists."""
        try:
            return self.loads((folder / self.record).read_bytes(), folder)
        except OSError as error:
            raise self.damaged(folder, f"cannot read {self.record} ({error.strerror})") from None

    def is_in(self, folder: Path) -> bool:
        """Whether the folder's record shows that it is one of these, and so may be written to."""
        try:
            return bool(self.read(folder))
        except DamagedError:
            return False

    def inventory(self, folder: Path, files: Iterable[Path]) -> dict[str, Fingerprint]:
        return {file.relative_to(folder).as_posix(): self._fingerprint(file) for file in sorted(files)}

    def check(self, folder: Path, files: Mapping[str, Fingerprint]) -> None:
        """Refuses the folder unless it holds each of the files unchanged."""
        for name, listed in files.items():
            try:
                file = folder / name
                self.compare(folder, name, listed, file.stat().st_size if file.is_file() else None)
                self.verify(folder, name, listed, self._fingerprint(file))
            except OSError as error:
                raise self.damaged(folder, f"cannot read {name} ({error.strerror})") from None

    def _fingerprint(self, file: Path) -> Fingerprint:
        size, checksum = file.stat().st_size, 0
        stride = max(BLOCK_BYTES, size // SAMPLED_BLOCKS * self.sampled)
        with file.open("rb") as opened:
            for start in range(0, size, stride):
                opened.seek(start)
                checksum = zlib.crc32(opened.read(BLOCK_BYTES), checksum)
        return {"bytes": size, "crc32": checksum}
