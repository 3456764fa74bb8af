"""Which files make up a corpus."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from deepcontrol_core import tables
from deepcontrol_core.tables.cells import MissingColumnError
from deepcontrol_core.tables.files import inner_name, reading
from retrieval_service.readers import documents
from retrieval_service.readers.rows import corpus_rows

logger = logging.getLogger(__name__)


class CorpusFile(NamedTuple):
    path: Path
    name: str  # begins the ids of a document's paragraphs, so it does not change when the folder moves

    @property
    def is_document(self) -> bool:
        return self.path.suffix.lower() in documents.SUFFIXES


def corpus_files(paths: Sequence[Path], *, warn: bool = True) -> list[CorpusFile]:
    """Each file once, in the order of reading."""
    real = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (links keep their names)
    for path in paths:
        with reading(path):
            path.stat()
    if not paths:
        return []
    base = os.path.commonpath([path if path.is_dir() else path.parent for path in real])
    files: dict[Path, CorpusFile] = {}
    for path in paths:
        for file in _readable(path, warn) if path.is_dir() else [path]:
            files.setdefault(file.resolve(), CorpusFile(file, Path(os.path.relpath(file, base)).as_posix()))
    return list(files.values())


def corpus_digest(paths: Sequence[Path]) -> str:
    """Of the files' names and bytes, so that it outlasts a copy or a move, and no edit."""
    digest = hashlib.sha256()
    for file in corpus_files(paths, warn=False):
        if file.path.is_file():  # a pipe can be read only once
            with reading(file.path), file.path.open("rb") as stream:
                digest.update(os.fsencode(file.name) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _readable(folder: Path, warn: bool) -> Iterator[Path]:
    left_out: Counter[str] = Counter()
    for path in _walk(folder, set()):
        if path.suffix.lower() in documents.SUFFIXES or _holds_passages(path):
            yield path
        else:
            left_out[path.name if path.suffix.lower() in tables.SUFFIXES else f"*{path.suffix}"] += 1
    if left_out and warn:
        kinds = ", ".join(kind for kind, _ in left_out.most_common(10))
        logger.warning(
            "%s: left out %d files that hold no readable passages: %s", folder, left_out.total(), kinds
        )


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    with reading(folder):
        entries = sorted(folder.iterdir(), key=_natural_order)
    for path in entries:
        if not path.name.startswith((".", "~$", "__MACOSX", "node_modules")):
            yield from _walk(path, seen) if path.is_dir() else [path]


def _natural_order(path: Path) -> tuple[list[str], str]:
    """Part 2 comes before part 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)], path.name


def _holds_passages(path: Path) -> bool:
    """Folders also hold settings and tables of figures. A damaged table, though, is an error."""
    if inner_name(path).suffix.lower() not in tables.SUFFIXES:
        return False
    if re.match(r"queries[.-]", path.name):  # BEIR's look just like its passages
        return False
    try:
        next(corpus_rows(path), None)
    except MissingColumnError:
        return False
    return True
