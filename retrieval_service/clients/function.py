"""The Retriever seam: a user's own search function, with trees and vectors added as for Search-R1."""

import asyncio
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.extensions import call_with_deadline, load_function
from retrieval_service.clients.search_r1 import Found, SearchR1Retriever, as_found

FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")  # A port would start with a digit.
SETTING = "retrieval.address"


class FunctionRetriever(SearchR1Retriever):
    """Calls `function(query, k)`. An async one gets a batch's calls at once, and a plain one in turn."""

    batch_size = 16
    slots = 1

    def __init__(self, address: str, deadline: float, retries: int, encoder: str) -> None:
        super().__init__(address, "", deadline, retries, encoder)
        load_function(address, SETTING)  # Each process that gets a copy loads it again, by its name.

    async def _rank(self, queries: list[str], topk: int) -> list[list[Found]]:
        function = load_function(self.address, SETTING)

        async def rank(query: str) -> list[Found]:
            return self._checked(await call_with_deadline(lambda: function(query, topk), self.deadline))[
                :topk
            ]

        if inspect.iscoroutinefunction(function):
            return await asyncio.gather(*map(rank, queries))
        return [await rank(query) for query in queries]

    def _checked(self, results: Any) -> list[Found]:
        if isinstance(results, Iterable) and not isinstance(results, str | Mapping):
            results = [{"text": each} if isinstance(each, str) else each for each in results]
            if all(map(_is_passage, results)):
                return [as_found(each, 1 / rank) for rank, each in enumerate(results, 1)]
        raise UserError(
            f"{SETTING}: {self.address} returned {results!r:.200}. Return a list, best first, of texts or of "
            "dicts with `text`, and optionally `title` and `id`."
        )


def _is_passage(result: Any) -> bool:
    return (
        isinstance(result, Mapping)
        and isinstance(result.get("contents", result.get("text")), str)
        and isinstance(result.get("title", ""), str)
    )
