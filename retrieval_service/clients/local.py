"""An index in this process, behind the `Retriever` interface. A replica of the service is one of these."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from retrieval_service.calls import Method
from retrieval_service.clients.batching import BatchedRetriever
from retrieval_service.index.manifest import Manifest
from retrieval_service.index.opened import Index
from retrieval_service.rankers.hardware import Hardware


class LocalRetriever(BatchedRetriever):
    def __init__(self, index: Path, manifest: Manifest, hardware: Hardware) -> None:
        super().__init__()
        self.arguments = index, manifest, hardware
        # One thread owns the ranker, which is not thread-safe, and the event loop stays free for health
        # checks. Embedding on demand is slow, so it gets a thread of its own and holds up no search.
        self.ranking, self.embedding = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.index = self.ranking.submit(Index, *self.arguments).result()

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalRetriever, self.arguments

    async def _run(self, method: Method, items: list) -> Sequence:
        if method == "ping":
            return items
        owner = self.embedding if method in ("vectors", "background_distance") else self.ranking
        return await asyncio.wrap_future(owner.submit(getattr(self.index, method), items))
