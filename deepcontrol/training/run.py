"""A whole run, from settings to an exported model."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from deepcontrol.cluster import connection
from deepcontrol.console import say
from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.journal import Journal
from deepcontrol.training.indexes import forget_outdated
from deepcontrol.training.inputs import Inputs, prepare_inputs
from deepcontrol_core.config import differences
from deepcontrol_core.settings import Settings

if TYPE_CHECKING:
    from deepcontrol.training.loop import Trainer

Script = Callable[["Trainer"], Awaitable[None]]


async def warm_start_and_fit(trainer: Trainer) -> None:
    if not trainer.journal.progress.step:  # a checkpoint holds all that came of it
        await trainer.warm_start()
    await trainer.fit()


def train(settings: Settings, out: Path, script: Script = warm_start_and_fit) -> RunFolder:
    """Trains into `out`, or resumes the run that is there."""
    connection.prepare_environment()
    folder = RunFolder(out)
    settings = _from_anywhere(settings)
    with folder.claim(settings) as (settings, checkpoints):
        if not folder.has_learnt:
            forget_outdated(settings, folder.inputs)
        inputs = prepare_inputs(settings, folder.inputs)
        journal = Journal(inputs, folder, checkpoints)
        is_same = differences(folder.settings(), settings).keys() <= {"train.steps"}
        if journal.finished and is_same and script is warm_start_and_fit:
            say(f"This run has finished its {journal.progress.step} steps. Raise train.steps to go on.")
            return folder
        with connection.connect():
            try:
                asyncio.run(_run(settings, inputs, journal, script))
            except KeyboardInterrupt, asyncio.CancelledError:
                then = f"resumes after step {journal.saved[-1].step}" if journal.saved else "starts at step 1"
                say(f"Stopped. The same command {then}.")
                raise KeyboardInterrupt from None
    return folder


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

    if (task := asyncio.current_task()) and threading.current_thread() is threading.main_thread():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # as Ctrl-C does
    with telemetry(inputs.settings, journal.folder.path, journal.progress.step + 1) as record:
        journal.listeners.append(record)
        async with start_trainer(inputs, journal) as trainer:
            journal.folder.save(settings)
            await script(trainer)
