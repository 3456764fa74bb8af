"""A chat model as a function from texts to a text, for judging answers and for writing questions."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from actors.chat import Chat
from actors.engines.interface import Engine, Sampling
from actors.episode import PolicyError
from actors.formats.template import ChatTemplate
from deepcontrol_core.protocol import is_thinking, without_thoughts
from deepcontrol_core.settings import ProtocolSettings

if TYPE_CHECKING:
    from actors.endpoint_client import EndpointClient

PLAIN_CHAT = ProtocolSettings(kind="direct", template_arguments={"enable_thinking": False})
# An endpoint's model may think before it replies, and the limit covers that too.
THINKING_TOKENS = 1024


class Writer(Protocol):
    """`texts` alternate between the user and the model. A failure that may pass raises `PolicyError`."""

    tokens: Counter[str]  # `read` and `written` so far

    async def write(self, texts: Sequence[str], max_tokens: int) -> str:
        """Returns the first line of the greedy reply."""

    async def says_yes(self, texts: Sequence[str]) -> bool:
        """Returns the reply to a question that asks for yes or no."""

    async def close(self) -> None: ...


class LocalWriter:
    def __init__(self, engine: Engine, tokenizer: Any, context_tokens: int) -> None:
        self._context_tokens = context_tokens
        self._engine, self._chat = engine, Chat(tokenizer, PLAIN_CHAT)
        self._template = ChatTemplate(tokenizer, PLAIN_CHAT)
        self.tokens = Counter[str]()

    async def write(self, texts: Sequence[str], max_tokens: int, opening: str = "") -> str:
        """The reply is made to start with `opening`."""
        chat, start = self._chat, self._chat.encode(self._chat.plain(opening))
        sampling = Sampling(max_tokens, 0.0, stop_strings=("\n",), stop_tokens=chat.stop_tokens)
        tokens = start + (await self._engine.generate(self._context(texts) + start, sampling)).tokens
        self.tokens["written"] += len(tokens)
        return _first_line(chat.decode([token for token in tokens if token not in chat.stop_tokens]))

    async def says_yes(self, texts: Sequence[str]) -> bool:
        """Compares the two words' likelihoods, so there is no reply to misread."""
        context = self._context(texts)
        yes, no = [sum(await self._engine.score(context, self._chat.encode(word))) for word in ("Yes", "No")]
        return yes > no

    async def close(self) -> None:
        self._engine.close()

    def _context(self, texts: Sequence[str]) -> list[int]:
        chat, dialect = self._chat, self._template.dialect
        roles = "user", "assistant"
        text = self._template.render(
            [{"role": roles[index % 2], "content": chat.plain(text)} for index, text in enumerate(texts)]
        )
        text = text.encode(errors="replace").decode()
        tokens = chat.encode(text + (dialect.thought[1] if is_thinking(text) else dialect.answer_header))
        if len(tokens) > self._context_tokens:
            raise PolicyError(f"A prompt has {len(tokens):,} tokens, of at most {self._context_tokens:,}.")
        self.tokens["read"] += len(tokens)
        return tokens


class EndpointWriter:
    def __init__(self, client: EndpointClient) -> None:
        self._client, self.tokens = client, client.tokens

    async def write(self, texts: Sequence[str], max_tokens: int) -> str:
        from actors.endpoint_client import chat_messages

        message = await self._client.reply(chat_messages(texts), max_tokens + THINKING_TOKENS)
        return _first_line(without_thoughts(self._client.hidden(message.content or "")))

    async def says_yes(self, texts: Sequence[str]) -> bool:
        reply = await self.write(texts, 4)
        if not (verdict := re.match(r"\W*(yes|no)\b", reply, re.IGNORECASE)):
            raise PolicyError(f"The endpoint replied {reply[:80]!r}, which is neither yes nor no.")
        return verdict[1].lower() == "yes"

    async def close(self) -> None:
        await self._client.aclose()


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].strip()
