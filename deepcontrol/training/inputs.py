"""What a run needs before it starts: its questions, its model and its index."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deepcontrol.cluster import connection
from deepcontrol.demo.world import write_world
from deepcontrol.runs.telemetry import require_loggers
from deepcontrol.training.indexes import FIXED_BY_INDEX, check_index, indexed
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import replacing_folder
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.settings import RetrievalSettings, Settings
from learner.reward import outcome_function

TINY_MODEL = "tiny-model"
MAX_EPISODES = 100_000  # the driver and each learner rank hold all of a step's


@dataclass(frozen=True)
class Inputs:
    settings: Settings  # naming only things that exist, by paths that any process can open
    train: list[Question]
    validation: list[Question]

    @property
    def digest(self) -> str:
        pairs = [(question.question, question.golden_answers) for question in self.train]
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()


def prepare_inputs(settings: Settings, folder: Path) -> Inputs:
    """Reads and checks everything, and makes under `folder` whatever is generated. Needs no cluster."""
    data, retrieval = settings.data, settings.retrieval
    if settings.train.questions * settings.train.samples > MAX_EPISODES:
        raise UserError(
            f"A step has at most {MAX_EPISODES:,} episodes. Lower train.questions or train.samples."
        )
    outcome_function(settings.reward)
    require_loggers(settings)
    if data.world:
        if not (world := folder / "world").exists():
            with replacing_folder(world) as draft:
                write_world(draft, data.world, data.hops, seed=0)
        data = replace(data, train=(str(world / "train.jsonl"),), validation=(str(world / "test.jsonl"),))
        if not (retrieval.address or retrieval.index):
            retrieval = replace(retrieval, corpus=(str(world / "corpus.jsonl"),))
    if not data.train:
        raise UserError("There are no questions to train on. Set data.train to a file of them.")
    if settings.protocol.kind == "direct":
        retrieval = RetrievalSettings()
    elif not (retrieval.address or retrieval.index or retrieval.corpus):
        raise UserError(
            "There is nothing to search. Set retrieval.address, retrieval.index or retrieval.corpus."
        )
    connection.require_for(retrieval.address)
    chosen = [key for key in FIXED_BY_INDEX if getattr(retrieval, key) != getattr(RetrievalSettings(), key)]
    check_index(retrieval, chosen)
    train, validation = _read(data.train, data.limit), _read(data.validation, data.validation_limit)
    model = settings.model
    if model == "tiny" and not Path(model := str(folder / TINY_MODEL)).exists():
        from deepcontrol.demo.tiny_model import write_tiny_model

        texts = [f"{q.question} {q.golden_answers[0]}" for q in train[:10_000]]
        if data.world:
            texts += [json.loads(line)["text"] for line in (world / "corpus.jsonl").read_text().splitlines()]
        with replacing_folder(Path(model)) as draft:
            write_tiny_model(draft, texts, settings.seed)
    from deepcontrol.models import checked_model

    settings = replace(settings, model=checked_model(model, settings), data=data)
    return Inputs(replace(settings, retrieval=indexed(retrieval, folder / "index")), train, validation)


def _read(sources: Sequence[str], limit: int | None) -> list[Question]:
    questions = []
    for source in sources:
        questions += (read := read_questions(source))
        if bare := next((question for question in read if not question.golden_answers), None):
            raise UserError(f"{source}: question {bare.id} has no answer, so nothing could be rewarded.")
    return random.Random(0).sample(questions, limit) if limit and len(questions) > limit else questions
