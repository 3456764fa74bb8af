"""Rows of JSON, JSONL, CSV, TSV and Parquet files, one at a time. A bad row is named, never skipped."""

import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.cells import MissingColumnError, Row, Rows, field_name, make_row
from deepcontrol_core.tables.delimited import delimited_rows
from deepcontrol_core.tables.files import inner_name, unpacked

JSON_LINES = {".jsonl", ".ndjson"}
DELIMITED = {".csv", ".tsv"}
SUFFIXES = {".json", ".parquet", *JSON_LINES, *DELIMITED}
# One JSON value has to be parsed whole, at several times its size in memory.
MAX_JSON_CHARACTERS = 2_000_000_000

_NOT_SPACE = re.compile(r"\S")


def read_rows(path: Path, columns: Collection[str]) -> Rows:
    """Yields each row with its place for messages. `columns` are the names that mark a CSV's header."""
    with unpacked(path) as stream:
        start = stream.read(1024)
        stream.seek(0)
        if start.startswith(b"PAR1"):
            yield from _parquet_rows(path, stream)
            return
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(
                f"{path} is an Office file or a zip archive. "
                "Save it as CSV UTF-8 (a document: as HTML or PDF), or unzip it."
            )
        if start.removeprefix(BOM_UTF8).lstrip().startswith(b"["):  # a list, which may be one endless line
            _check_json_size(path, path.stat().st_size)
        # The wrapper is kept until the archive has been checked, as dropping it closes the stream.
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        number, first = next(((n, line) for n, line in enumerate(text, 1) if line.strip()), (0, ""))
        suffix, opening = inner_name(path).suffix.lower(), first.strip()
        if opening.startswith("version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if not opening:
            return
        if suffix in DELIMITED or (suffix not in {".json", *JSON_LINES} and opening[0] not in "{["):
            yield from delimited_rows(path, chain([first], text), number, columns)
        elif opening == "{" or opening[0] == "[" or (suffix == ".json" and not opening.endswith("}")):
            yield from _json_rows(path, "\n" * (number - 1) + first + text.read(MAX_JSON_CHARACTERS))
        else:
            yield from _json_lines(str(path), enumerate(chain([first], text), number))


def _json_lines(name: str, lines: Iterator[tuple[int, str]]) -> Rows:
    for number, line in lines:
        if line.isspace():
            continue
        place = f"{name}, line {number}"
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            fix = "Put one JSON object on each line." if line.endswith("\n") else "Is the file cut short?"
            raise UserError(
                f"{place}: {line.strip()[:40]!r} is not JSON ({error.msg}: column {error.pos + 1}). {fix}"
            ) from None
        yield place, _row(place, value)


def _check_json_size(path: Path, size: int) -> None:
    if size > MAX_JSON_CHARACTERS:
        raise UserError(f"{path} is over 2 GB of JSON. Convert it to JSONL or Parquet, which are streamed.")


def _json_rows(path: Path, text: str) -> Rows:
    """A list of objects, or indented objects one after another, as jq writes them."""
    _check_json_size(path, len(text))
    end = number = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise UserError(
                f"{path}, line {error.lineno}: not JSON ({error.msg}: column {error.colno}). Look there for "
                "a comment or a stray comma, or copy the file again if it is cut short."
            ) from None
        for item in value if isinstance(value, list) else [value]:
            number += 1
            place = f"{path}, record {number}"
            yield place, _row(place, item)


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise MissingColumnError(f"{place}: expected an object with named fields, not {str(value)[:40]!r}.")
    return make_row(value)


def _parquet_rows(path: Path, stream: IO[bytes]) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in file.iter_batches(1024, use_threads=False):
            for row in batch.rename_columns([field_name(name) for name in batch.schema.names]).to_pylist():
                number += 1
                yield f"{path}, row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is damaged or cut short after {number:,} rows ({error}). Copy it again."
        ) from None
