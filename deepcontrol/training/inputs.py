"""What a run needs before it starts: its questions, its model and its index."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from deepcontrol.cluster import connection
from deepcontrol.console import progress, warn
from deepcontrol.demo.world import write_world
from deepcontrol.files import remove_folder, replacing_folder
from deepcontrol.runs.telemetry import require_loggers
from deepcontrol_core.errors import UserError
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.settings import RetrievalSettings, Settings
from learner.reward import outcome_function

TINY_MODEL = "tiny-model"
MAX_EPISODES = 100_000  # the driver and each learner rank hold all of a step's
FIXED_BY_INDEX = ("retriever", "encoder")
INDEX_OPTIONS = (*FIXED_BY_INDEX, "summary_words")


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


def forget_outdated(settings: Settings, folder: Path) -> None:
    """Empties `folder` if it was made from other settings, or from a corpus that has changed since."""
    data, retrieval = settings.data, settings.retrieval
    sources: list = [astuple(retrieval), data.world, data.hops, settings.model == "tiny" and settings.seed]
    if retrieval.corpus:
        from retrieval_service.readers.folders import corpus_digest

        sources.append(corpus_digest([Path(path) for path in retrieval.corpus]))
    stamp, digest = folder / "made-from", hashlib.sha256(json.dumps(sources).encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        remove_folder(folder)
        folder.mkdir()
        stamp.write_text(digest)


def check_index(settings: RetrievalSettings, chosen: Sequence[str]) -> None:
    """Refuses a missing index, and warns of the `chosen` settings that it overrules."""
    if not settings.index:
        return
    from retrieval_service.index.manifest import read_manifest

    built = read_manifest(Path(settings.index)).options
    for key in chosen:
        if (asked := getattr(settings, key)) != (used := getattr(built, key)):
            warn(
                f"retrieval.{key}={asked} has no effect: {settings.index} was built with {used}. "
                f"To change it, run `deepcontrol index` again with --{key} {asked}."
            )


def indexed(settings: RetrievalSettings, index: Path) -> RetrievalSettings:
    """The same settings, with `corpus` turned into an index at this place unless it is there already."""
    if not settings.corpus:
        return settings
    from retrieval_service.index.build import build_index, corpus_changed
    from retrieval_service.index.manifest import MANIFEST

    corpus = [Path(path) for path in settings.corpus]
    if not (index / MANIFEST).exists():
        options = {name: getattr(settings, name) for name in INDEX_OPTIONS}
        build_index(corpus, index, progress=progress, **options)
    elif all(path.exists() for path in corpus) and corpus_changed(corpus, index):
        warn("retrieval.corpus has changed. This run keeps the index it began with; a new --out would not.")
    return replace(settings, corpus=(), index=str(index))


def _read(sources: Sequence[str], limit: int | None) -> list[Question]:
    questions = []
    for source in sources:
        questions += (read := read_questions(source))
        if bare := next((question for question in read if not question.golden_answers), None):
            raise UserError(f"{source}: question {bare.id} has no answer, so nothing could be rewarded.")
    return random.Random(0).sample(questions, limit) if limit and len(questions) > limit else questions
