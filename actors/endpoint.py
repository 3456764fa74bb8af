"""A policy behind an OpenAI-compatible chat endpoint, for evaluation. It gives text, and no tokens."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import openai

from actors.chat import Chat
from actors.engines.interface import Generation
from actors.episode import Episode, PolicyError
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import is_thinking
from deepcontrol_core.settings import ProtocolSettings

# Not OPENAI_API_KEY, which would then go to whichever endpoint is named.
KEY_VARIABLE = "DEEPCONTROL_ENDPOINT_KEY"
RETRIES = 3
HIDDEN_TOKENS = 8192
SHORTEST_SECRET = 6  # A placeholder key such as "x" must not be cut out of answers.
_PIECE = re.compile(r" ?[A-Za-z]{1,8}| ?[^\w\s]{1,2}|\s+|.")


class Pieces:
    """Stands in for the endpoint's tokenizer: pieces of about a token's length, numbered as they appear."""

    name_or_path, chat_template = "", "endpoint"
    eos_token_id = None

    def __init__(self) -> None:
        self.added_tokens_decoder: dict[int, Any] = {}
        self._numbers: dict[str, int] = {}
        self._pieces: list[str] = []

    def __call__(self, text: str, **options: Any) -> dict[str, list]:
        found = list(_PIECE.finditer(text))
        return {"input_ids": [self.number(m[0]) for m in found], "offset_mapping": [m.span() for m in found]}

    def number(self, piece: str) -> int:
        if piece not in self._numbers:
            self._numbers[piece] = len(self._pieces)
            self._pieces.append(piece)
        return self._numbers[piece]

    def decode(self, tokens: Sequence[int], **options: Any) -> str:
        return "".join(self._pieces[token] for token in tokens)

    def get_chat_template(self, **options: Any) -> str:
        return self.chat_template

    def apply_chat_template(self, messages: list[dict[str, str]], **options: Any) -> str:
        return "".join(message["content"] for message in messages if message["role"] != "system")


def endpoint_chat(protocol: ProtocolSettings) -> Chat:
    if protocol.format not in ("auto", "tags"):
        raise UserError("A model behind an endpoint is asked to write tags. Set protocol.format=tags.")
    return Chat(Pieces(), replace(protocol, format="tags"))


class EndpointPolicy:
    """Its episodes need an `endpoint_chat`."""

    def __init__(self, url: str, model: str) -> None:
        self.model = model
        key, parts = os.environ.get(KEY_VARIABLE, "").strip(), urlsplit(url)
        self.client = openai.AsyncOpenAI(base_url=url, api_key=key or "none", max_retries=RETRIES)
        self._secrets = [secret for secret in (key, parts.password, parts.query) if secret]
        self._is_reasoner = False

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        try:
            response = await self._complete(_messages(episode), max_tokens)
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(
                f"The endpoint refused {self.model} with HTTP {error.status_code}: "
                f"{self._hidden(error.body)[:300]}. "
                f"Check the URL (it usually ends in /v1), the model's name and {KEY_VARIABLE}."
            ) from None
        except openai.APIError as error:
            said = f"{error}: {error.body}" if error.body else error
            raise PolicyError(f"The endpoint failed. {self._hidden(said)[:300]}") from None
        if not getattr(response, "choices", None):
            raise PolicyError(f"The endpoint's answer is no chat completion: {self._hidden(response)[:200]}")
        message, chat = response.choices[0].message, episode.chat
        text = self._hidden(_as_tags(message.tool_calls[0]) if message.tool_calls else message.content or "")
        closings = re.finditer("|".join(chat.format.stop_strings), text)
        ends = (match.end() for match in closings if not is_thinking(text[: match.end()]))
        tokens = chat.encode(text[: next(ends, None)])
        if len(tokens) > max_tokens:  # the server kept the limit in real tokens, so nothing is cut
            tokens[max_tokens - 1 :] = [chat.tokenizer.number(chat.decode(tokens[max_tokens - 1 :]))]
        return Generation(tokens, [0.0] * len(tokens))

    async def _complete(self, messages: list[Any], max_tokens: int) -> Any:
        """No stop strings are sent, because a server would also stop inside a thought, and drop the tag."""
        create = partial(self.client.chat.completions.create, model=self.model, messages=messages)
        if not self._is_reasoner:
            try:
                return await create(temperature=0, max_tokens=max_tokens)
            except openai.BadRequestError as error:
                if error.param not in ("max_tokens", "temperature") and "max_completion_tokens" not in str(
                    error
                ):
                    raise
        # A reasoning model takes no temperature, and its limit also covers its hidden thoughts.
        response = await create(max_completion_tokens=max_tokens + HIDDEN_TOKENS)
        self._is_reasoner = True
        return response

    def _hidden(self, said: object) -> str:
        """Returns what the endpoint said without our secrets, since it ends up in files."""
        text = str(said)
        for secret in self._secrets:
            text = text.replace(secret, "[hidden]") if len(secret) >= SHORTEST_SECRET else text
        return text


def _as_tags(call: Any) -> str:
    """Returns a structured tool call as the action that it stands for."""
    name, content = call.function.name, call.function.arguments
    with suppress(ValueError, AttributeError, TypeError):
        (value,) = json.loads(content).values()
        if name in ("search", "answer"):
            content = value
        elif name == "expand":
            content = json.dumps({"doc_ids": value})
    return f"<{name}>{content}</{name}>"


def _messages(episode: Episode) -> list[Any]:
    def user(text: str) -> dict[str, str]:
        return {"role": "user", "content": text.replace("<|", "< |")}  # the usual shape of a special token

    system, turns = episode.protocol.templates.system, episode.turns
    messages = [{"role": "system", "content": system}] if system else []
    messages.append(user(episode.chat.decode(episode.tokens[: turns[0].start if turns else None])))
    for turn in turns:
        messages += [{"role": "assistant", "content": turn.text}, user(turn.reply)]
    return messages
