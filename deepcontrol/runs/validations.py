"""The episodes of each validation, so that two stages of a run can be compared question by question."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deepcontrol.runs.trajectories import as_row
from deepcontrol_core.files import replace_text
from deepcontrol_core.records import Trajectory

BASE, WARM_START = "base", "warm-start"


def stage_of(step: int) -> str:
    return f"step-{step:06d}"


class Validations:
    """A stage is the base model, the warm-started model, or the policy after a step. Each is one file."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "validations"

    def stages(self) -> list[str]:
        """Returns the stages that were validated, earliest first. Older runs have none."""
        names = sorted(file.stem for file in self.folder.glob("*.jsonl"))
        return sorted(names, key=lambda name: (name != BASE, name != WARM_START))

    def read(self, stage: str) -> list[dict[str, Any]]:
        """Raises `ValueError` for a damaged file, because only a whole validation counts."""
        return [json.loads(line) for line in (self.folder / f"{stage}.jsonl").read_bytes().splitlines()]

    def write(self, stage: str, trajectories: Sequence[Trajectory]) -> None:
        self.folder.mkdir(exist_ok=True)
        rows = "".join(json.dumps(as_row(trajectory)) + "\n" for trajectory in trajectories)
        replace_text(self.folder / f"{stage}.jsonl", rows)

    def rewind(self, step: int) -> None:
        """Forgets the validations of later steps, which are about to run again."""
        for file in self.folder.glob("step-*.jsonl"):
            if file.stem > stage_of(step):
                file.unlink()
