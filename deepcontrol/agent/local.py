"""An agent in this process. `ask` is one of these, and so is each replica of `serve`."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import EngineOptions, Generation, start_engine
from actors.episode import Episode, Guide, Policy
from actors.policy import SampledPolicy
from actors.writers import LocalWriter
from deepcontrol.agent.answer import Answer
from deepcontrol.agent.follow_ups import standing_alone
from deepcontrol.agent.source import open_retriever
from deepcontrol.cluster import connection
from deepcontrol.cluster.layout import plan_layout
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Question, Request, Turn
from deepcontrol_core.settings import Settings

Watcher = Callable[[Turn], None]
GREEDY_BELOW = 1e-5  # dividing by a lower temperature overflows


@dataclass(frozen=True)
class _Watched:
    """When a policy is asked for a turn, the one before has had its reply."""

    policy: Policy
    watch: Watcher

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        if episode.turns:
            self.watch(episode.turns[-1])
        return await self.policy.write(episode, max_tokens)


class Agent:
    def __init__(
        self, settings: Settings, engine: EngineOptions | None = None, retriever: Retriever | None = None
    ) -> None:
        self._connection = ExitStack()
        if connection.require_for(settings.retrieval.address):
            self._connection.enter_context(connection.connect())
        self.retriever = retriever or open_retriever(settings.retrieval)
        self.chat = Chat(load_tokenizer(settings.model), settings.protocol)
        self.engine = start_engine(engine or engine_here(settings))
        self._writer = LocalWriter(self.engine, self.chat.tokenizer, settings.protocol.episode_tokens)
        self._runner = asyncio.Runner()  # vLLM stays bound to the loop of its first request

    def ask(self, question: str, watch: Watcher = lambda turn: None, history: Sequence[str] = ()) -> Answer:
        """Answers greedily. `watch` sees each turn as it ends.

        `history` holds the conversation so far: a question, its answer, the next question and so on.
        """
        if asyncio._get_running_loop():
            raise UserError("Inside an event loop, as in a notebook, use `await agent.answer(question)`.")
        return self._runner.run(self.answer(question, watch, history=history))

    async def answer(
        self,
        question: str,
        watch: Watcher = lambda turn: None,
        temperature: float = 0.0,
        seed: int = 0,
        history: Sequence[str] = (),
    ) -> Answer:
        """As `ask`, for callers with an event loop. Concurrent calls are batched."""
        if not (question := question.strip().encode(errors="replace").decode()):
            raise UserError("The question is empty.")
        question = await standing_alone(question, history, self._writer)
        request = Request(Question("", question, ()), seed=seed, greedy=temperature < GREEDY_BELOW)
        policy = _Watched(SampledPolicy(self.engine, temperature), watch)
        trajectory = await Episode(request, self.chat, self.retriever, policy, Guide()).run()
        if trajectory.end == "prompt_too_long":
            limit = self.chat.protocol.episode_tokens
            raise UserError(f"The question does not fit in {limit} tokens (protocol.episode_tokens).")
        if trajectory.end == "retrieval_failed":
            raise RetrievalError("The retriever gave no answer. Check that its service is running.")
        watch(trajectory.turns[-1])
        return Answer.of(trajectory)

    def close(self) -> None:
        self._runner.run(self.retriever.close())
        self._runner.close()
        self.engine.close()
        self._connection.close()


def engine_here(settings: Settings) -> EngineOptions:
    import torch

    if settings.threads:
        torch.set_num_threads(settings.threads)
    # vLLM takes longer to start than a few questions take to answer.
    kind = "transformers" if settings.rollout.engine == "auto" else settings.rollout.engine
    settings = replace(settings, rollout=replace(settings.rollout, engine=kind, workers=1))
    return plan_layout(settings, torch.cuda.device_count(), cores=1, training=False).engine
