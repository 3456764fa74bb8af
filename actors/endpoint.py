"""A policy behind an OpenAI-compatible chat endpoint, for evaluation. It gives text, and no tokens."""

import os
import re
from collections.abc import Sequence
from typing import Any

import openai

from actors.engines.interface import Generation
from actors.episode import Episode, PolicyError
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import CLOSING_TAGS, is_thinking

# Not OPENAI_API_KEY, which would then go to whichever endpoint is named.
KEY_VARIABLE = "DEEPCONTROL_ENDPOINT_KEY"
RETRIES = 3
_PIECE = re.compile(r" ?[A-Za-z]{1,8}| ?[^\w\s]{1,2}|\s+|.")
_CLOSING = re.compile("|".join(CLOSING_TAGS))


class Pieces:
    """Stands in for the endpoint's tokenizer: pieces of about a token's length, numbered as they appear."""

    name_or_path = chat_template = "endpoint"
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

    def apply_chat_template(self, messages: list[dict[str, str]], **options: Any) -> str:
        return "".join(message["content"] for message in messages if message["role"] != "system")


class EndpointPolicy:
    """Its episodes need a `Chat` on `Pieces`."""

    def __init__(self, url: str, model: str) -> None:
        self.model = model
        key = os.environ.get(KEY_VARIABLE, "").strip() or "none"
        self.client = openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=RETRIES)

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        try:
            # No stop strings: a server would also stop inside a thought, and drop the tag.
            response = await self.client.chat.completions.create(
                model=self.model, messages=_messages(episode), temperature=0, max_tokens=max_tokens
            )
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            raise UserError(
                f"The endpoint refused {self.model} with HTTP {error.status_code}: {str(error.body)[:300]}. "
                f"Check the URL (it usually ends in /v1), the model's name and {KEY_VARIABLE}."
            ) from None
        except openai.APIError as error:
            raise PolicyError(f"The endpoint failed. {str(error)[:300]}") from None
        if not getattr(response, "choices", None):
            raise PolicyError(f"The endpoint's answer is no chat completion: {str(response)[:200]}")
        text = response.choices[0].message.content or ""
        ends = (match.end() for match in _CLOSING.finditer(text) if not is_thinking(text[: match.end()]))
        chat = episode.chat
        tokens = chat.encode(text[: next(ends, None)])
        if len(tokens) > max_tokens:  # the server kept the limit in real tokens, so nothing is cut
            tokens[max_tokens - 1 :] = [chat.tokenizer.number(chat.decode(tokens[max_tokens - 1 :]))]
        return Generation(tokens, [0.0] * len(tokens))


def _messages(episode: Episode) -> list[Any]:
    def user(text: str) -> dict[str, str]:
        return {"role": "user", "content": text.replace("<|", "< |")}  # the usual shape of a special token

    system, turns = episode.protocol.templates.system, episode.turns
    messages = [{"role": "system", "content": system}] if system else []
    messages.append(user(episode.chat.decode(episode.tokens[: turns[0].start if turns else None])))
    for turn in turns:
        messages += [{"role": "assistant", "content": turn.text}, user(turn.reply)]
    return messages
