"""The two ways to get a `Retriever`. Either can be pickled, and used under one event loop after another."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from deepcontrol_core.errors import UserError
from retrieval_service.calls import TOKEN_VARIABLE
from retrieval_service.clients.batching import BatchedRetriever
from retrieval_service.clients.function import FUNCTION, FunctionRetriever
from retrieval_service.clients.local import LocalRetriever
from retrieval_service.clients.remote import DEADLINE, RETRIES, HttpRetriever, ServeRetriever
from retrieval_service.clients.search_r1 import SearchR1Retriever
from retrieval_service.index.manifest import DEFAULT_ENCODER, read_manifest
from retrieval_service.rankers.hardware import Hardware


def connect(
    address: str, *, deadline: float = DEADLINE, retries: int = RETRIES, encoder: str = DEFAULT_ENCODER
) -> BatchedRetriever:
    """The service at a URL or under a Serve application's name; at a URL ending in /retrieve, Search-R1's.

    An address of the form `module:name` is a user's search function.

    Nothing is contacted before the first call. A call that has no answer after `deadline` seconds or
    `retries` retries raises `RetrievalError`; one that is refused, as for a wrong token, `UserError`.
    `encoder` is for Search-R1 servers only: they give no vectors, so passages are embedded here.
    """
    if FUNCTION.fullmatch(address):
        return FunctionRetriever(address, deadline, retries, encoder)
    if ":" not in address and "/" not in address:
        return ServeRetriever(address, deadline, retries)
    try:
        url = urlsplit(address := address.strip().rstrip("/"))
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError(address)
    except ValueError:
        raise UserError(f"{address!r} is no retriever's address. Write it as http://HOST:PORT.") from None
    if "@" in url.netloc:  # an address ends up in messages and in a run's saved settings
        raise UserError(f"Take the password out of the retriever's address, and set {TOKEN_VARIABLE} to it.")
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if url.path.endswith("/retrieve"):
        return SearchR1Retriever(address, token, deadline, retries, encoder)
    return HttpRetriever(address, token, deadline, retries)


def open_local(index: Path, *, gpus: int = 0, memory_gb: float | None = None) -> LocalRetriever:
    """The index, in this process."""
    return LocalRetriever(index.resolve(), read_manifest(index), Hardware(gpus, memory_gb=memory_gb))
