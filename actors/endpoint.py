"""A policy behind an OpenAI-compatible chat endpoint. It gives text, and no tokens."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from actors.chat import Chat
from actors.endpoint_client import EndpointClient, chat_messages
from actors.engines.interface import Generation
from actors.episode import Episode
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import is_thinking
from deepcontrol_core.settings import ProtocolSettings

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


@dataclass(frozen=True)
class EndpointPolicy:
    """Its episodes need an `endpoint_chat`."""

    client: EndpointClient

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        chat, turns = episode.chat, episode.turns
        texts = [chat.decode(episode.tokens[: turns[0].start if turns else None])]
        texts += [text for turn in turns for text in (turn.text, turn.reply)]
        message = await self.client.reply(chat_messages(texts, chat.protocol.templates.system), max_tokens)
        said = _as_tags(message.tool_calls[0]) if message.tool_calls else message.content or ""
        text = self.client.hidden(said)
        closings = re.finditer("|".join(chat.format.stop_strings), text)
        ends = (match.end() for match in closings if not is_thinking(text[: match.end()]))
        tokens = chat.encode(text[: next(ends, None)])
        if len(tokens) > max_tokens:  # the server kept the limit in real tokens, so nothing is cut
            tokens[max_tokens - 1 :] = [chat.tokenizer.number(chat.decode(tokens[max_tokens - 1 :]))]
        return Generation(tokens, [0.0] * len(tokens))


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
