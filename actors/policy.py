"""Samples a turn from an engine."""

from dataclasses import dataclass

import numpy as np

from actors.engines.interface import Engine, Generation, Sampling
from actors.episode import Episode
from deepcontrol_core.protocol import is_thinking


@dataclass(frozen=True)
class SampledPolicy:
    engine: Engine
    temperature: float

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        chat, request = episode.chat, episode.request
        tokens: list[int] = []
        logprobs: list[float] = []
        while True:
            seed = np.random.SeedSequence([request.seed, len(episode.turns), len(tokens)]).generate_state(1)
            temperature = 0.0 if request.greedy else self.temperature
            sampling = Sampling(
                max_tokens - len(tokens),
                temperature,
                int(seed[0]),
                chat.format.stop_strings,
                chat.stop_tokens,
            )
            part = await self.engine.generate(episode.tokens + tokens, sampling)
            tokens += part.tokens
            logprobs += part.logprobs
            # A tag inside a thought stops the engine, but not the turn.
            thinking = is_thinking(chat.opening(len(episode.turns)) + chat.decode(tokens))
            if not thinking or len(tokens) >= max_tokens or tokens[-1] in chat.stop_tokens:
                return Generation(tokens, logprobs)
