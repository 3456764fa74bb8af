"""A whole run, from settings to an exported model."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from deepcontrol import cluster
from deepcontrol.inputs import prepare_inputs
from deepcontrol.run_folder import RunFolder
from deepcontrol_core.settings import Settings

if TYPE_CHECKING:
    from deepcontrol.trainer import Trainer


async def warm_start_and_fit(trainer: "Trainer") -> None:
    await trainer.warm_start()
    await trainer.fit()


def train(
    settings: Settings, out: Path, script: Callable[["Trainer"], Awaitable[None]] = warm_start_and_fit
) -> RunFolder:
    """Trains into `out`, or resumes the run that is there."""
    cluster.prepare_environment()
    folder = RunFolder(out)
    if index := settings.retrieval.index:  # later commands read the saved settings from anywhere
        settings = replace(settings, retrieval=replace(settings.retrieval, index=str(Path(index).resolve())))

    async def run() -> None:
        from deepcontrol.trainer import start_trainer

        async with start_trainer(inputs, folder) as trainer:
            await script(trainer)

    with folder.claim(settings):
        inputs = prepare_inputs(settings, folder.inputs)
        with cluster.connect():
            asyncio.run(run())
    return folder
