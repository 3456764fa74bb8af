"""A chat request in OpenAI's format. Each field is honoured, cannot affect the answer, or is refused."""

import secrets
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from deepcontrol_core.errors import UserError

QUESTION_CHARACTERS = 32_000

# These label a request, or only tune what is refused below.
_WITHOUT_EFFECT = {
    *("model", "user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("service_tier", "parallel_tool_calls"),
}
# These are accepted at the values that describe what the agent does anyway.
_FIXED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "n": (1,),
    "top_p": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "store": (False,),
}


class Asked(NamedTuple):
    """What a replica needs to answer a request."""

    question: str
    temperature: float
    seed: int
    max_tokens: int | None  # of the answer; the protocol limits the steps
    history: tuple[str, ...] = ()  # the earlier questions and answers, in turn


class Part(BaseModel):
    text: str | None = None


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text or "" for part in self.content)
        return self.content or ""


class Completion(BaseModel, extra="allow"):
    messages: list[Message]
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: str | list[str] | None = None

    def asked(self) -> Asked:
        """Raises `UserError` if the request asks for anything that the agent cannot do."""
        if refused := self._unsupported():
            raise UserError(
                f"The agent cannot honour {', '.join(refused)}. It runs its own searches and answers "
                "once, in plain text. Leave that out of the request."
            )
        seed = secrets.randbits(32) if self.seed is None else self.seed % 2**32
        limit = self.max_completion_tokens or self.max_tokens
        return Asked(self._question(), self.temperature or 0.0, seed, limit, self._history())

    def content(self, answer: str | None) -> str:
        """Returns the answer up to the first of the stop sequences."""
        text = answer or ""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return text[: min((text.index(stop) for stop in stops if stop and stop in text), default=None)]

    def _unsupported(self) -> list[str]:
        given = {name: value for name, value in (self.model_extra or {}).items() if value is not None}
        harmless = set(_WITHOUT_EFFECT)
        if given.get("tool_choice") == "none":
            harmless.add("tools")
        if not self.temperature:  # The likeliest token is within any nucleus.
            harmless.add("top_p")
        return [
            f"`{name[:40]}`"
            for name, value in given.items()
            if name not in harmless and value not in _FIXED.get(name, ())
        ][:10]

    def _history(self) -> tuple[str, ...]:
        """Returns each earlier user message that was answered, followed by its answer."""
        exchanges = pairwise(message for message in self.messages if message.role in ("user", "assistant"))
        answered = [pair for pair in exchanges if (pair[0].role, pair[1].role) == ("user", "assistant")]
        return tuple(message.text for pair in answered for message in pair)

    def _question(self) -> str:
        turns = [message for message in self.messages if message.role not in ("system", "developer")]
        if not turns or turns[-1].role != "user":
            raise UserError("End `messages` with a user's question. The agent cannot continue a reply.")
        parts, content = turns[-1].content, turns[-1].text
        if isinstance(parts, list) and any(part.text is None for part in parts):
            raise UserError("The agent reads text only.")
        if not 0 < len(content.strip()) <= QUESTION_CHARACTERS:
            raise UserError(
                f"The last user message must be a question of 1 to {QUESTION_CHARACTERS:,} characters."
            )
        return content
