"""What `make-questions` keeps on disk: every try, and the good questions among them."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepcontrol.runs.lines import read_lines
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import append_line, replace_text
from deepcontrol_core.folders import writing_to
from deepcontrol_core.stored import Kind

RECORD = Kind("questions", "questions.json", ("model",), "Give `make-questions` another --out.")
type Row = dict[str, Any]


class QuestionFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.train, self.dev = self.path / "train.jsonl", self.path / "dev.jsonl"
        self.index = self.path / "index"  # if it was given documents
        self._log = self.path / "tries.jsonl"
        self.tries: list[Row] = []
        self.kept: list[Row] = []

    @property
    def has_tries(self) -> bool:
        return self._log.exists() and self._log.stat().st_size > 0

    @contextmanager
    def claim(self, model: str) -> Iterator[None]:
        """Starts or resumes here, as the only writer."""
        with writing_to(self.path, "generated questions", RECORD.is_in(self.path)):
            self.tries = list(read_lines(self._log)) if self._log.exists() else []
            self.kept = [row for row in self.tries if not row["fault"]]
            replace_text(self._log, _lines(self.tries))  # A crash may have cut the last line.
            if not self.tries:
                RECORD.write(self.path, {"model": model})
            self._require("model", model)
            yield

    def keep_index(self, identity: str) -> None:
        if not self.tries:
            RECORD.write(self.path, RECORD.read(self.path) | {"corpus": identity})
        self._require("corpus", identity)

    def add(self, row: Row) -> None:
        append_line(self._log, json.dumps(row))
        self.tries.append(row)
        self.kept += [row] * (not row["fault"])

    def write_questions(self) -> None:
        """A file that the user has edited since is never replaced."""
        record = RECORD.read(self.path)
        for split, file in (("train", self.train), ("dev", self.dev)):
            rows = [_as_question(row, record["model"]) for row in self.kept if row["split"] == split]
            old, new = file.read_text(encoding="utf-8") if file.exists() else "", _lines(rows)
            if not new.startswith(old):
                raise UserError(f"{file} has been edited. Move it away, and run the same command again.")
            replace_text(file, new)

    def summary(self) -> Row:
        return {
            "folder": str(self.path),
            "tried": len(self.tries),
            **{split: sum(row["split"] == split for row in self.kept) for split in ("train", "dev")},
            "kinds": dict(Counter(row["kind"] for row in self.kept)),
            "faults": dict(Counter(row["fault"] for row in self.tries if row["fault"]).most_common()),
        }

    def described(self) -> str:
        faults = "".join(f"\n{count:>7,} {fault}" for fault, count in self.summary()["faults"].items())
        kept = f"Kept {len(self.kept):,} of {len(self.tries):,} questions."
        return f"{kept} Each of the others:{faults}" if faults else kept

    def _require(self, field: str, value: str) -> None:
        if RECORD.read(self.path).get(field) != value:
            raise UserError(f"{self.path} holds questions from another {field}. Choose another --out.")


def _as_question(row: Row, model: str) -> Row:
    return {
        "id": row["key"],
        "question": row["question"],
        "golden_answers": [row["answer"]],
        "data_source": f"generated-{row['kind']}",
        "supporting_ids": [passage for passage, _ in row["evidence"]],
        "generated": {"written_by": model, "evidence": [sentence for _, sentence in row["evidence"]]},
    }


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
