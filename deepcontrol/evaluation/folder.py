"""What an evaluation keeps on disk."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepcontrol.runs.lines import parse_line, read_lines
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import append_line, replace_text, writing
from deepcontrol_core.folders import writing_to
from deepcontrol_core.stored import Kind

IN_RUN = "evaluations"
Row = dict[str, Any]
AGAIN = "Run the same `deepcontrol evaluate` command again."
# The first record is written as an evaluation starts, and the second when it is finished.
STARTED = Kind("evaluation", "evaluation.json", ("setup", "engines"), "Give `evaluate` another --out.")
FINISHED = Kind("evaluation", "results.json", ("setup", "engines", "failed"), AGAIN, sampled=True)


class Evaluation:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.marker = self.path / STARTED.record
        self.trajectories = self.path / "trajectories.jsonl"  # as they finished; `group` numbers the question
        self.predictions = self.path / "predictions.jsonl"  # a short row for each, in the questions' order
        self.summary = self.path / FINISHED.record

    @property
    def results(self) -> dict[str, Any]:
        if not self.summary.is_file():
            raise UserError(f"{self.path} is unfinished. {AGAIN}")
        results = FINISHED.read(self.path)
        FINISHED.check(self.path, results.pop("files"))
        if results["format"] == 1:  # it lists no files, but says how many questions were answered
            answered = results["setup"]["questions"]["count"] - len(results["failed"])
            if (count := sum(1 for _ in read_lines(self.predictions))) != answered:
                raise FINISHED.damaged(self.path, f"{self.predictions.name} has {count} of {answered} rows")
        return results

    @contextmanager
    def claim(self, setup: dict[str, Any]) -> Iterator[None]:
        """Starts or resumes an evaluation here, as its only writer."""
        with writing_to(self.path, "an evaluation", STARTED.is_in(self.path)):
            if self.summary.exists() or (self.trajectories.exists() and self.trajectories.stat().st_size):
                self._require_same(setup)
            else:
                STARTED.write(self.path, {"setup": setup, "engines": []})
            self._drop_damaged_episodes()
            yield

    def note_engine(self, engine: str) -> None:
        """A resumed evaluation may run on another machine, and rounding can change a greedy choice."""
        record = STARTED.read(self.path)
        STARTED.write(self.path, record | {"engines": sorted({*record["engines"], engine})})

    def append(self, row: Row) -> None:
        self.summary.unlink(missing_ok=True)  # it no longer sums up the episodes
        append_line(self.trajectories, json.dumps(row))

    def finish(self, results: dict[str, Any], predictions: list[Row]) -> None:
        replace_text(self.predictions, "".join(json.dumps(row) + "\n" for row in predictions))
        FINISHED.write(self.path, results | STARTED.read(self.path), [self.predictions, self.trajectories])

    def _drop_damaged_episodes(self) -> None:
        """Removes the lines that are not whole, such as one that a crash cut, so that they run again."""
        with writing(self.trajectories), self.trajectories.open("ab+") as file:
            file.seek(0)
            if not all(line.endswith(b"\n") and parse_line(line) for line in file):
                rows = read_lines(self.trajectories)
                replace_text(self.trajectories, "".join(json.dumps(row) + "\n" for row in rows))

    def _require_same(self, setup: dict[str, Any]) -> None:
        old, new = flat(STARTED.read(self.path)["setup"]), flat(setup)
        if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
            raise UserError(
                f"{self.path} holds an evaluation with another {', '.join(changed)}. Give another --out."
            )


def flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted key."""
    parts = (flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in values.items())
    return {key: value for part in parts for key, value in part.items()}


def evaluations_in(path: Path) -> list[Evaluation]:
    """The evaluation at this place, or the finished ones of the run there."""
    here = Evaluation(path)
    if STARTED.is_in(path) or FINISHED.is_in(path):
        return [here]
    return [Evaluation(file.parent) for file in sorted(path.glob(f"{IN_RUN}/*/{here.summary.name}"))]
