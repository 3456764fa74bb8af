"""What an evaluation keeps on disk."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepcontrol.runs.checkpoints import FORMAT, read_versioned
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replace_text
from deepcontrol_core.folders import writing_to

IN_RUN = "evaluations"
Row = dict[str, Any]


class Evaluation:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.marker = self.path / "evaluation.json"
        self.trajectories = self.path / "trajectories.jsonl"  # as they finished; `group` numbers the question
        self.predictions = self.path / "predictions.jsonl"  # a short row for each, in the questions' order
        self.summary = self.path / "results.json"

    @property
    def results(self) -> dict[str, Any]:
        if not self.summary.is_file():
            raise UserError(f"{self.path} is unfinished. Run the same `deepcontrol evaluate` command again.")
        return _read(self.summary)

    @contextmanager
    def claim(self, setup: dict[str, Any]) -> Iterator[None]:
        """Starts or resumes an evaluation here, as its only writer."""
        with writing_to(self.path, "an evaluation", self.marker.exists()):
            self.trajectories.touch()
            with self.trajectories.open("rb+") as file:  # a crash may have cut the last line
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            if self.trajectories.stat().st_size:
                self._require_same(setup)
            else:
                self.summary.unlink(missing_ok=True)
                replace_text(self.marker, json.dumps({"format": FORMAT, "setup": setup, "engines": []}))
            yield

    def note_engine(self, engine: str) -> None:
        """A resumed evaluation may run on another machine, and rounding can change a greedy choice."""
        content = _read(self.marker)
        content["engines"] = sorted({*content["engines"], engine})
        replace_text(self.marker, json.dumps(content))

    def append(self, row: Row) -> None:
        with self.trajectories.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def finish(self, results: dict[str, Any], predictions: list[Row]) -> None:
        replace_text(self.predictions, "".join(json.dumps(row) + "\n" for row in predictions))
        replace_text(self.summary, json.dumps(results | _read(self.marker), indent=2) + "\n")

    def _require_same(self, setup: dict[str, Any]) -> None:
        old, new = flat(_read(self.marker)["setup"]), flat(setup)
        if changed := sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key)):
            raise UserError(
                f"{self.path} holds an evaluation with another {', '.join(changed)}. Give another --out."
            )


def flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by dotted key."""
    parts = (flat(v, f"{prefix}{k}.") if isinstance(v, dict) else {prefix + k: v} for k, v in values.items())
    return {key: value for part in parts for key, value in part.items()}


def _read(file: Path) -> dict[str, Any]:
    return read_versioned(file.read_text(), file)


def read_lines(file: Path) -> Iterator[Row]:
    with file.open() as lines:
        yield from map(json.loads, lines)


def evaluations_in(path: Path) -> list[Evaluation]:
    """The evaluation at this place, or the finished ones of the run there."""
    if (here := Evaluation(path)).marker.is_file():
        return [here]
    return [Evaluation(file.parent) for file in sorted(path.glob(f"{IN_RUN}/*/{here.summary.name}"))]
