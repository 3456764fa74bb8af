"""Question files."""

import json
from pathlib import Path

from deepcontrol_core.records import Question


def read_questions(source: str | Path) -> list[Question]:
    path = Path(source)
    with path.open(encoding="utf-8-sig") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    return [
        Question(
            str(row.get("id", number)),
            row["question"],
            tuple(row["golden_answers"]),
            row.get("data_source") or path.stem,
            tuple(map(str, row.get("supporting_ids") or ())),
        )
        for number, row in enumerate(rows)
    ]
