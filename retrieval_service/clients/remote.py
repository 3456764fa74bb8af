"""Retrievers in another process: deadlines and retries, and the two ways to reach the service."""

import asyncio
import base64
import json
import logging
import random
from collections.abc import Sequence
from typing import Any

import aiohttp
import numpy as np
from pydantic import TypeAdapter

from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.evidence import Hit, Node
from retrieval_service.calls import MAX_RESULTS, TOKEN_VARIABLE, Method, results_asked
from retrieval_service.clients.batching import BatchedRetriever

DEADLINE = 180.0  # seconds for a call, its wait and its retries included
RETRIES = 5  # after pauses of about 0.5, 1, 2, 4 and 8 seconds: time for a replica to restart
HITS, NODES = TypeAdapter(list[list[Hit]]), TypeAdapter(list[list[Node]])


class RemoteRetriever(BatchedRetriever):
    batch_size = 128
    slots = 4

    def __init__(self, address: str, deadline: float = DEADLINE, retries: int = RETRIES) -> None:
        super().__init__()
        self.address, self.deadline, self.retries = address, deadline, retries

    async def call(self, method: Method, items: Sequence) -> list:
        try:
            async with asyncio.timeout(self.deadline):
                return await super().call(method, items)
        except TimeoutError:
            raise RetrievalError(
                f"The retriever {self.address} did not answer {method} in {self.deadline:g} seconds."
            ) from None

    async def _attempt(self, method: Method, items: list) -> Sequence:
        raise NotImplementedError

    async def _run(self, method: Method, items: list) -> Sequence:
        for retry in range(self.retries + 1):
            if retry:
                await asyncio.sleep(min(2 ** (retry - 2), 8) * random.uniform(1, 1.25))
            try:
                # A third each, so that one replica that hangs does not use up the whole deadline.
                async with asyncio.timeout(self.deadline / 3):
                    results = await self._attempt(method, items)
                if len(results) == len(items):
                    return results
                reason = f"{len(results)} answers to {len(items)} requests"
            except UserError:
                raise
            except Exception as error:
                cause = getattr(error, "cause", None) or error
                reason = f"{type(cause).__name__}: {str(cause)[:300]}".removesuffix(": ")
        raise RetrievalError(f"The retriever {self.address} failed {method} {retry + 1} times. {reason}")


class ServeRetriever(RemoteRetriever):
    """Reaches a Serve application by name, from anywhere in its cluster."""

    async def _attempt(self, method: Method, items: list) -> Sequence:
        if "handle" not in self._live:
            # One look-up for all who wait; it blocks, so it runs in a thread.
            self._live["handle"] = asyncio.create_task(asyncio.to_thread(self._find))
        try:
            handle = await asyncio.shield(self._live["handle"])
        except Exception:
            self._live.pop("handle", None)
            raise
        answer = await handle.call.remote(method, items)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _find(self) -> Any:
        import ray

        if not ray.is_initialized():
            raise UserError(f"{self.address!r} is no http(s) URL, and no Ray cluster is connected.")
        from ray import serve

        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        try:
            return serve.get_deployment_handle("Replica", self.address)
        except KeyError:
            raise RetrievalError("No retrieval service has that name. `serve status` lists them.") from None


class HttpRetriever(RemoteRetriever):
    def __init__(self, address: str, token: str, deadline: float, retries: int) -> None:
        super().__init__(address, deadline, retries)
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    async def _attempt(self, method: Method, items: list) -> Sequence:
        url = f"{self.address}/{method}"
        if method == "background_distance":
            return [float(await self._request("GET", url))] * len(items)
        if method == "vectors":
            encoded = await self._request("POST", url, items)
            return [np.frombuffer(base64.b64decode(vector), "<f4") for vector in encoded]
        if results_asked(items) > MAX_RESULTS:
            half = len(items) // 2
            return [*await self._attempt(method, items[:half]), *await self._attempt(method, items[half:])]
        answer = await self._request("POST", url, [vars(item) for item in items])
        return (HITS if method == "search" else NODES).validate_python(answer)

    async def _request(self, verb: str, url: str, body: Any = None) -> Any:
        if "session" not in self._live:
            session = self._live["session"] = aiohttp.ClientSession(headers=self.headers)
            self._live["closer"] = asyncio.create_task(_close_with_loop(session))
        async with self._live["session"].request(verb, url, json=body, allow_redirects=False) as response:
            status, text = response.status, await response.text()
        if status == 200:
            return json.loads(text)
        text = " ".join(text.split())[:300]  # another kind of server answers with a whole page
        if status == 401:
            raise UserError(f"{url} wants its token. Set {TOKEN_VARIABLE} to the value that it was given.")
        if status < 500 and status not in (408, 429):
            raise UserError(f"{url} refused the request with HTTP {status}: {text}")
        raise RetrievalError(f"HTTP {status} {text}")

    async def close(self) -> None:
        if "session" in self._live and self._live["loop"] is asyncio.get_running_loop():
            self._live["closer"].cancel()
            await self._live["session"].close()
        await super().close()


async def _close_with_loop(session: aiohttp.ClientSession) -> None:
    """`asyncio.run` cancels this as it ends, which is the last chance to close the loop's connections."""
    async with session:
        await asyncio.Event().wait()
