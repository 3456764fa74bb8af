"""What scoring utility adds to a controlled episode, against scoring each time from nothing. Needs no Ray.

The episodes have the sizes of `benchmarks.step` and go through the real episode loop, controller and index.
Their actions are scripted, after a thought that the engine samples. `fresh` computes the same scores with no
cached prefix, and embeds passages again. `fresh_short` also leaves the instructions out of what it scores, so
its scores differ. No side decodes a trace.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import Engine, Generation, Sampling
from actors.engines.transfer import Files
from actors.episode import Episode, Guide
from actors.gold import GoldScorer
from actors.steering import Steering
from benchmarks.learning.signals_record import Onlooker
from benchmarks.speed import workload
from deepcontrol_core.protocol import Action
from deepcontrol_core.records import Question, Request, Trajectory
from deepcontrol_core.settings import ControlSettings, ProtocolSettings, Settings, Templates
from learner.learner import Learner
from learner.ranks import Ranks
from retrieval_service.client import open_local
from retrieval_service.clients.local import LocalRetriever
from retrieval_service.index.build import build_index

WORDS = [f" {a}{b}{c}" for a in "bdfgklmnprstvz" for b in "aeiou" for c in "mnrx"]  # a token each
SOURCES = 1000


def text(rng: random.Random, tokens: int) -> str:
    return "".join(rng.choices(WORDS, k=tokens)).strip()


@dataclass
class Scripted:
    engine: Engine
    rng: random.Random
    searches: int

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        last = episode.turns[-1] if episode.turns else None
        if last and last.action == "search" and self.rng.random() < workload.EXPANDED:
            action = Action("expand", ids=(last.shown[0].number or 1,))
        else:
            action = Action("search" if len(episode.steps) < self.searches else "answer", text(self.rng, 4))
        # The thought is sampled for its cost, and replaced by one that is the same on every side.
        length = self.rng.randint(20, 80)
        await self.engine.generate(episode.tokens, Sampling(length))
        tokens = episode.chat.encode(text(self.rng, length) + episode.chat.format.write(action))
        return Generation(tokens, [-7.0] * len(tokens))


class Uncached:
    """An engine's scores, computed from the first token every time."""

    def __init__(self, engine: Engine, skip: int) -> None:
        self.engine, self.skip, self.calls = engine, skip, 0

    async def score(self, context: Sequence[int], continuation: Sequence[int]) -> list[float]:
        self.calls += 1  # with other first tokens for each call, no cached prefix ever matches
        return await self.engine.score(
            [*divmod(self.calls, 1000)[::-1], *context[self.skip + 2 :]], continuation
        )


class Reembedding(LocalRetriever):
    async def vectors(self, passages: Sequence[str]) -> np.ndarray:
        self.index.embedded.clear()
        return await super().vectors(passages)


async def measure(
    settings: Settings, engine: Engine, index: Path, episodes: int, seed: int
) -> dict[str, Any]:
    chat, retriever = Chat(load_tokenizer(settings.model), settings.protocol), open_local(index)
    counts = workload.search_counts(episodes, np.random.default_rng(seed))

    async def play(number: int, scorer: Any, embedder: LocalRetriever) -> Trajectory:
        rng, guide = random.Random(number), Guide()
        question = Question("", text(rng, workload.QUESTION), (text(rng, 3),))
        if scorer:
            gold = GoldScorer(scorer, chat, question.golden_answers, settings.control)
            guide = Steering(Onlooker(settings.control, embedder), gold, steer=True)
        return await Episode(
            Request(question), chat, retriever, Scripted(engine, rng, counts[number]), guide
        ).run()

    again = Reembedding(*retriever.arguments)
    sides = {
        "uncontrolled": (None, retriever),
        "ours": (engine, retriever),
        "fresh": (Uncached(engine, 0), again),
        "fresh_short": (Uncached(engine, workload.PROMPT), again),
    }
    await play(0, engine, retriever)  # warms up
    seconds, batches = {}, {}
    for name, side in sides.items():
        await engine.load(Files([f"{settings.model}/model.safetensors"]))
        start = time.perf_counter()
        batches[name] = await asyncio.gather(*(play(number, *side) for number in range(episodes)))
        seconds[name] = time.perf_counter() - start
        print(name, round(seconds[name], 1), file=sys.stderr)
    ours, fresh = (
        [[s.gold_score, s.novelty] for t in batches[name] for s in t.steps] for name in ("ours", "fresh")
    )
    # The first two tokens of the context differ, which moves a score a little.
    np.testing.assert_allclose(np.array(ours), np.array(fresh), atol=0.1 if workload.ON_GPU else 0.01)
    learner, start = Learner(settings, Ranks(settings.device, settings.dtype)), time.perf_counter()
    learner.step(batches["uncontrolled"])
    seconds["learn"] = time.perf_counter() - start
    added = {name: seconds[name] - seconds["uncontrolled"] for name in sides}
    return {
        "ratios": {name: added[name] / added["ours"] for name in ("fresh", "fresh_short")},
        "added_to_a_step": added["ours"] / (seconds["uncontrolled"] + seconds["learn"]),
        "episodes": episodes,
        "tokens_an_episode": float(np.mean([len(t.tokens) for t in batches["ours"]])),
        "seconds": seconds,
    }


def main() -> None:
    arguments, rng = workload.parser_for(__doc__).parse_args(), random.Random(0)
    episodes = arguments.episodes or workload.episode_count(arguments) // 2
    with tempfile.TemporaryDirectory() as folder:
        rows = (
            {
                "title": text(rng, 2),
                "summary": text(rng, workload.RESULTS // 5 - 9),
                "text": text(rng, workload.EXPANSION - 10),
            }
            for _ in range(SOURCES)
        )
        (corpus := Path(folder, "corpus.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
        build_index([corpus], index := Path(folder, "index"), encoder="words", summary_characters=1000)
        templates = Templates(prompt=text(rng, workload.PROMPT) + " {question}")
        settings = replace(
            workload.settings_for(workload.random_model(f"{folder}/model", WORDS), mini_batch=episodes // 2),
            protocol=ProtocolSettings("tree", "tags", max_turns=14, templates=templates),
            control=ControlSettings(extent=False),
        )
        engine = workload.engine_for(settings, arguments.engine)
        workload.show(asyncio.run(measure(settings, engine, index, episodes, arguments.seed)), arguments)
        engine.close()


if __name__ == "__main__":
    main()
