"""OpenAI's chat interface, on top of an agent. The steps are the reasoning, and the answer is the content."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from deepcontrol.agent.answer import Answer
from deepcontrol.runs.trajectories import turn_text
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.records import Turn
from retrieval_service import calls
from retrieval_service.server.http_api import RequestGuard

# Not the retriever's: who may ask questions need not be allowed to read the whole corpus.
TOKEN_VARIABLE = "DEEPCONTROL_AGENT_TOKEN"
QUESTION_CHARACTERS = 32_000
STATUS = {UserError: 400, RetrievalError: 503}

# (question, temperature, seed) to each turn, and then the answer or what prevented one.
Event = Turn | Answer | UserError | RetrievalError
Events = Callable[[str, float, int], AsyncIterator[Event]]


class Part(BaseModel):
    text: str | None = None


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None


class Completion(BaseModel):
    messages: list[Message]
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    n: int | None = Field(None, ge=1, le=1)

    def question(self) -> str:
        content = next((m.content for m in reversed(self.messages) if m.role == "user"), None) or ""
        if isinstance(content, list):
            if any(part.text is None for part in content):
                raise UserError("The agent reads text only.")
            content = "\n".join(part.text or "" for part in content)
        if not 0 < len(content.strip()) <= QUESTION_CHARACTERS:
            raise UserError(
                f"The last user message must be a question of 1 to {QUESTION_CHARACTERS:,} characters."
            )
        return content


def _error(status: int, message: str) -> dict[str, Any]:
    return {
        "error": {"message": message, "type": "invalid_request_error" if status < 500 else "server_error"}
    }


class Guard(RequestGuard):
    """The retrieval service's checks, answered in OpenAI's shape."""

    def _refusal(self, request: Request) -> JSONResponse | None:
        if (refusal := super()._refusal(request)) is None:
            return None
        message = json.loads(bytes(refusal.body))["detail"].replace(calls.TOKEN_VARIABLE, TOKEN_VARIABLE)
        return JSONResponse(_error(refusal.status_code, message), refusal.status_code)


def create_api(events: Events, model: str, token_digest: bytes | None) -> FastAPI:
    api = FastAPI(title="DeepControl agent", version="1", redoc_url=None)
    api.add_middleware(Guard, token_digest=token_digest)
    started = int(time.time())

    @api.exception_handler(UserError)
    @api.exception_handler(RetrievalError)
    async def failed(request: Request, error: UserError | RetrievalError) -> Response:
        return JSONResponse(_error(STATUS[type(error)], str(error)), STATUS[type(error)])

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        problems = "; ".join(f"{list(each['loc'])}: {each['msg']}" for each in error.errors()[:5])
        return JSONResponse(_error(400, problems), 400)

    @api.post("/v1/chat/completions")
    async def complete(body: Completion) -> Response:
        """Answers the last user message."""
        seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
        stream = events(body.question(), body.temperature or 0.0, seed)
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        if not isinstance(first := await anext(stream), Turn):
            raise first  # type: ignore[misc]  # while a status can still be sent
        if body.stream:
            usage = bool((body.stream_options or {}).get("include_usage"))
            return StreamingResponse(_chunks(head, first, stream, usage), media_type="text/event-stream")
        last = [event async for event in stream][-1]
        if not isinstance(last, Answer):
            raise last  # type: ignore[misc]
        message = {
            "role": "assistant",
            "content": last.text or "",
            "reasoning_content": "".join(map(_step, last.turns)),
        }
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(last)}
        return JSONResponse(
            head | {"object": "chat.completion", "choices": [choice]} | _usage(last) | _citations(last)
        )

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        entry = {"id": model, "object": "model", "created": started, "owned_by": "deepcontrol"}
        return {"object": "list", "data": [entry]}

    @api.get("/health")
    async def health() -> str:
        return "ok"

    return api


async def _chunks(
    head: dict[str, Any], first: Turn, rest: AsyncIterator[Event], usage: bool
) -> AsyncIterator[str]:
    def chunk(delta: dict[str, str] | None, finish: str | None = None, **more: Any) -> str:
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
        return (
            f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': choices} | more)}\n\n"
        )

    yield chunk({"role": "assistant", "reasoning_content": _step(first)})
    async for event in rest:
        if isinstance(event, Turn):
            yield chunk({"reasoning_content": _step(event)})
        elif isinstance(event, Answer):
            yield chunk({"content": event.text or ""})
            yield chunk({}, _finish_reason(event), **_citations(event))
            if usage:
                yield chunk(None, **_usage(event))
        else:
            yield f"data: {json.dumps(_error(STATUS[type(event)], str(event)))}\n\n"
    yield "data: [DONE]\n\n"


def _step(turn: Turn) -> str:
    return turn_text(turn.text, turn.reply) + "\n"


def _finish_reason(answer: Answer) -> str:
    return "stop" if answer.end == "answered" else "length"


def _citations(answer: Answer) -> dict[str, Any]:
    return {"citations": [asdict(citation) for citation in answer.citations]}


def _usage(answer: Answer) -> dict[str, Any]:
    read, written = answer.tokens - answer.sampled_tokens, answer.sampled_tokens
    return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": answer.tokens}}
