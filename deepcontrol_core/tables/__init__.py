"""Rows of JSON, JSONL, CSV, TSV and Parquet files, one at a time. A bad row is named, never skipped."""

import io
from codecs import BOM_UTF8
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import IO

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.cells import MissingColumnError, Rows, field_name, make_row, refuse_repeated
from deepcontrol_core.tables.delimited import delimited_rows
from deepcontrol_core.tables.files import inner_name, unpacked
from deepcontrol_core.tables.json_values import document_values, line_values
from deepcontrol_core.tables.limits import bounded_lines, check_row_size

JSON_LINES = {".jsonl", ".ndjson"}
DELIMITED = {".csv", ".tsv"}
SUFFIXES = {".json", ".parquet", *JSON_LINES, *DELIMITED}


def read_rows(path: Path, columns: Collection[str]) -> Rows:
    """Yields each row with its place for messages. `columns` are the names that mark a CSV's header."""
    with unpacked(path) as stream:
        start = stream.read(1024)
        stream.seek(0)
        if start.startswith(b"PAR1"):
            yield from _parquet_rows(path, stream, columns)
            return
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(
                f"{path} is an Office file or a zip archive. "
                "Save it as CSV UTF-8 (a document: as HTML or PDF), or unzip it."
            )
        # The wrapper is kept until the archive has been checked, as dropping it closes the stream.
        text = io.TextIOWrapper(stream, encoding="utf-8-sig")
        yield from _text_rows(path, text, start.removeprefix(BOM_UTF8).lstrip().startswith(b"["), columns)


def _text_rows(path: Path, text: IO[str], is_list: bool, columns: Collection[str]) -> Rows:
    suffix, lines = inner_name(path).suffix.lower(), bounded_lines(path, text)
    if is_list and suffix not in DELIMITED:  # A list may be one endless line, so no line is read first.
        values = document_values(path, text)
    else:
        number, first = next(((n, line) for n, line in enumerate(lines, 1) if line.strip()), (0, ""))
        if not (opening := first.strip()):
            return
        if opening.startswith("version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        if suffix in DELIMITED or (suffix not in {".json", *JSON_LINES} and opening[0] not in "{["):
            yield from delimited_rows(path, chain([first], lines), number, columns)
            return
        if opening == "{" or opening[0] == "[" or (suffix == ".json" and not opening.endswith("}")):
            text.seek(0)
            values = document_values(path, text)
        else:
            values = line_values(path, enumerate(chain([first], lines), number))
    for place, value in values:
        if not isinstance(value, dict):
            raise MissingColumnError(
                f"{place}: expected an object with named fields, not {str(value)[:40]!r}."
            )
        if len(row := make_row(value)) < len(value):
            refuse_repeated(place, [field_name(name) for name in value], columns)
        yield place, row


def _parquet_rows(path: Path, stream: IO[bytes], columns: Collection[str]) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        names = [field_name(name) for name in file.schema_arrow.names]
        refuse_repeated(str(path), names, columns)
        # Parquet tells only the size of a group of rows before it is unpacked, so their mean is checked.
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            check_row_size(f"{path}, row group {index + 1}", group.total_byte_size / max(group.num_rows, 1))
        for batch in file.iter_batches(1024, use_threads=False):
            for row in batch.rename_columns(names).to_pylist():
                number += 1
                yield f"{path}, row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} is damaged or cut short after {number:,} rows ({error}). Copy it again."
        ) from None
