"""CSV and TSV as spreadsheets save them: any usual separator, notes above the header, empty rows."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.cells import MissingColumnError, Rows, field_name, refuse_repeated
from deepcontrol_core.tables.limits import MAX_ROW_CHARACTERS, check_row_size

SEPARATORS = ",\t;|"
HEADER_WITHIN = 20  # lines
LONGEST_HEADER = 1_000_000  # characters

csv.field_size_limit(MAX_ROW_CHARACTERS)


def delimited_rows(path: Path, lines: Iterator[str], first: int, columns: Collection[str]) -> Rows:
    """`lines` starts at line number `first`. The header is the early line with the most of `columns`."""
    head = list(islice(lines, HEADER_WITHIN))
    candidates = (
        (at, separator, _names(line, separator)) for at, line in enumerate(head) for separator in SEPARATORS
    )
    at, separator, names = max(candidates, key=lambda candidate: len({*candidate[2]} & {*columns}))
    if not any(name in columns for name in names):
        raise MissingColumnError(
            f"{path}, line {first}: {head[0].strip()[:60]!r} is not a header that names a known column. "
            f"Put one in the first {HEADER_WITHIN} lines, with names from: {', '.join([*columns][:16])}."
        )
    refuse_repeated(f"{path}, line {first + at}", names, columns)
    for place, cells in _records(str(path), chain(head[at + 1 :], lines), first + at + 1, separator):
        if not any(map(str.strip, cells)):
            continue
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{place}: {len(cells)} cells under a header of {len(names)}. "
                f"Put a cell that holds {separator!r} in double quotes."
            )
        if len(cells) < len(names):  # so that a message about a missing field shows why it is missing
            place += f", which has {len(cells)} of {len(names)} cells"
        # Joined files repeat their header, with their byte-order mark.
        if any(field_name(cell[:200].strip('\ufeff"')) != n for cell, n in zip(cells, names, strict=False)):
            yield place, dict(zip(names, cells, strict=False))


def _names(line: str, separator: str) -> list[str]:
    cells = next(_reader([line], separator, strict=False), []) if len(line) <= LONGEST_HEADER else []
    return [field_name(cell) for cell in cells]


def _reader(lines: Collection[str] | Iterator[str], separator: str, strict: bool) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _records(name: str, lines: Iterator[str], number: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    latest, taken, size = "", 0, 0  # the last line, and the lines and characters of the current row

    def tracked() -> Iterator[str]:
        nonlocal latest, taken, size
        for line in lines:
            latest, taken, size = line, taken + 1, size + len(line)
            if taken > 1:
                check_row_size(place + ", where a quoted cell may be left open", size)
            yield line

    reader = _reader(tracked(), separator, strict=True)
    while True:
        place = f"{name}, line {number}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if separator != "\t" or taken > 1 or latest.count('"') % 2:
                raise UserError(
                    f"{place}: a quoted cell does not end properly ({error}). "
                    'Close it, and write a quote inside it twice ("").'
                ) from None
            # Many TSV files are not quoted at all, and a cell may still begin with a quotation.
            cells = latest.rstrip("\n").split("\t")
        yield place, cells
        number, taken, size = number + taken, 0, 0
