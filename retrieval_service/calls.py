"""The calls that the service answers, and their limits. Each method takes a list and answers every item."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, with_config

TOKEN_VARIABLE = "DEEPCONTROL_RETRIEVAL_TOKEN"
MAX_ITEMS = 16_384  # in one request
MAX_RESULTS = 131_072  # in one response: as `results_asked` counts them
MAX_BODY_BYTES = 16 * 2**20
MAX_HEAD_BYTES = 2**20
TRANSFER_SECONDS = 60  # for a client to send a request, or to take an answer
MAX_DEPTH = 2048  # passages ranked for one query
# A few fixed depths, so that queries batch together and no result depends on its batch.
DEPTHS = 32, 256, MAX_DEPTH
MAX_HIT_PASSAGES = 16
QUERY_CHARACTERS = 2000

Method = Literal["search", "retrieve", "expand", "vectors", "background_distance", "ping"]


@with_config(extra="forbid")  # or `topk`, as /retrieve calls it, would silently give five
@dataclass(frozen=True)
class Search:
    query: str
    k: Annotated[int, Field(ge=0)] = 5


@with_config(extra="forbid")
@dataclass(frozen=True)
class Expand:
    node: str
    query: str = ""
    limit: Annotated[int, Field(ge=0)] = 5


def results_asked(items: Sequence[Search | Expand]) -> int:
    """Each counts for at most `MAX_DEPTH`, so that a large number can stand for "all"."""
    return sum(min(item.k if isinstance(item, Search) else item.limit, MAX_DEPTH) for item in items)


def clean(query: str) -> str:
    """The part of a query that counts. Half a surrogate pair, which JSON allows, would stop a tokenizer."""
    return query.strip()[:QUERY_CHARACTERS].encode(errors="replace").decode()
