"""The values in JSON Lines and in JSON documents, read one at a time with their places."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables import limits

CHUNK = 1 << 20  # characters

_NOT_SPACE = re.compile(r"\S")
_LONGEST_TOKEN = 16  # An error this near the end of a chunk may only be a cut `false` or `\u00e9`.
_DECODER = json.JSONDecoder()


def line_values(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    """Yields the value on each of the numbered lines."""
    for number, line in lines:
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            value = json.loads(line)
        except json.JSONDecodeError as error:
            fix = "Put one JSON object on each line." if line.endswith("\n") else "Is the file cut short?"
            raise UserError(
                f"{place}: {line.strip()[:40]!r} is not JSON ({error.msg}: column {error.pos + 1}). {fix}"
            ) from None
        except RecursionError, ValueError:
            raise _beyond_the_parser(place) from None
        yield place, value


def document_values(path: Path, text: IO[str]) -> Iterator[tuple[str, Any]]:
    """Yields the items of a list, or indented objects one after another, as jq writes them."""
    cursor = _Cursor(path, text)
    while cursor.peek():
        if not cursor.skip("["):
            yield cursor.value()
        elif not cursor.skip("]"):
            yield cursor.value()
            while not cursor.skip("]"):
                if not cursor.skip(","):
                    raise cursor.syntax_error("Expecting ',' or ']'", cursor.at)
                yield cursor.value()


def _beyond_the_parser(place: str) -> UserError:
    return UserError(
        f"{place}: its JSON is nested too deeply, or has a number with thousands of digits. "
        "Flatten it, or put the number in quotes."
    )


class _Cursor:
    """A position in a JSON document, of which only the current record and one chunk are in memory."""

    def __init__(self, path: Path, text: IO[str]) -> None:
        self.path, self.text = path, text
        self.buffer, self.at, self.records = "", 0, 0
        self.line = self.column = 1  # of the buffer's first character

    def peek(self) -> str:
        """Moves past white space and returns the next character, which is empty at the end."""
        while not (found := _NOT_SPACE.search(self.buffer, self.at)):
            self.at = len(self.buffer)
            if not self._read_more():
                return ""
        self.at = found.start()
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self.at += 1
        return found

    def value(self) -> tuple[str, Any]:
        self.peek()
        self.records += 1
        place = f"{self.path}, record {self.records}"
        while True:
            try:
                value, self.at = _DECODER.raw_decode(self.buffer, self.at)
                return place, value
            except json.JSONDecodeError as error:
                problem, offset = error.msg, error.pos - self.at
            except RecursionError, ValueError:
                raise _beyond_the_parser(place) from None
            size = len(self.buffer) - self.at
            if cut := problem.startswith("Unterminated string") or size - offset < _LONGEST_TOKEN:
                limits.check_row_size(place, size)
            if not (cut and self._read_more()):
                raise self.syntax_error(problem, self.at + offset)

    def syntax_error(self, problem: str, at: int) -> UserError:
        line, column = self._position(at)
        return UserError(
            f"{self.path}, line {line}: not JSON ({problem}: column {column}). Look there for "
            "a comment or a stray comma, or copy the file again if it is cut short."
        )

    def _position(self, at: int) -> tuple[int, int]:
        breaks = self.buffer.count("\n", 0, at)
        return self.line + breaks, at - self.buffer.rfind("\n", 0, at) if breaks else self.column + at

    def _read_more(self) -> bool:
        """Doubles the unread part, so that parsing a long record again and again takes linear time."""
        self.line, self.column = self._position(self.at)
        self.buffer, self.at = self.buffer[self.at :], 0
        size = len(self.buffer)
        more = self.text.read(min(max(size, CHUNK), limits.MAX_ROW_CHARACTERS + 1 - size))
        self.buffer += more
        return bool(more)
