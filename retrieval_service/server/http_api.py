"""The service's HTTP interface, on top of any retriever."""

import base64
import hashlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Sequence
from typing import Annotated, Any, Self

from fastapi import Body, FastAPI, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.types import ASGIApp, Receive, Scope, Send

from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.evidence import Hit, Node
from retrieval_service import calls
from retrieval_service.calls import Expand, Search
from retrieval_service.clients.batching import BatchedRetriever

OPEN_PATHS = "/health", "/ready", "/docs", "/openapi.json"
DOCS_FILES = "/docs/files"
Items = Body(max_length=calls.MAX_ITEMS)
DESCRIPTION = f"""Search and expand over evidence trees.

A request may hold {calls.MAX_BODY_BYTES // 2**20} MiB and {calls.MAX_ITEMS:,} items, and ask for
{calls.MAX_RESULTS:,} results in all. A query counts up to its first {calls.QUERY_CHARACTERS:,} characters,
and ranks at most {calls.MAX_DEPTH:,} passages. A hit lists at most {calls.MAX_HIT_PASSAGES} of them."""


class Retrieve(BaseModel):
    queries: list[str] | None = Field(None, max_length=calls.MAX_ITEMS, description="As Search-R1 sends them")
    query: str | None = Field(None, description="In place of `queries`, as SkyRL sends it")
    topk: int | None = Field(None, ge=0, description="3 if missing or 0")
    return_scores: bool = False

    # If other fields were allowed, a misnamed `top_k` would silently give three results.
    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"queries": ["refunds"], "topk": 3}]}
    )

    @model_validator(mode="after")
    def _one_of_both(self) -> Self:
        if (self.queries is None) == (self.query is None):
            raise ValueError("Send either `queries`, a list, or one `query`.")
        return self

    def searches(self) -> list[Search]:
        queries = [self.query] if self.query is not None else self.queries or []
        return [Search(query, self.topk or 3) for query in queries]


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def token_for(host: str, variable: str = calls.TOKEN_VARIABLE) -> bytes | None:
    """The digest of the token that the service will demand; Serve stores its arguments in the clear."""
    token = os.environ.get(variable, "").strip()
    if not token and not is_loopback(host):
        raise UserError(
            f"Listening on {host} needs a token. Set {variable} to a secret, such as "
            "the output of `openssl rand -hex 32`, here and for every client."
        )
    return digest(token) if token else None


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}. Choose another.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _refuse(status: int, detail: str) -> JSONResponse:
    return JSONResponse({"detail": detail}, status)


def _token(request: Request) -> str:
    """Search-R1's client sets no header, but sends the password of `http://x:TOKEN@host` as basic auth."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""


class RequestGuard:
    """Turns a request away before its body is read."""

    def __init__(self, app: ASGIApp, token_digest: bytes | None) -> None:
        self.app, self.token_digest = app, token_digest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        checked = scope["type"] == "http" and not (path in OPEN_PATHS or path.startswith(f"{DOCS_FILES}/"))
        refusal = self._refusal(Request(scope)) if checked else None
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, request: Request) -> JSONResponse | None:
        if self.token_digest:
            if not hmac.compare_digest(digest(_token(request)), self.token_digest):
                return _refuse(401, "Send the service's token as `Authorization: Bearer TOKEN`.")
        elif not is_loopback(request.url.hostname or ""):
            # A web page could otherwise read the corpus, by pointing its own name at 127.0.0.1.
            return _refuse(403, f"Use 127.0.0.1 or localhost, or serve with {calls.TOKEN_VARIABLE} set.")
        if "transfer-encoding" in request.headers:
            return _refuse(411, "Send a Content-Length.")
        if int(request.headers.get("content-length", 0)) > calls.MAX_BODY_BYTES:
            return _refuse(413, f"A request may hold {calls.MAX_BODY_BYTES:,} bytes. Send several.")
        return None


def documented_api(title: str, description: str) -> FastAPI:
    """Returns an API whose `/docs` page needs no network and has a place for the token."""
    token = Security(HTTPBearer(scheme_name="Token", auto_error=False))  # `RequestGuard` checks it.
    return FastAPIOffline(
        title=title,
        version="1",
        description=description,
        redoc_url=None,
        static_url=DOCS_FILES,
        dependencies=[token],
    )


def _within_limit(items: Sequence[Search | Expand]) -> Sequence[Search | Expand]:
    if calls.results_asked(items) > calls.MAX_RESULTS:
        raise UserError(f"A request may ask for {calls.MAX_RESULTS:,} results in all. Send several.")
    return items


def create_api(retriever: BatchedRetriever, probe: BatchedRetriever, token_digest: bytes | None) -> FastAPI:
    """`probe` reaches the same replicas, but gives up quickly."""
    api = documented_api("DeepControl retrieval", DESCRIPTION)
    api.add_middleware(RequestGuard, token_digest=token_digest)

    @api.exception_handler(UserError)
    @api.exception_handler(RetrievalError)
    async def failed(request: Request, error: Exception) -> Response:
        return _refuse(422 if isinstance(error, UserError) else 503, str(error))

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        if isinstance(error.body, bytes):  # as `curl -d` sends it
            return _refuse(422, "Send JSON, with the header `Content-Type: application/json`.")
        # FastAPI's own answer would repeat the whole input.
        return _refuse(422, "; ".join(f"{list(each['loc'])}: {each['msg']}" for each in error.errors()[:5]))

    @api.post("/retrieve", response_model=dict[str, list[list[dict[str, Any]]]])
    async def retrieve(body: Retrieve) -> Response:
        """Search-R1's call: the best passages for each query, as `{id, contents}`."""
        searches = _within_limit(body.searches())

        def entry(name: str, contents: str, score: float) -> dict[str, Any]:
            document = {"id": name, "contents": contents}
            return {"document": document, "score": score} if body.return_scores else document

        rankings = await retriever.call("retrieve", searches)
        return JSONResponse({"result": [[entry(*found) for found in ranking] for ranking in rankings]})

    @api.post("/search")
    async def search(searches: Annotated[list[Search], Items]) -> list[list[Hit]]:
        """For each query, the best `k` sources."""
        return await retriever.call("search", _within_limit(searches))

    @api.post("/expand")
    async def expand(expansions: Annotated[list[Expand], Items]) -> list[list[Node]]:
        """For each node, its first `limit` children, best match first."""
        return await retriever.call("expand", _within_limit(expansions))

    @api.post("/vectors")
    async def vectors(passages: Annotated[list[str], Items]) -> list[str]:
        """For each passage's node id, its unit vector: little-endian float32 in base 64."""
        return [base64.b64encode(row.tobytes()).decode() for row in await retriever.call("vectors", passages)]

    @api.get("/background_distance")
    async def background_distance() -> float:
        """1 minus the mean cosine of random pairs of passages."""
        return await retriever.background_distance()

    @api.get("/health")
    async def health() -> str:
        """Answers as long as the server runs."""
        return "ok"

    @api.get("/ready")
    async def ready() -> str:
        """Answers 503 until a replica has its index open."""
        await probe.call("ping", [None])
        return "ready"

    return api
