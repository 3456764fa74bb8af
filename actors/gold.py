"""The gold score: how likely the policy finds the right answer. The answer never enters the episode."""

import asyncio
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from actors.chat import Chat
from actors.engines.interface import Engine, Sampling
from deepcontrol_core.settings import ControlSettings

ALIAS_TOKENS = 32  # a longer alias is scored on its start


def gold_score(alias_logprobs: Sequence[Sequence[float]]) -> float:
    """The log of the mean, over aliases, of each alias's geometric mean token probability."""
    means = [fmean(logprobs) for logprobs in alias_logprobs]
    return float(np.logaddexp.reduce(means) - np.log(len(means)))


class GoldScorer:
    def __init__(self, engine: Engine, chat: Chat, answers: Sequence[str], settings: ControlSettings) -> None:
        self.engine = engine
        self.chat = chat
        self.trace_tokens = settings.trace_tokens
        self.aliases = [self._split(alias) for alias in list(dict.fromkeys(answers))[: settings.max_aliases]]

    async def after(self, context: list[int], message: str) -> float:
        """The score if the policy were sent `message` and made to answer at once."""
        context = context + self.chat.reply(context, message, "search")
        context += await self._thought(context)
        scores = [self.engine.score(context + opening, alias) for opening, alias in self.aliases]
        # The first fills the prefix cache for the rest.
        return gold_score([await scores[0], *await asyncio.gather(*scores[1:])])

    async def _thought(self, context: list[int]) -> list[int]:
        opening, closing = self.chat.thought
        is_open = bool(self.chat.opening(turn=1))
        if not self.trace_tokens:
            return self.chat.encode(closing) if is_open else []
        tokens = [] if is_open else self.chat.encode(opening)
        sampling = Sampling(
            self.trace_tokens, 0.0, stop_strings=(closing,), stop_tokens=self.chat.stop_tokens
        )
        trace = await self.engine.generate(context + tokens, sampling)
        tokens += [token for token in trace.tokens if token not in self.chat.stop_tokens]
        return tokens if closing in self.chat.decode(tokens) else tokens + self.chat.encode(closing)

    def _split(self, alias: str) -> tuple[list[int], list[int]]:
        """The answer tokenised whole, as the policy would write it, then cut into opening and alias."""
        opening, _, closing = self.chat.protocol.templates.answer.partition("{text}")
        start, text = len(opening), opening + self.chat.plain(alias) + closing
        tokens, end = self.chat.encode(text), len(text) - len(closing)
        inside = [i for i, (left, right) in enumerate(self.chat.spans(text)) if right > start and left < end]
        return tokens[: inside[0]], tokens[inside[0] : inside[-1] + 1][:ALIAS_TOKENS]
