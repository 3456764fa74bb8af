"""What every arm of the learning benchmark starts from: a world, and a model that knows only the format.

The model is trained from scratch on a wanderer's episodes. The wanderer searches for a name that it has seen,
opens ids and stops by chance, and obeys control messages that are random too. It answers with the last fact
of the kind that was asked for, or else with the last fact. So the model can read and obey, and nothing has
told it when to stop or what to open.

Half of the wanderer's choices follow a habit, drawn blindly for each wording of a question and kind of fact
last read. Habits are right only by luck, but they make the model tell situations apart, as pretraining does.
"""

import asyncio
import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import Generation
from actors.episode import Episode, Guide
from actors.view import Observation
from benchmarks.learning.local import PROBE
from deepcontrol.console import progress
from deepcontrol.demo import world
from deepcontrol.demo.tiny_model import write_tiny_model
from deepcontrol.runs.model_folder import export_model
from deepcontrol.training.warm_start import updates
from deepcontrol_core.config import load_settings
from deepcontrol_core.protocol import Action
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Guidance, Question, Request, Trajectory
from deepcontrol_core.settings import Settings
from learner.learner import Learner
from learner.ranks import Ranks
from retrieval_service.client import open_local
from retrieval_service.clients.local import LocalRetriever
from retrieval_service.index.build import build_index
from retrieval_service.index.manifest import DEFAULT_ENCODER

CONFIG = Path(__file__).with_name("learning.yaml")
PEOPLE, HOPS = 500, 3
SHAPE = {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
AFTER_READING = ["answer", "answer", "answer", "search", "search", "search", "expand"]
HABIT_RATE = 0.5
GUIDANCE_RATE = 0.3  # of the chances in a guided episode


def fact_kind(corpus_id: str) -> str:
    return corpus_id.rpartition("/")[2]


class Wanderer(Guide):
    """Both the policy and the guide of a warm-start episode."""

    def __init__(self, request: Request, facts: dict[str, str]) -> None:
        self.question, self.facts = request.question, facts
        self.random = random.Random(request.seed)
        self.guidance_rate = GUIDANCE_RATE if request.mode == "controlled" else 0
        self.name = self.question.supporting_ids[0].rpartition("/")[0]  # the one in the question
        self.read: list[str] = []
        self.listed: list[int] = []

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        tokens = episode.chat.encode(episode.chat.format.write(self._action(episode)))
        return Generation(tokens, [0.0] * len(tokens))

    async def observe(self, episode: Episode, seen: Observation) -> Guidance | None:
        self.read += [item.corpus_id for item in seen.items if item.corpus_id]
        if listed := [item.number for item in seen.items if item.number]:
            self.listed = listed
        if self.listed and self.random.random() < self.guidance_rate * (1 if listed else 0.3):
            return Guidance("expand", (self.random.choice(self.listed),))
        return None

    async def review(self, episode: Episode, action: Action) -> Guidance | None:
        is_free = self.read and episode.turns_left > 3 and not episode.turns[-2].overruled
        if is_free and self.random.random() < self.guidance_rate:
            return Guidance("stop" if action.kind == "search" else "continue")
        return None

    def _action(self, episode: Episode) -> Action:
        if not episode.turns:
            return Action("search", self.name)
        last = episode.turns[-1]
        if last.guidance and last.guidance.kind == "expand":
            return Action("expand", ids=last.guidance.ids)
        if last.guidance or episode.turns_left == 1:
            kind = "search" if last.guidance == Guidance("continue") else "answer"
        elif any(item.corpus_id for item in last.shown):
            kind = self._choose([kind for kind in AFTER_READING if self.listed or kind != "expand"])
        else:
            kind = "expand"
        if kind == "expand":
            return Action("expand", ids=(self._choose(self.listed),))
        if kind == "search":
            leads = [self.facts[fact] for fact in self.read if world.FACTS[fact_kind(fact)].phrase]
            if not self.listed:  # whole passages come several at once
                leads = self.random.sample(leads[-2:], min(len(leads), 1))
            return Action("search", [self.name, *leads][-1])
        asked = fact_kind(self.question.supporting_ids[-1])
        fitting = [fact for fact in self.read if fact_kind(fact) == asked] or self.read
        return Action("answer", self.facts[fitting[-1]] if fitting else self.name)

    def _choose[Option](self, options: Sequence[Option]) -> Option:
        wording = self.question.question.replace(self.name, "")
        habit = random.Random(f"{wording} {[fact_kind(fact) for fact in self.read[-1:]]} {len(options)}")
        return (habit if self.random.random() < HABIT_RATE else self.random).choice(options)


@dataclass
class Start:
    """Makes each part under `folder` when it is first wanted."""

    folder: Path

    def __post_init__(self) -> None:
        if not (self.folder / "corpus.jsonl").exists():
            world.write_world(self.folder, PEOPLE, HOPS, seed=0)
        self.train = read_questions(str(self.folder / "train.jsonl"))
        held_out = read_questions(str(self.folder / "test.jsonl"))
        self.dev, self.test = held_out[:400], held_out[400:]
        self.facts = {q.id: q.golden_answers[0] for q in self.train if len(q.supporting_ids) == 1}
        self._retrievers: dict[Path, LocalRetriever] = {}

    def index(self, kind: str, held_out: bool) -> Path:
        """The two regions have one each, so that training never meets a held-out name."""
        if not (index := self.folder / f"{kind}-{'held-out' if held_out else 'train'}").exists():
            rows = (self.folder / "corpus.jsonl").read_text().splitlines(keepends=True)
            corpus = index.with_suffix(".jsonl")
            corpus.write_text("".join(r for r in rows if (json.loads(r)["id"] not in self.facts) == held_out))
            encoder = "words" if kind == "bm25" else DEFAULT_ENCODER
            build_index([corpus], index, retriever=kind, encoder=encoder, summary_words=3)
        return index

    def retriever(self, kind: str, held_out: bool = False) -> LocalRetriever:
        if (index := self.index(kind, held_out)) not in self._retrievers:
            self._retrievers[index] = open_local(index)
        return self._retrievers[index]

    def settings(self, overrides: Sequence[str]) -> Settings:
        """With the warm start of their protocol as the model."""
        kind = (settings := load_settings(CONFIG, overrides)).protocol.kind
        if not (model := self.folder / f"warm-start-{kind}").exists():
            asyncio.run(self._warm_start(replace(load_settings(CONFIG), protocol=settings.protocol), model))
        return replace(settings, model=str(model))

    async def _warm_start(self, settings: Settings, out: Path) -> None:
        settings = replace(settings, model=str(self.folder / "random"))
        write_tiny_model(Path(settings.model), [], 0, "llama", _phrases(), **SHAPE)
        chat, retriever = Chat(load_tokenizer(settings.model), settings.protocol), self.retriever("bm25")
        rng, episodes = random.Random(0), list[Trajectory]()

        def wander(question: Question) -> Episode:
            guided = rng.random() < settings.warm_start.guided
            request = Request(question, "controlled" if guided else "autonomous", seed=rng.getrandbits(32))
            wanderer = Wanderer(request, self.facts)
            return Episode(request, chat, retriever, wanderer, wanderer)

        while len(episodes) < settings.warm_start.episodes:
            episodes += await asyncio.gather(*(wander(q).run() for q in rng.sample(self.train, 250)))
        learner, plan = Learner(settings, Ranks()), list(updates(episodes, settings, math.inf))
        with progress("Warm start", len(plan)) as advance:
            for batch, lr in plan:
                learner.imitate(batch, lr)
                advance(1)
        export_model(learner.weights(0, PROBE), settings, out)


def _phrases() -> list[str]:
    """Fixed wording as single tokens, which halves an episode, and names as their parts, so that an unseen
    name is made of known tokens."""
    words = [*world.FIRST, *world.STEMS, *world.TRADES, *world.GOODS, *world.RIVERS]
    endings = [*world.FAMILY_ENDINGS, *world.TOWN_ENDINGS]
    wording = ['{"doc_ids": [', "]}", "\n[", ": A person.", ": A town.", *map(str, range(10, 40))]
    for fact in world.FACTS.values():
        opening, middle, _ = fact.text.split(" {}")
        wording += [f"] {fact.section}: {opening}", f": {opening}", middle, *fact.question.split(" {}")]
        wording += [fact.phrase.removesuffix(" {}")]
    starts = [*words, *(text for text in wording if text.startswith("the"))]
    return [*words, *(f" {text}" for text in starts), *endings, *filter(None, wording)]
