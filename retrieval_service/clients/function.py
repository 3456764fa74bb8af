"""The Retriever seam: a user's own search function, with trees and vectors added as for Search-R1."""

import inspect
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from deepcontrol_core.errors import UserError
from deepcontrol_core.extensions import call_with_deadline, load_function
from retrieval_service.clients.search_r1 import Found, SearchR1Retriever, as_found

FUNCTION = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")  # A port would start with a digit.
SETTING = "retrieval.address"
CONCURRENCY = 16


class FunctionRetriever(SearchR1Retriever):
    """Calls `function(query, k)`. A plain one gets one call at a time, since it runs in a thread."""

    batch_size = 1  # A query that makes it raise must fail no other.

    def __init__(self, address: str, deadline: float, retries: int, encoder: str) -> None:
        super().__init__(address, "", deadline, retries, encoder)
        # Each process that gets a copy loads the function again, by its name.
        self.slots = CONCURRENCY if inspect.iscoroutinefunction(load_function(address, SETTING)) else 1

    async def _rank(self, queries: list[str], topk: int) -> list[list[Found]]:
        function = load_function(self.address, SETTING)
        results = [
            await call_with_deadline(partial(function, query, topk), self.deadline) for query in queries
        ]
        return [self._checked(each)[:topk] for each in results]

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
