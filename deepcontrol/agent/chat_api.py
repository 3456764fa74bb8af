"""OpenAI's chat interface, on top of an agent. The steps are the reasoning, and the answer is the content."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse

from deepcontrol.agent.answer import Answer
from deepcontrol.agent.chat_request import Asked, Completion
from deepcontrol.runs.trajectories import turn_text
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.records import Turn
from retrieval_service import calls
from retrieval_service.server.http_api import RequestGuard, documented_api

# Not the retriever's: who may ask questions need not be allowed to read the whole corpus.
TOKEN_VARIABLE = "DEEPCONTROL_AGENT_TOKEN"
ANSWER_SECONDS = 600
STATUS = {UserError: 400, RetrievalError: 503, TimeoutError: 504}

# A request gives each turn, and then the answer or what prevented one.
Event = Turn | Answer | UserError | RetrievalError | TimeoutError
Events = Callable[[Asked], AsyncIterator[Event]]


async def _in_time(stream: AsyncIterator[Event]) -> AsyncIterator[Event]:
    """Passes events on until the deadline, which cancels the episode."""
    deadline = asyncio.get_running_loop().time() + ANSWER_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                event = await anext(stream, None)
        except TimeoutError:
            yield TimeoutError(f"The agent did not answer within {ANSWER_SECONDS} seconds.")
            return
        if event is None:
            return
        yield event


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
    api = documented_api("DeepControl agent", "A search agent behind OpenAI's chat interface.")
    api.add_middleware(Guard, token_digest=token_digest)
    started = int(time.time())

    @api.exception_handler(UserError)
    @api.exception_handler(RetrievalError)
    @api.exception_handler(TimeoutError)
    async def failed(request: Request, error: Exception) -> Response:
        return JSONResponse(_error(STATUS[type(error)], str(error)), STATUS[type(error)])

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        problems = "; ".join(f"{list(each['loc'])}: {each['msg']}" for each in error.errors()[:5])
        return JSONResponse(_error(400, problems), 400)

    @api.post("/v1/chat/completions")
    async def complete(body: Completion) -> Response:
        """Answers the last user message."""
        stream = _in_time(events(body.asked()))
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        if not isinstance(first := await anext(stream), Turn):
            raise first  # type: ignore[misc]  # while a status can still be sent
        if body.stream:
            return StreamingResponse(_chunks(head, first, stream, body), media_type="text/event-stream")
        last = [event async for event in stream][-1]
        if not isinstance(last, Answer):
            raise last  # type: ignore[misc]
        message = {
            "role": "assistant",
            "content": body.content(last.text),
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
    head: dict[str, Any], first: Turn, rest: AsyncIterator[Event], body: Completion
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
            yield chunk({"content": body.content(event.text)})
            yield chunk({}, _finish_reason(event), **_citations(event))
            if (body.stream_options or {}).get("include_usage"):
                yield chunk(None, **_usage(event))
        else:
            yield f"data: {json.dumps(_error(STATUS[type(event)], str(event)))}\n\n"
    yield "data: [DONE]\n\n"


def _step(turn: Turn) -> str:
    return turn_text(turn.text, turn.reply) + "\n"


def _finish_reason(answer: Answer) -> str:
    return "stop" if answer.end == "answered" else "length"


def _citations(answer: Answer) -> dict[str, Any]:
    citations = [asdict(citation) for citation in answer.citations]
    return {"citations": citations, "abstained": answer.abstained, "question": answer.question}


def _usage(answer: Answer) -> dict[str, Any]:
    read, written = answer.tokens - answer.sampled_tokens, answer.sampled_tokens
    return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": answer.tokens}}
