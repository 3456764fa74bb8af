"""What `fit` chooses from the hardware and the budget, and keeps for when it resumes."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from deepcontrol_core.errors import UserError
from deepcontrol_core.stored import Kind

RECORD = Kind("fit", "fit.json", ("given", "choices", "seconds"), "Give `fit` another --out.")
SMALL_MODEL, LARGE_MODEL = "ibm-granite/granite-4.0-350m", "ibm-granite/granite-4.0-micro"
LEAST_TESTED, MOST_TESTED = 30, 500
LARGE_MODEL_BYTES = 38e9  # of one GPU's memory, for a 3B model's engine beside its LoRA learner


@dataclass(frozen=True)
class Sizes:
    overrides: list[str]  # of the `granite-350m` config, which is sized for a few CPU cores
    tested: int  # the most questions in the comparison


def sizes_here(minutes: float, device: str) -> Sizes:
    import torch

    if device == "cpu" or not torch.cuda.is_available():
        return Sizes([f"model={SMALL_MODEL}"], min(max(round(2 * minutes), LEAST_TESTED), MOST_TESTED))
    is_large = torch.cuda.get_device_properties(0).total_memory >= LARGE_MODEL_BYTES
    warm_start = ["warm_start.episodes=2000", "warm_start.batch=8"]
    train = ["train.questions=32", "train.samples=8", "train.checkpoint_every=20"]
    return Sizes([f"model={LARGE_MODEL if is_large else SMALL_MODEL}", *warm_start, *train], MOST_TESTED)


class Plan:
    """The budget counts the time of every start, and a choice is made once."""

    def __init__(self, folder: Path, given: dict[str, Any], has_learnt: bool) -> None:
        self._folder, self._given = folder, json.loads(json.dumps(given))
        record = RECORD.read(folder) if (folder / RECORD.record).exists() else {}
        self.choices: dict[str, Any] = record.get("choices", {})
        self._earlier, self._start = record.get("seconds", 0.0), time.monotonic()
        changed = [name for name, value in record.get("given", {}).items() if value != self._given.get(name)]
        keeps_questions = "questions" in self.choices
        if fixed := [name for name in changed if has_learnt or (keeps_questions and name != "settings")]:
            raise UserError(f"This fit began with other {' and '.join(fixed)}. Choose another --out.")
        if changed:  # Until the model has learnt, a setting can be mended, and what follows is done again.
            self._earlier = self.choices.get("rag_start", 0.0)
            self.choices = {"questions": self.choices["questions"]} if keeps_questions else {}

    @property
    def spent(self) -> float:
        return self._earlier + time.monotonic() - self._start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.save()

    def choose(self, name: str, value: Any) -> Any:
        """Returns the value that was first chosen under this name."""
        self.choices.setdefault(name, value)
        self.save()
        return self.choices[name]

    def save(self) -> None:
        RECORD.write(self._folder, {"given": self._given, "choices": self.choices, "seconds": self.spent})
