"""Which fields of a question or prediction file were read, and how a user names the right ones."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from deepcontrol_core.bundles import unnest
from deepcontrol_core.errors import UserError
from deepcontrol_core.tables import read_rows
from deepcontrol_core.tables.cells import MissingColumnError, Row, Rows
from deepcontrol_core.tables.paths import MISSING, column_names, follow, normal_path, paths_in, unused_paths

Role = Literal["question", "answer", "prediction"]
MOST_LISTED = 20  # fields in one message

logger = logging.getLogger(__name__)


class Fields:
    """Finds the fields of one file's rows, and tells at the end what was not read.

    `named` holds the user's dotted path for each role, or None where the field is found by its name.
    """

    def __init__(self, source: str | Path, named: dict[Role, str | None]) -> None:
        self.source, self.roles = source, tuple(named)
        self.named = {role: normal_path(path) for role, path in named.items() if path}
        self.used = set(self.named.values())
        self.unanswerable: list[str] = []  # the places of the rows that were left out
        self._shapes: dict[tuple[str, ...], Row] = {}  # one row for each set of field names

    def rows(self, paths: Iterable[Path], columns: Sequence[str]) -> Rows:
        """Yields the rows of the files. `columns` are the usual names, which mark a CSV's header."""
        named = [name for path in self.named.values() for name in column_names(path)]
        for path in paths:
            try:
                for place, row in unnest(read_rows(path, dict.fromkeys([*named, *columns]))):
                    if "unasked" not in row:
                        if len(self._shapes) < MOST_LISTED:
                            self._shapes.setdefault(tuple(row), row)
                        yield place, row
            except MissingColumnError as error:
                raise UserError(f"{error} {how_to_name(*self.roles)}") from None

    def find(self, place: str, row: Row, role: Role, usual: Sequence[str]) -> dict[str, Any]:
        """Returns the values that could play a role, by path: the named one, or else the usual ones."""
        if path := self.named.get(role):
            found = {path: value} if (value := follow(row, path)) is not MISSING else {}
        else:
            found = {
                name: value
                for name in usual
                if (name in row or name.partition(".")[0] in row)
                and name not in self.named.values()
                and (value := follow(row, name)) is not MISSING
            }
        if not found:
            listed = ", ".join(islice(filter(None, paths_in(row)), MOST_LISTED)) or "none"
            raise UserError(
                f"{place}: no {path or usual[0]!r} among its fields ({listed}). {how_to_name(role)}"
            )
        return found

    def report(self) -> None:
        """Says which rows were left out and which fields went unused."""
        if self.unanswerable:
            logger.warning(
                "%s: left out %d questions that it marks as unanswerable. The first is at %s.",
                self.source,
                len(self.unanswerable),
                self.unanswerable[0],
            )
        unused = dict.fromkeys(path for row in self._shapes.values() for path in unused_paths(row, self.used))
        if unused:
            logger.warning(
                "%s: unused fields: %s.", self.source, ", ".join(map(repr, [*unused][:MOST_LISTED]))
            )


def how_to_name(*roles: Role, example: str = "PATH") -> str:
    """Returns the sentence that ends a refusal, which shows the options and settings that name a field."""
    options = " ".join(f"--{role}-field {example}" for role in roles)
    settings = " ".join(f"data.{role}_field={example}" for role in roles)
    training = "" if "prediction" in roles else f" (for training: {settings})"
    dotted = ", where PATH is a name or a dotted path such as a.b.0" if example == "PATH" else ""
    return f"To choose the field, give {options}{training}{dotted}."


@contextmanager
def reading_field(role: Role, path: str) -> Iterator[None]:
    """Adds the field's name, and the way to choose another, to a refusal of its value."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{error} The {role} was read from {path!r}. {how_to_name(role)}") from None
