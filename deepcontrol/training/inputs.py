"""What a run needs before it starts: its questions, its model and its index."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from pathlib import Path

from deepcontrol.agent.card import MODEL, UNSTATED
from deepcontrol.cluster import connection
from deepcontrol.demo.world import write_world
from deepcontrol.runs.telemetry import require_loggers
from deepcontrol.training.indexes import FIXED_BY_INDEX, check_index, indexed
from deepcontrol_core.errors import UserError
from deepcontrol_core.extensions import load_function
from deepcontrol_core.files import replace_text, replacing_folder
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.scores import normalize
from deepcontrol_core.settings import DataSettings, RetrievalSettings, RewardSettings, Settings

TINY_MODEL, HELD_OUT = "tiny-model", "held-out.jsonl"
MAX_EPISODES = 100_000  # the driver and each learner rank hold all of a step's


@dataclass(frozen=True)
class Inputs:
    settings: Settings  # naming only things that exist, by paths that any process can open
    train: list[Question]
    validation: list[Question]
    given: list[Question] | None = None  # the training questions before any were held out

    @property
    def digest(self) -> str:
        pairs = [(question.question, question.golden_answers) for question in self.given or self.train]
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()


def prepare_inputs(settings: Settings, folder: Path) -> Inputs:
    """Reads and checks everything, and makes under `folder` whatever is generated. Needs no cluster."""
    data, retrieval = settings.data, settings.retrieval
    if settings.train.questions * settings.train.samples > MAX_EPISODES:
        raise UserError(
            f"A step has at most {MAX_EPISODES:,} episodes. Lower train.questions or train.samples."
        )
    check_reward(settings.reward)
    require_loggers(settings)
    _try_extensions(settings)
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
    train = given = _read(data.train, data.limit, data)
    validation = _read(data.validation, data.validation_limit, data)
    if not validation:
        train, validation = hold_out(given, data)
    if validation and not data.validation:
        folder.mkdir(parents=True, exist_ok=True)
        write_questions(folder / HELD_OUT, validation)
    model = settings.model
    if model == "tiny" and not Path(model := str(folder / TINY_MODEL)).exists():
        from deepcontrol.demo.tiny_model import write_tiny_model

        texts = [f"{q.question} {q.golden_answers[0]}" for q in train[:10_000]]
        if data.world:
            texts += [json.loads(line)["text"] for line in (world / "corpus.jsonl").read_text().splitlines()]
        with replacing_folder(Path(model)) as draft:
            write_tiny_model(draft, texts, settings.seed)
    if settings.protocol.format == "auto" and MODEL.is_in(Path(model)):  # An export keeps its format.
        trained = (UNSTATED | MODEL.read(Path(model))["protocol"])["format"]
        if trained == "tags":
            settings = replace(settings, protocol=replace(settings.protocol, format=trained))
    from deepcontrol.models import require_trainable, with_checked_model

    settings = with_checked_model(replace(settings, model=model, data=data))
    require_trainable(settings.model)
    return Inputs(replace(settings, retrieval=indexed(retrieval, folder / "index")), train, validation, given)


def hold_out(questions: list[Question], data: DataSettings) -> tuple[list[Question], list[Question]]:
    """Splits off a fixed sample for validation. Questions with the same wording stay on the same side."""
    wordings = [normalize(question.question) for question in questions]
    distinct = list(dict.fromkeys(wordings))
    held = set(
        random.Random(0).sample(distinct, min(int(data.hold_out * len(distinct)), data.validation_limit))
    )
    pairs = list(zip(wordings, questions, strict=True))
    validation = {wording: question for wording, question in pairs if wording in held}
    return [question for wording, question in pairs if wording not in held], list(validation.values())


def write_questions(file: Path, questions: Sequence[Question]) -> None:
    replace_text(file, "".join(json.dumps(asdict(question)) + "\n" for question in questions))


def check_reward(settings: RewardSettings) -> None:
    if settings.function:
        load_function(settings.function, "reward.function")
    if settings.judge and not settings.judge_endpoint:
        from deepcontrol.agent.writers import writer_settings

        writer_settings(settings.judge)


def _try_extensions(settings: Settings) -> None:
    """The defaults need no trial, which spares a run with a mistake elsewhere the import of torch."""
    named = attrgetter("control.signal", "control.rules", "learner.advantage", "learner.loss")
    if named(settings) != named(Settings()):
        from deepcontrol.training.rehearsal import rehearse

        rehearse(settings)


def _read(sources: Sequence[str], limit: int | None, data: DataSettings) -> list[Question]:
    questions = []
    for source in sources:
        questions += (read := read_questions(source, data.question_field, data.answer_field))
        if bare := next((question for question in read if not question.golden_answers), None):
            raise UserError(f"{source}: question {bare.id} has no answer, so nothing could be rewarded.")
    return random.Random(0).sample(questions, limit) if limit and len(questions) > limit else questions
