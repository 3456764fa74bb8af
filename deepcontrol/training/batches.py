"""Which episodes a step runs. It depends on the seed and the step alone, so a resumed run repeats it."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from controller.schedule import Schedule
from deepcontrol_core.records import Question, Request
from deepcontrol_core.settings import Settings


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def step_requests(
    questions: Sequence[Question], settings: Settings, schedule: Schedule, step: int, version: int
) -> list[Request]:
    """Epochs follow each other without a gap, each in its own order."""
    indexes = {}
    for group in range(settings.train.questions):
        epoch, place = divmod((step - 1) * settings.train.questions + group, len(questions))
        indexes[group] = int(_order(settings.seed, epoch, len(questions))[place])
    return _requests(questions, settings, schedule, step, version, indexes)


def refill_requests(
    questions: Sequence[Question],
    settings: Settings,
    schedule: Schedule,
    step: int,
    version: int,
    groups: range,
) -> list[Request]:
    """Returns further groups for a step. Their questions are drawn apart, so later steps do not shift."""
    rng = np.random.default_rng(np.random.SeedSequence([settings.seed, step], spawn_key=[groups.start]))
    drawn = rng.choice(len(questions), len(groups), replace=len(groups) > len(questions)).tolist()
    return _requests(questions, settings, schedule, step, version, dict(zip(groups, drawn, strict=True)))


def _requests(
    questions: Sequence[Question],
    settings: Settings,
    schedule: Schedule,
    step: int,
    version: int,
    indexes: dict[int, int],
) -> list[Request]:
    """`indexes` gives each group's question."""
    requests = []
    for group, index in indexes.items():
        mode = schedule.mode(step, index)
        if mode == "autonomous" and settings.reward.utility_weight:
            mode = "monitored"  # a dense reward needs every episode's utility
        seeds = np.random.SeedSequence([settings.seed, step, group]).generate_state(settings.train.samples)
        requests += [Request(questions[index], mode, version, group, int(seed)) for seed in seeds]
    return requests


def evaluation_requests(questions: Sequence[Question], version: int) -> list[Request]:
    return [
        Request(question, "autonomous", version, group, greedy=True)
        for group, question in enumerate(questions)
    ]
