"""Which files make up a corpus."""

import hashlib
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from deepcontrol_core import tables
from deepcontrol_core.tables.cells import MissingColumnError
from deepcontrol_core.tables.files import inner_name, reading
from retrieval_service.readers.documents import format_of
from retrieval_service.readers.rows import BY_NAME, CorpusFields, corpus_rows

logger = logging.getLogger(__name__)

_PASSED_OVER = ".", "~$", "__MACOSX", "node_modules"
_MARKERS = "run.json", "evaluation.json", "index.json", "deepcontrol.json"
_GENERATED = {"_sources": "searchindex.js", "_build": "conf.py"}  # each with the file that stands beside it


class CorpusFile(NamedTuple):
    path: Path
    name: str  # begins the ids of a document's paragraphs, so it does not change when the folder moves


def corpus_files(paths: Sequence[Path], fields: CorpusFields, *, warn: bool = True) -> list[CorpusFile]:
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
        for file in _readable(path, fields, warn) if path.is_dir() else [path]:
            name = _printable(Path(os.path.relpath(file, base)).as_posix())
            files.setdefault(file.resolve(), CorpusFile(file, name))
    return list(files.values())


def corpus_digest(paths: Sequence[Path], fields: CorpusFields = BY_NAME) -> str:
    """Of the files' names and bytes, so that it outlasts a copy or a move, and no edit."""
    digest = hashlib.sha256()
    for file in corpus_files(paths, fields, warn=False):
        if file.path.is_file():  # a pipe can be read only once
            with reading(file.path), file.path.open("rb") as stream:
                digest.update(os.fsencode(file.name) + hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _printable(name: str) -> str:
    r"""Spells out the bytes of a file's name that are not UTF-8, as in `caf\xe9.md`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _readable(folder: Path, fields: CorpusFields, warn: bool) -> Iterator[Path]:
    """Yields the documents and tables of passages in a folder, and then says what it left out."""
    left_out: defaultdict[str, Counter[str]] = defaultdict(Counter)
    seen: set[Path] = set()
    waiting = [folder]
    while waiting:
        path = waiting.pop()
        if path is not folder and (reason := _why_left_out(path)):
            left_out[reason][str(path.relative_to(folder))] += 1
        elif path.is_dir():
            if (real := path.resolve()) not in seen:
                seen.add(real)
                with reading(path):
                    entries = [entry for entry in path.iterdir() if not entry.name.startswith(_PASSED_OVER)]
                waiting += sorted(entries, key=_natural_order, reverse=True)
        elif format_of(path) or _holds_passages(path, fields):
            yield path
        else:
            kind = path.name if path.suffix.lower() in tables.SUFFIXES else f"*{path.suffix}"
            left_out["files that hold no readable passages"][kind] += 1
    for reason, names in left_out.items() if warn else ():
        listed = _printable(", ".join(name for name, _ in names.most_common(10)))
        logger.warning("%s: left out %d %s: %s", folder, names.total(), reason, listed)


def _why_left_out(path: Path) -> str | None:
    if not (path.is_file() or path.is_dir()):
        return "pipes, devices or links that lead nowhere"
    if _is_output(path) if path.is_dir() else _is_report(path):
        return "folders or reports that DeepControl wrote"
    if path.name in _GENERATED and (path.parent / _GENERATED[path.name]).is_file():
        return "folders that repeat a Sphinx site's pages"
    return None


def _is_report(path: Path) -> bool:
    if path.suffix != ".html":
        return False
    with reading(path), path.open("rb") as file:
        return b'<meta name="generator" content="DeepControl report">' in file.read(4096)


def _is_output(folder: Path) -> bool:
    """Says whether it holds a run, an evaluation, an index or a model. Each marks itself with a format."""
    for marker in (folder / name for name in _MARKERS):
        with suppress(OSError, ValueError, RecursionError):
            if marker.is_file() and marker.stat().st_size < 2**24:
                fields = json.loads(marker.read_bytes())
                if isinstance(fields, dict) and isinstance(fields.get("format"), int):
                    return True
    return False


def _natural_order(path: Path) -> tuple[list[str], str]:
    """Part 2 comes before part 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)], path.name


def _holds_passages(path: Path, fields: CorpusFields) -> bool:
    """Folders also hold settings and tables of figures. A damaged table, though, is an error."""
    if inner_name(path).suffix.lower() not in tables.SUFFIXES:
        return False
    if re.match(r"queries[.-]", path.name):  # BEIR's look just like its passages
        return False
    try:
        next(corpus_rows(path, fields), None)
    except MissingColumnError:
        return False
    return True
