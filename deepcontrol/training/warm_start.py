"""Imitation of scripted episodes, for models too small to follow the protocol unaided."""

import random
from collections.abc import Iterator, Sequence
from itertools import count, islice

from deepcontrol.console import progress
from deepcontrol.training.rollouts import Rollouts
from deepcontrol_core.errors import UserError
from deepcontrol_core.records import Question, Request, Trajectory
from deepcontrol_core.settings import Settings

TRIES_AN_EPISODE = 20
WARM_UP = 0.1  # of the updates


async def demonstrations(
    rollouts: Rollouts, questions: Sequence[Question], settings: Settings
) -> list[Trajectory]:
    wanted = settings.warm_start.episodes
    requests = islice(_requests(questions, settings), wanted * TRIES_AN_EPISODE)
    found: list[Trajectory] = []
    with progress("Scripting episodes", wanted) as advance:
        while batch := list(islice(requests, min(wanted - len(found), 256))):
            found += (new := await rollouts.demonstrate(batch))
            advance(len(new))
    if len(found) < wanted:
        raise UserError(
            f"The warm start could script only {len(found)} of {wanted} episodes, as the retriever "
            "seldom finds the answers. Check that the corpus and the questions belong together, and that "
            "the protocol's limits leave room to search, expand and answer."
        )
    return found


def updates(episodes: Sequence[Trajectory], settings: Settings) -> list[tuple[list[Trajectory], float]]:
    """Each update's episodes and learning rate."""
    s, rng = settings.warm_start, random.Random(settings.seed)
    order = [episode for _ in range(s.epochs) for episode in rng.sample(episodes, len(episodes))]
    batches = [order[start : start + s.batch] for start in range(0, len(order), s.batch)]
    total = len(batches)
    return [
        (batch, s.lr * min((i + 1) / (WARM_UP * total), 1 - i / total)) for i, batch in enumerate(batches)
    ]


def _requests(questions: Sequence[Question], settings: Settings) -> Iterator[Request]:
    rng, groups = random.Random(settings.seed), count()
    while True:
        for question in rng.sample(questions, len(questions)):
            guided = rng.random() < settings.warm_start.guided and any(settings.control.schedule)
            yield Request(
                question, "controlled" if guided else "autonomous", 0, next(groups), rng.getrandbits(32)
            )
