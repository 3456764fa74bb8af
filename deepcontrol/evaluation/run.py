"""An evaluation, from a model and questions to a folder of results."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import urlsplit

from deepcontrol import stopping
from deepcontrol.agent.source import agent_settings, as_run
from deepcontrol.cluster import connection
from deepcontrol.console import progress, say, warn
from deepcontrol.evaluation import runners, summary
from deepcontrol.evaluation.datasets import read_datasets
from deepcontrol.evaluation.folder import IN_RUN, Evaluation
from deepcontrol.evaluation.outcomes import labelled_datasets, locate_answer
from deepcontrol.evaluation.runners import Runner
from deepcontrol.evaluation.setup import describe, digest, recipe
from deepcontrol.rewards.reward import Reward
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.lines import read_lines
from deepcontrol.runs.trajectories import as_row
from deepcontrol.training.batches import evaluation_requests
from deepcontrol.training.indexes import indexed
from deepcontrol.training.inputs import HELD_OUT
from deepcontrol.training.metrics import answer_metrics, usable
from deepcontrol_core import hub
from deepcontrol_core.config import listed
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.extensions import load_function
from deepcontrol_core.records import Request, Trajectory
from deepcontrol_core.settings import RewardSettings, Settings

TRIES = 3
BATCH = 8  # times the episodes that run at once; it bounds memory, and the work spent on a dead service
RETRIEVER_FAILED = "The retriever failed."


def evaluate(
    model: str | Path,
    questions: Sequence[str | Path] = (),
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    limit: int | None = None,
    endpoint: str | None = None,
    config: str | None = None,
    question_field: str | None = None,
    answer_field: str | None = None,
) -> Evaluation:
    """Scores a run or a model, greedily and without control. The same call again resumes.

    `questions` are files or benchmarks' names; a run's default is its validation set. With an `endpoint`,
    `model` is the name that it serves. Episodes that keep failing are listed under `failed` in the results.
    """
    connection.prepare_environment()
    if endpoint:
        if urlsplit(endpoint).scheme not in ("http", "https"):
            raise UserError("--endpoint takes a base URL, such as http://127.0.0.1:8000/v1.")
        overrides = [f"rollout.concurrency={runners.ENDPOINT_CONCURRENCY}", *listed(overrides)]
    run = None if endpoint else as_run(model)
    settings = agent_settings(str(model), overrides, config, remote=bool(endpoint), scores=True)
    settings = replace(settings, reward=_usable_reward(settings.reward, listed(overrides)))
    sources = listed(questions) or _validation_files(run)
    asked = read_datasets(sources, limit, question_field, answer_field, run.settings().data if run else None)
    if endpoint:
        from actors.endpoint import endpoint_chat

        settings = replace(settings, protocol=endpoint_chat(settings.protocol).protocol)
    else:
        from deepcontrol.models import with_checked_model

        settings = with_checked_model(settings)
    setup, kind = describe(settings, asked, endpoint), settings.protocol.kind
    name = run.path.name if run else Path(settings.model).name
    folder = f"{kind}-{digest(setup)[:8]}"
    default = run.path / IN_RUN / folder if run else Path("runs", IN_RUN, f"{name}-{folder}")
    evaluation = Evaluation(Path(out or default))

    with evaluation.claim(setup):
        requests, failures = evaluation_requests(asked, version=0), {}
        finished = {row["group"] for row in read_lines(evaluation.trajectories)}
        if pending := [request for request in requests if request.group not in finished]:
            if finished:
                say(f"Resuming after {len(finished):,} of {len(requests):,} questions")
            index = evaluation.path / f"index-{digest(setup['retrieval'])[:8]}"
            settings = replace(settings, retrieval=indexed(settings.retrieval, index))
            runner, needs_ray = runners.choose(settings, endpoint)
            with connection.connect() if needs_ray else nullcontext():
                failures = stopping.run(_run_all(runner, pending, settings, evaluation))
        labelled = labelled_datasets(read_lines(evaluation.trajectories))
        rows = enumerate(read_lines(evaluation.trajectories), 1)
        predictions = [summary.prediction(row, kind, labelled) | {"line": line} for line, row in rows]
        if not predictions:
            raise RetrievalError(f"No episode could be run. {next(iter(failures.values()))}")
        results = {
            "name": name,
            "training": run and _training(run),
            "deepcontrol": next((found.version for found in distributions(name="deepcontrol")), None),
            **summary.scores(predictions),
            **summary.analysis(predictions),
            "failed": [
                {"data_source": asked[group].data_source, "id": asked[group].id, "reason": reason}
                for group, reason in sorted(failures.items())
            ],
        }
        evaluation.finish(results, sorted(predictions, key=lambda row: row["group"]))
    if failures:
        warn(
            f"{len(failures):,} of {len(requests):,} episodes failed, and are in no score. "
            f"{failures[min(failures)]} The same command runs them again."
        )
    return evaluation


def _usable_reward(settings: RewardSettings, overrides: Sequence[str]) -> RewardSettings:
    """A run's own function may be out of reach here, and the other scores do not need it."""
    if settings.function and f"reward.function={settings.function}" not in overrides:
        try:
            load_function(settings.function, "reward.function")
        except UserError as error:
            warn(f"{error} The built-in reward stands in for it.")
            return replace(settings, function=None)
    return settings


def _training(run: RunFolder) -> dict[str, object]:
    """Returns what `compare` needs to name a run and to pool it with its other seeds."""
    settings = run.settings()
    label = settings.label
    return {"recipe": recipe(run), "seed": settings.seed, "step": run.model_step, "label": label}


def _validation_files(run: RunFolder | None) -> list[str]:
    data = run.settings().data if run else None
    if run and data and not data.validation and (held_out := run.inputs / HELD_OUT).exists():
        say("No --questions, so this scores the questions that the run held out.")
        return [str(held_out)]
    if not run or not data or not (data.world or data.validation):
        raise UserError("There are no questions. Name files or benchmarks with --questions.")
    if missing := [file for file in data.validation if not (Path(file).exists() or hub.is_name(file))]:
        raise UserError(
            f"Cannot find the run's validation set, {missing[0]}. "
            "Run this in the folder that it was trained from, or name the file with --questions."
        )
    say("No --questions, so this scores the run's validation set.")
    return [str(run.inputs / "world" / "test.jsonl")] if data.world else list(data.validation)


async def _run_all(
    starting: AbstractAsyncContextManager[Runner],
    requests: Sequence[Request],
    settings: Settings,
    evaluation: Evaluation,
) -> dict[int, str]:
    """Returns why each question that is still without an episode has none."""
    failures = {request.group: "Not run, since the episodes before it kept failing." for request in requests}

    async def keep(request: Request, result: Trajectory | str) -> None:
        if isinstance(result, str) or not usable([result]):
            failures[request.group] = result if isinstance(result, str) else RETRIEVER_FAILED
            return
        if (result := await reward.for_scoring(result)).failed:
            failures[request.group] = reward.problem
            return
        row = as_row(result) | answer_metrics([result])
        with suppress(RetrievalError):  # the score stands; only the cause of a miss stays unknown
            row |= await locate_answer(row, runner.retriever, settings.protocol)
        evaluation.append(row)
        del failures[request.group]
        advance(1)

    async def attempt(batch: Sequence[Request]) -> list[Request]:
        try:
            async with asyncio.TaskGroup() as keeping:

                def done(request: Request, result: Trajectory | str) -> None:
                    keeping.create_task(keep(request, result))

                await runner.run(batch, done)
        except ExceptionGroup as errors:
            first: Exception = errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        return [request for request in batch if request.group in failures]

    async with aclosing(Reward(settings.reward, evaluation.path)) as reward, starting as runner:
        evaluation.note_engine(runner.engine)
        size = BATCH * runner.capacity
        with progress("Evaluating", len(requests)) as advance:
            for start in range(0, len(requests), size):
                batch = left = requests[start : start + size]
                for _ in range(TRIES):
                    left = await attempt(left)
                if len(left) == len(batch):
                    break
    return failures
