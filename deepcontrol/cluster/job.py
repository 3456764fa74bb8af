"""Starts a job's actors and its retrieval service, and ends them."""

import asyncio
import hashlib
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from deepcontrol.cluster.background import in_background
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.settings import RetrievalSettings
from retrieval_service import client

REMOVAL_SECONDS = 10


class Job:
    """Owns what it starts. Its name prefixes each actor's in the dashboard."""

    def __init__(self, retrieval: RetrievalSettings, deadline: float, folder: Path | None = None) -> None:
        self.name = f"deepcontrol-{secrets.token_hex(3)}"
        # A killed job leaves its service on the cluster. Named after the locked folder, it is found again.
        place = hashlib.sha256(f"{socket.gethostname()}:{folder}".encode()).hexdigest()[:12]
        self.service = f"deepcontrol-{place}" if folder else self.name
        self.retrieval = retrieval
        self.deadline = deadline
        self.actors: list[Any] = []
        self.resources = ExitStack()  # given back after the actors have ended
        self.retriever: Retriever = client.connect(
            retrieval.address or self.service, encoder=retrieval.encoder
        )

    async def call[Result](self, what: str, call: Awaitable[Result]) -> Result:
        """An actor's answer, or an error that says which actor failed at what."""
        try:
            return await asyncio.wait_for(call, self.deadline)
        except TimeoutError:
            raise TrainingError(f"{what} took over {self.deadline:g} s (train.deadline).") from None
        except asyncio.CancelledError:
            if isinstance(call, ray.ObjectRef):  # or Ray would retry it, loudly, when the actor is ended
                ray.cancel(call)
            raise
        except ray.exceptions.RayActorError as error:
            raise TrainingError(f"{what} failed, because its process died. {error}") from None

    async def start_retrieval(self) -> None:
        """Deploys a private service unless there is an address, and waits for an answer."""
        if self.retrieval.index:
            from retrieval_service.server.app import deploy
            from retrieval_service.server.deployment import remove

            index, what = Path(self.retrieval.index), "The retrieval service: starting"
            await self.call(what, in_background(lambda: remove(self.service)))
            await self.call(what, in_background(lambda: deploy(index, name=self.service)))
        if self.retrieval.index or self.retrieval.address:
            await self.retriever.search("ready", 1)


@asynccontextmanager
async def start_job(
    retrieval: RetrievalSettings, deadline: float, folder: Path | None = None
) -> AsyncIterator[Job]:
    job = Job(retrieval, deadline, folder)
    try:
        yield job
    finally:
        for actor in job.actors:
            ray.kill(actor)
        job.resources.close()
        await job.retriever.close()
        if retrieval.index:
            from retrieval_service.server.deployment import remove

            # Not waited for without end: a signal to the whole process group has killed Serve as well.
            with suppress(Exception):  # the next job in this folder removes a service that is left
                await asyncio.wait_for(in_background(lambda: remove(job.service)), REMOVAL_SECONDS)
