"""Reads the JSON Lines logs of runs and evaluations."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from deepcontrol.console import warn
from deepcontrol_core.errors import UserError

_warn_once = cache(warn)


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yields the rows that are whole, and names the first line that is not."""
    is_named = False
    try:
        with file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if (row := parse_line(line)) is not None:
                    yield row
                elif not is_named:
                    is_named = True
                    _warn_once(f"{file}, line {number}, is damaged or cut short. Only whole lines are read.")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}. Restore it from a copy.") from None


def parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None
