"""`fit`: index, questions, RAG, training, the comparison and the report, each of which resumes."""

import json
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from pathlib import Path

from deepcontrol.cluster import connection
from deepcontrol.console import say
from deepcontrol.evaluation.folder import IN_RUN, Evaluation
from deepcontrol.evaluation.run import evaluate
from deepcontrol.evaluation.setup import digest
from deepcontrol.fitting.plan import RECORD, Plan, Sizes, sizes_here
from deepcontrol.fitting.verdict import Verdict, verdict_of
from deepcontrol.models import with_checked_model
from deepcontrol.report import write_report
from deepcontrol.runs.folder import MAY_CHANGE, RUN, RunFolder
from deepcontrol.shipped import find_config
from deepcontrol.synthesis.folder import QuestionFolder
from deepcontrol.synthesis.run import make_questions
from deepcontrol.training.indexes import indexed
from deepcontrol.training.inputs import check_reward, hold_out, write_questions
from deepcontrol.training.run import train
from deepcontrol_core.citations import is_unanswerable
from deepcontrol_core.config import listed, load_settings
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.files import remove_folder
from deepcontrol_core.folders import writing_to
from deepcontrol_core.questions import read_questions
from deepcontrol_core.records import Question
from deepcontrol_core.settings import DataSettings, Settings
from retrieval_service.index.manifest import MANIFEST

TRAIN, TEST, BASELINES = "train.jsonl", "test.jsonl", "baselines"
WRITING_SHARE, LEAST_TRAINING_SHARE = 0.33, 0.2  # of the budget
AGENT_TEST_SHARE = 0.5  # of the time that RAG's tests took
FOR_SCORING = ("device=", "dtype=", "threads=", "rollout.engine=", "reward.")
LEAST_QUESTIONS, MOST_QUESTIONS = 40, 5000
ENOUGH_TO_TRAIN = 200  # Fewer of a user's questions are all kept for the test.
RAG_PASSAGES = (3, 5)
RESULTS = "{items}\n\nQuestion: {question}\nReply with the answer alone and its id, or search again."
RECIPE = (
    "protocol.cite=true",
    f"protocol.templates.results={RESULTS}",
    "data.validation_limit=16",
    "warm_start.share=0.7",
)
CHOSEN_BY_FIT = (
    "data.train",
    "data.validation",
    "data.world",
    "train.minutes",
    "retrieval.address",
    "retrieval.index",
    "retrieval.corpus",
)


def fit(
    documents: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    questions: str | Path | None = None,
    minutes: float = 60,
    overrides: Sequence[str] = (),
    writer: str | None = None,
    endpoint: str | None = None,
) -> Verdict:
    """Makes `out` a trained run, and returns how it compares with RAG. The same call again resumes.

    `writer` writes the questions, at `endpoint` if there is one. By default it is the model to be trained.
    """
    connection.prepare_environment()
    if taken := [
        key for key in (each.partition("=")[0] for each in listed(overrides)) if key in CHOSEN_BY_FIT
    ]:
        raise UserError(f"`fit` sets {taken[0]} itself. Leave it out, or use `deepcontrol train`.")
    settings = _settings(overrides)
    paths = [str(Path(path).resolve()) for path in listed(documents)]
    if not paths:
        raise UserError("Name the documents: files, folders or an index.")
    if missing := [path for path in paths if not Path(path).exists()]:
        raise UserError(f"There is no file or folder {missing[0]}.")
    own = (
        read_questions(questions, settings.data.question_field, settings.data.answer_field)
        if questions
        else []
    )
    run = RunFolder(Path(out))
    given = {
        "documents": paths,
        "questions": digest([asdict(question) for question in own]),
        "writer": writer,
    }
    scoring = [each for each in listed(overrides) if each.startswith(FOR_SCORING)]
    learning = [each for each in listed(overrides) if not each.startswith(MAY_CHANGE)]
    with (
        _claimed(run),
        Plan(run.inputs, given | {"minutes": minutes, "settings": learning}, run.has_learnt) as plan,
    ):
        sizes = Sizes(**plan.choose("sizes", asdict(sizes_here(minutes, settings.device))))
        settings = _settings([*sizes.overrides, *listed(overrides)])
        check_reward(settings.reward)
        with_checked_model(settings)
        settings = _indexed(settings, paths, run, plan)
        if "questions" not in plan.choices:
            left = WRITING_SHARE * minutes - plan.spent / 60
            training, test = _questions(settings, run, own, sizes.tested, left, writer, endpoint)
            write_questions(run.inputs / TRAIN, training)
            write_questions(run.inputs / TEST, test)
            plan.choose("questions", "yours" if own else "model-written")
        if "rag_start" not in plan.choices:
            remove_folder(run.path / BASELINES)
        start = plan.choose("rag_start", plan.spent)
        rags = [_rag(settings, run, passages, scoring) for passages in RAG_PASSAGES]
        left = minutes - (plan.spent + AGENT_TEST_SHARE * (plan.spent - start)) / 60
        _train(settings, run, plan.choose("training", round(max(left, LEAST_TRAINING_SHARE * minutes), 2)))
        agent = _scored(str(run.path), run, scoring, run.path / IN_RUN / "fit")
        report = write_report([*(each.path for each in rags), run.path], run.path / "report.html")
        return verdict_of(agent, rags, plan.choices["questions"], run.path, report, plan.spent)


def _settings(overrides: Sequence[str]) -> Settings:
    return load_settings(find_config("granite-350m"), [*RECIPE, *listed(overrides)])


def _claimed(run: RunFolder) -> AbstractContextManager[None]:
    """Makes it a run's folder. Training takes that folder's lock, so `fit` holds another."""
    with writing_to(run.path, "a run", run.is_run):
        if run.has_learnt and not (run.inputs / RECORD.record).exists():
            raise UserError(f"{run.path} holds a run that `fit` did not start. Choose another --out.")
        if not run.marker.exists():
            RUN.write(run.path, {"model_step": None, "checkpoint_step": 0})
        run.inputs.mkdir(exist_ok=True)
    return writing_to(run.inputs, "a fit", is_ours=True)


def _indexed(settings: Settings, paths: list[str], run: RunFolder, plan: Plan) -> Settings:
    if len(paths) == 1 and Path(paths[0], MANIFEST).exists():
        return replace(settings, retrieval=replace(settings.retrieval, index=paths[0]))
    retrieval = replace(settings.retrieval, corpus=tuple(paths))
    may_change = "questions" not in plan.choices and not QuestionFolder(run.inputs / "questions").has_tries
    return replace(settings, retrieval=indexed(retrieval, run.inputs / "index", may_change))


def _questions(
    settings: Settings,
    run: RunFolder,
    own: list[Question],
    tested: int,
    minutes: float,
    writer: str | None,
    endpoint: str | None,
) -> tuple[list[Question], list[Question]]:
    """Returns the questions to train on, and those to test on."""
    if len(own) >= ENOUGH_TO_TRAIN:
        training, test = hold_out(own, DataSettings(hold_out=0.25, validation_limit=tested))
    else:
        written = make_questions(
            settings.retrieval.index or "",
            MOST_QUESTIONS,
            run.inputs / "questions",
            model=writer or (None if endpoint else settings.model),
            endpoint=endpoint,
            minutes=minutes,
            least=LEAST_QUESTIONS,
            device=settings.device,
        )
        say(written.described())
        training = read_questions(written.train)
        test = own or (read_questions(written.dev) if written.summary()["dev"] else [])
    # RAG is not asked to abstain, so it is not tested on questions that have no answer.
    if not (test := [question for question in test if not is_unanswerable(question.golden_answers)]):
        raise UserError("No question is left to test on. Add documents, or give --questions.")
    return training, test if own else random.Random(0).sample(test, min(len(test), tested))


def _rag(settings: Settings, run: RunFolder, passages: int, overrides: Sequence[str]) -> Evaluation:
    """Scores the untrained model with whole passages in its prompt."""
    protocol = ["protocol.kind=rag", f"protocol.top_k={passages}", "protocol.observation_tokens=2048"]
    arguments = f"protocol.template_arguments={json.dumps(settings.protocol.template_arguments)}"
    rag = [
        *protocol,
        "protocol.episode_tokens=3072",
        arguments,
        f"retrieval.index={json.dumps(settings.retrieval.index)}",
    ]
    return _scored(settings.model, run, [*overrides, *rag], run.path / BASELINES / f"rag-{passages}")


def _scored(model: str, run: RunFolder, overrides: Sequence[str], out: Path) -> Evaluation:
    evaluation = evaluate(model, [run.inputs / TEST], overrides, out=out)
    # A judge may always fail on some answer. The comparison leaves those few questions out.
    if len(failed := evaluation.results["failed"]) > evaluation.results["mean"]["count"] // 10:
        raise TrainingError(
            f"{len(failed):,} test questions could not be scored. Run the same command again."
        )
    return evaluation


def _train(settings: Settings, run: RunFolder, minutes: float) -> None:
    say(f"Training for {minutes:.1f} minutes.")
    data = replace(settings.data, train=(str(run.inputs / TRAIN),), validation=(str(run.inputs / TEST),))
    data = replace(data, question_field=None, answer_field=None)  # They describe the user's file.
    train(replace(settings, data=data, train=replace(settings.train, minutes=minutes)), run.path)
