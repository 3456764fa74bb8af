"""The size limit of one row, which bounds the memory that reading a table of any length takes."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO

from deepcontrol_core.errors import UserError

# A row may hold a whole book, and SQuAD's training set is one JSON object of 42 million characters.
MAX_ROW_CHARACTERS = 100_000_000


def check_row_size(place: str, size: float) -> None:
    if size > MAX_ROW_CHARACTERS:
        raise UserError(
            f"{place}: one row is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
            "Split it into smaller rows, such as one JSON object on each line."
        )


def bounded_lines(path: Path, text: IO[str]) -> Iterator[str]:
    """Yields the lines of a file, and refuses one that is too long without reading it to its end."""
    for number in count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            check_row_size(f"{path}, line {number}", len(line))
        yield line
