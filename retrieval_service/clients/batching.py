"""Many small concurrent calls as a few large ones. Clients and replicas both use it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Iterable, MutableMapping, Sequence
from typing import Any

import numpy as np

from deepcontrol_core.errors import UserError
from deepcontrol_core.evidence import Hit, Node
from retrieval_service.calls import MAX_DEPTH, Expand, Method, Search, clean


def cached[Key: Hashable, Value](
    cache: MutableMapping[Key, Value], keys: Sequence[Key], compute: Callable[[list[Key]], Iterable[Value]]
) -> list[Value]:
    """A value for each key. Those that the cache lacks are computed together, each once."""
    found = {key: cache[key] for key in keys if key in cache}
    if missing := [key for key in dict.fromkeys(keys) if key not in found]:
        for key, value in zip(missing, compute(missing), strict=True):
            # A row of a batch would keep the whole batch alive.
            cache[key] = found[key] = value.copy() if isinstance(value, np.ndarray) else value  # type: ignore[assignment]
    return [found[key] for key in keys]


class Batcher:
    """Sends what is waiting as soon as a slot is free: no delay when idle, large batches when busy."""

    def __init__(self, run: Callable[[list], Awaitable[Sequence]], size: int, slots: int) -> None:
        self.run, self.size, self.slots = run, size, slots
        self.waiting: deque[tuple[Any, asyncio.Future]] = deque()
        self.senders: set[asyncio.Task] = set()

    async def submit(self, items: Sequence) -> list:
        futures = [asyncio.get_running_loop().create_future() for _ in items]
        self.waiting.extend(zip(items, futures, strict=True))
        if len(self.senders) < self.slots:
            self.senders.add(asyncio.create_task(self._drain()))
        return [await futures[0]] if len(futures) == 1 else await asyncio.gather(*futures)

    async def _drain(self) -> None:
        try:
            while self.waiting:
                batch = [self.waiting.popleft() for _ in range(min(self.size, len(self.waiting)))]
                if wanted := [entry for entry in batch if not entry[1].done()]:
                    await self._send(wanted)
        finally:
            self.senders.discard(asyncio.current_task())

    async def _send(self, batch: list[tuple[Any, asyncio.Future]]) -> None:
        try:
            results = await self.run([item for item, _ in batch])
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
        except Exception as error:
            if isinstance(error, UserError) and len(batch) > 1:
                # One caller's mistake must not fail those who shared its batch.
                await self._send(batch[: len(batch) // 2])
                await self._send(batch[len(batch) // 2 :])
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)


class BatchedRetriever:
    """A `Retriever` on top of `_run`, which answers one batch."""

    batch_size = 256
    slots = 1

    def __init__(self) -> None:
        # Whatever belongs to an event loop or a process: not pickled, and dropped when the loop changes.
        self._live: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_live": {}}

    async def _run(self, method: Method, items: list) -> Sequence:
        raise NotImplementedError

    async def call(self, method: Method, items: Sequence) -> list:
        if self._live.get("loop") is not asyncio.get_running_loop():
            self._live = {"loop": asyncio.get_running_loop()}
        if method not in self._live:
            self._live[method] = Batcher(lambda batch: self._run(method, batch), self.batch_size, self.slots)
        return await self._live[method].submit(items)

    async def search(self, query: str, k: int) -> list[Hit]:
        return (await self.call("search", [Search(clean(query), min(k, MAX_DEPTH))]))[0]

    async def expand(self, node: str, query: str, limit: int) -> list[Node]:
        return (await self.call("expand", [Expand(node, clean(query), limit)]))[0]

    async def vectors(self, passages: Sequence[str]) -> np.ndarray:
        rows = await self.call("vectors", passages)
        return np.stack(rows) if rows else np.empty((0, 0), np.float32)

    async def background_distance(self) -> float:
        return (await self.call("background_distance", [None]))[0]

    async def close(self) -> None:
        """Release connections. A later call opens new ones."""
        self._live = {}
