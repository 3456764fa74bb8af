"""Imitation of scripted episodes, for models too small to follow the protocol unaided."""

import random
import time
from collections.abc import Iterator, Sequence
from itertools import count, islice

from controller.interpolation import value_at_share
from deepcontrol.console import progress, say
from deepcontrol.training.answerable import explain_misses
from deepcontrol.training.rollouts import Rollouts
from deepcontrol_core.errors import UserError
from deepcontrol_core.records import Question, Request, Trajectory
from deepcontrol_core.settings import Settings

TRIES_AN_EPISODE = 20
LEAST_SHARE = 0.2  # of the questions must be usable before any is repeated
WARM_UP = 0.1  # of the updates


async def demonstrations(
    rollouts: Rollouts, questions: Sequence[Question], settings: Settings
) -> list[Trajectory]:
    wanted = settings.warm_start.episodes
    requests = islice(_requests(questions, settings), wanted * TRIES_AN_EPISODE)
    found: list[Trajectory] = []
    tried: list[Question] = []
    with progress("Scripting episodes", wanted) as advance:
        while batch := list(islice(requests, min(wanted - len(found), 256))):
            found += (new := await rollouts.demonstrate(batch))
            tried += [request.question for request in batch]
            advance(len(new))
    used, asked = {episode.request.question for episode in found}, dict.fromkeys(tried)
    if missed := [question for question in asked if question not in used]:
        usable = f"The warm start could use {len(used):,} of {len(asked):,} questions."
        usable += f" {await explain_misses(missed, rollouts.job.retriever, settings.protocol.top_k)}"
        if len(found) < wanted or (len(used) < min(wanted, LEAST_SHARE * len(asked))):
            raise UserError(
                f"{usable} That is too few for {wanted:,} episodes. Give answers in the documents' own "
                "words, check that the protocol's limits leave room to search and answer, or set "
                "warm_start.episodes=0."
            )
        say(usable)
    return found


def updates(
    episodes: Sequence[Trajectory], settings: Settings, seconds: float
) -> Iterator[tuple[list[Trajectory], float]]:
    """Yields each update's episodes and learning rate, which reaches 0 with the episodes or `seconds`."""
    s, rng, start = settings.warm_start, random.Random(settings.seed), time.monotonic()
    order = [episode for _ in range(s.epochs) for episode in rng.sample(episodes, len(episodes))]
    batches = [order[first : first + s.batch] for first in range(0, len(order), s.batch)]
    for index, batch in enumerate(batches):
        done = max(index / len(batches), (time.monotonic() - start) / seconds if index else 0)
        if done >= 1:
            return
        rising = value_at_share([(0, 0), (WARM_UP, 1)], done + 1 / len(batches))
        yield batch, s.lr * min(rising, value_at_share([(0, 1), (1, 0)], done))


def _requests(questions: Sequence[Question], settings: Settings) -> Iterator[Request]:
    rng, groups = random.Random(settings.seed), count()
    while True:
        for question in rng.sample(questions, len(questions)):
            guided = rng.random() < settings.warm_start.guided and any(settings.control.schedule)
            yield Request(
                question, "controlled" if guided else "autonomous", 0, next(groups), rng.getrandbits(32)
            )
