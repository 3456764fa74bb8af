"""A whole run, from settings to an exported model."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from deepcontrol import stopping
from deepcontrol.cluster import connection
from deepcontrol.cluster.hosts import require_gpu_toolchain
from deepcontrol.console import say, warn
from deepcontrol.runs.checkpoints import Checkpoints
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.journal import Journal
from deepcontrol.runs.model_folder import check_model, require_replaceable
from deepcontrol.training.indexes import forget_outdated
from deepcontrol.training.inputs import Inputs, prepare_inputs
from deepcontrol_core.config import differences
from deepcontrol_core.errors import DamagedError
from deepcontrol_core.settings import Settings
from retrieval_service.index.manifest import read_manifest

if TYPE_CHECKING:
    from deepcontrol.training.loop import Trainer

Script = Callable[["Trainer"], Awaitable[None]]


async def warm_start_and_fit(trainer: Trainer) -> None:
    await trainer.warm_start()
    await trainer.fit()


def train(settings: Settings, out: Path, script: Script = warm_start_and_fit) -> RunFolder:
    """Trains into `out`, or resumes the run that is there."""
    connection.prepare_environment()
    folder = RunFolder(out)
    settings = _from_anywhere(settings)
    with _on_sound_gpus(settings), folder.claim(settings) as (settings, checkpoints):
        if not folder.has_learnt:
            forget_outdated(settings, folder.inputs)
        inputs = prepare_inputs(settings, folder.inputs)
        _check_stored(folder, checkpoints, inputs.settings)
        journal = Journal(inputs, folder, checkpoints)
        is_same = differences(folder.settings(), settings).keys() <= {"train.steps", "train.minutes"}
        if journal.finished and is_same and script is warm_start_and_fit:
            limit = "steps" if journal.progress.step >= settings.train.steps else "minutes"
            say(f"This run has finished its {journal.progress.step} steps. Raise train.{limit} to go on.")
            return folder
        try:
            with connection.connect():
                stopping.run(_run(settings, inputs, journal, script))
        except KeyboardInterrupt:
            saved = checkpoints.saved()
            then = f"resumes after step {saved[-1].step}" if saved else "starts at step 1"
            say(f"Stopped. The same command {then}.")
            raise
    return folder


@contextmanager
def _on_sound_gpus(settings: Settings) -> Iterator[None]:
    """Checks the GPU machines before anything slow. A cluster is joined for that, and stays joined."""
    with nullcontext() if settings.device == "cpu" or connection.is_private() else connection.connect():
        if settings.device != "cpu":
            require_gpu_toolchain()
        yield


def _check_stored(folder: RunFolder, checkpoints: Checkpoints, settings: Settings) -> None:
    """Checks what the run will read or replace, before any of it is touched."""
    folder.account_for_tensors(checkpoints, settings)
    if not checkpoints.saved():
        require_replaceable(folder.warm_start)
        try:
            check_model(folder.warm_start)
        except DamagedError as error:
            raise DamagedError(f"{error} If you delete it, the warm start runs again.") from None
    require_replaceable(folder.model)
    if index := settings.retrieval.index:
        folder.keep_index(checkpoints, index, read_manifest(Path(index)).identity)
    try:
        check_model(folder.model)
    except DamagedError as error:
        warn(f"{error} This job exports it again when it finishes.")
        folder.note_model(None)


def _from_anywhere(settings: Settings) -> Settings:
    """With absolute paths for what later commands read from the saved settings."""
    index, files = settings.retrieval.index, settings.data.validation
    validation = tuple(str(Path(file).resolve()) if Path(file).exists() else file for file in files)
    return replace(
        settings,
        retrieval=replace(settings.retrieval, index=index and str(Path(index).resolve())),
        data=replace(settings.data, validation=validation),
    )


async def _run(settings: Settings, inputs: Inputs, journal: Journal, script: Script) -> None:
    from deepcontrol.runs.telemetry import telemetry
    from deepcontrol.training.loop import start_trainer

    if settings.warm_start.teacher and not (journal.folder.has_learnt or journal.progress.step):
        from deepcontrol.agent.writers import release_gpu
        from deepcontrol.training.teaching import run_teacher

        await run_teacher(inputs, journal.folder)  # The actors start later, so it has the GPU to itself.
        release_gpu()
    with telemetry(inputs.settings, journal.folder.path, journal.progress.step + 1) as record:
        journal.listeners.append(record)
        async with start_trainer(inputs, journal) as trainer:
            journal.folder.save(settings)
            with stopping.time_to_save():
                await script(trainer)
