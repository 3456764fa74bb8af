"""Reads the files of a run or an evaluation, and keeps what is intact in a damaged one."""

from collections.abc import Container, Iterator
from pathlib import Path

from deepcontrol.evaluation.folder import Row
from deepcontrol.runs.lines import parse_line

TURNS = b', "turns": ['  # in a trajectory's line, the scores come before this and the bulk after it


class Reader:
    """Remembers the damaged files of one folder, by names that do not reveal where the folder is."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.damaged: set[str] = set()

    def note_damage(self, file: Path) -> None:
        self.damaged.add(file.relative_to(self.folder).as_posix())

    def rows(
        self, file: Path, at_least: int = 0, scores_only: bool = False, only: Container[int] | None = None
    ) -> Iterator[tuple[int, Row]]:
        """Yields each intact row with its line number. A file of fewer than `at_least` lines was cut.

        `scores_only` leaves out a trajectory's turns, and `only` names the lines to parse. Both save time.
        """
        number = 0
        try:
            with file.open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if only is not None and number not in only and line.endswith(b"\n"):
                        continue
                    if row := _parse(line, scores_only):
                        if only is None or number in only:
                            yield number, row
                    else:
                        self.note_damage(file)
        except OSError:
            self.note_damage(file)
        if number < at_least:
            self.note_damage(file)


def _parse(line: bytes, scores_only: bool) -> Row | None:
    if scores_only and line.endswith(b"\n") and (end := line.find(TURNS)) > 0:
        line = line[:end] + b"}"
    return parse_line(line)
