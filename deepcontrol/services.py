"""Starts a job's actors and its retrieval service, and ends them."""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import ray

from deepcontrol_core.errors import TrainingError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.settings import RetrievalSettings
from retrieval_service import client

Result = TypeVar("Result")
REMOVAL_SECONDS = 15


class Job:
    """Owns what it starts. Its name prefixes each actor's in the dashboard."""

    def __init__(self, retrieval: RetrievalSettings, deadline: float) -> None:
        self.name = f"deepcontrol-{secrets.token_hex(3)}"
        self.retrieval = retrieval
        self.deadline = deadline
        self.actors: list[Any] = []
        self.retriever: Retriever = client.connect(retrieval.address or self.name, encoder=retrieval.encoder)

    async def call(self, what: str, call: Awaitable[Result]) -> Result:
        """An actor's answer, or an error that says which actor failed at what."""
        try:
            return await asyncio.wait_for(call, self.deadline)
        except TimeoutError:
            raise TrainingError(f"{what} took over {self.deadline:g} s (train.deadline).") from None
        except ray.exceptions.RayActorError as error:
            raise TrainingError(f"{what} failed, because its process died. {error}") from None

    async def start_retrieval(self) -> None:
        """Deploys a private service unless there is an address, and waits for an answer."""
        if self.retrieval.index:
            from retrieval_service.app import deploy

            await asyncio.to_thread(deploy, Path(self.retrieval.index), name=self.name)
        if self.retrieval.index or self.retrieval.address:
            await self.retriever.search("ready", 1)


@asynccontextmanager
async def start_job(retrieval: RetrievalSettings, deadline: float) -> AsyncIterator[Job]:
    job = Job(retrieval, deadline)
    try:
        yield job
    finally:
        for actor in job.actors:
            ray.kill(actor)
        await job.retriever.close()
        if retrieval.index:
            from retrieval_service.serving import remove

            # Not waited for without end: a signal to the whole process group has killed Serve as well.
            removing = threading.Thread(target=remove, args=[job.name], daemon=True)
            removing.start()
            await asyncio.to_thread(removing.join, REMOVAL_SECONDS)
