"""One episode: an append-only list of token ids, grown by the policy's turns and the replies to them."""

import time
from bisect import bisect
from dataclasses import replace
from typing import Protocol

import numpy as np

from actors.chat import Chat
from actors.engines.interface import Generation
from actors.view import EvidenceView, Observation
from deepcontrol_core import protocol as language
from deepcontrol_core.citations import split_citations
from deepcontrol_core.errors import RetrievalError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.protocol import Action
from deepcontrol_core.records import EndReason, Guidance, Request, SearchStep, Shown, Trajectory, Turn

ANSWER_TOKENS = 64  # an observation leaves this many for a last answer


class PolicyError(Exception):
    """It could not write this turn, and may yet write others."""


class Policy(Protocol):
    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        """The next turn."""


class Guide:
    """What may steer an episode. This one never does."""

    async def observe(self, episode: Episode, seen: Observation) -> Guidance | None:
        """Called before the result of a search or an expansion joins the context."""
        return None

    async def review(self, episode: Episode, action: Action) -> Guidance | None:
        """Called before a search runs or an answer stands. Guidance overrules it."""
        return None

    async def finish(self, episode: Episode) -> None:
        """Called once, however the episode ended."""


class Episode:
    def __init__(
        self, request: Request, chat: Chat, retriever: Retriever, policy: Policy, guide: Guide
    ) -> None:
        self.request = request
        self.chat = chat
        self.protocol = chat.protocol
        self.policy = policy
        self.guide = guide
        self.view = EvidenceView(retriever, chat, request.question.question)
        self.tokens = chat.prompt(request.question.question)
        self.turns: list[Turn] = []
        self.steps: list[SearchStep] = []
        self._logprobs: list[float] = []
        self._plain_replies: dict[int, list[int]] = {}

    @property
    def room(self) -> int:
        return self.protocol.episode_tokens - len(self.tokens)

    @property
    def turns_left(self) -> int:
        return self.protocol.max_turns - len(self.turns)

    async def run(self) -> Trajectory:
        end: EndReason | None = None if self.room > 0 else "prompt_too_long"
        given: list[Shown] = []
        try:
            if end is None and self.protocol.kind == "rag":
                given = await self._add_passages_to_prompt()
                end = None if self.room > 0 else "prompt_too_long"
            while end is None:
                end = await self._take_turn()
        except RetrievalError:
            end = "retrieval_failed"
        await self.guide.finish(self)
        tokens = np.array(self.tokens[: self.protocol.episode_tokens], np.int32)
        sampled, logprobs = np.zeros(len(tokens), bool), np.zeros(len(tokens), np.float32)
        for turn in self.turns:
            sampled[turn.start : turn.end] = True
        logprobs[sampled] = self._logprobs
        record = Trajectory(self.request, tokens, sampled, logprobs, self.turns, self.steps, end)
        return replace(record, given=given, plain_replies=self._plain_replies)

    async def _add_passages_to_prompt(self) -> list[Shown]:
        question = self.request.question.question
        budget = min(self.protocol.observation_tokens, self.room - ANSWER_TOKENS)
        seen = await self.view.search(question, budget)
        self.tokens = self.chat.prompt(question, seen.text)
        return seen.items

    async def _take_turn(self) -> EndReason | None:
        turn, action = await self._act()
        if action.kind in ("search", "answer"):
            turn.guidance = await self.guide.review(self, action)
        if action.kind == "answer" and not turn.overruled:
            return "answered"
        if self.turns_left == 0:
            return "turn_limit"
        if action.kind == "malformed":
            message = self.chat.format.reminder(self.chat.plain(action.argument))
        else:
            message = "" if turn.overruled else await self._observe(turn, action)
        return None if self._reply(turn, message, action.called) else "token_limit"

    async def _act(self) -> tuple[Turn, Action]:
        generation = await self.policy.write(self, min(self.protocol.turn_tokens, self.room))
        text = self.chat.opening(len(self.turns)) + self.chat.decode(generation.tokens)
        action = self.chat.format.parse(text)
        if action.kind == "answer" and self.protocol.cite:
            action = Action("answer", *split_citations(action.argument))
        if not all(map(self.view.knows, action.ids)):
            verb = "Cite" if action.kind == "answer" else "Expand"
            action = Action("malformed", f"{verb} only ids that were listed.", called=action.called)
        start = len(self.tokens)
        self.tokens += generation.tokens
        self._logprobs += generation.logprobs
        turn = Turn(start, len(self.tokens), text, action.kind, action.argument, action.ids)
        if self.turns and (guidance := self.turns[-1].guidance):
            turn.complied = language.complies(action, guidance)
        if turn.complied and (closing := self.chat.thought[1]) in text:
            tokens = generation.tokens
            turn.thought = bisect(
                range(len(tokens)), False, key=lambda n: closing in self.chat.decode(tokens[:n])
            )
        self.turns.append(turn)
        return turn, action

    async def _observe(self, turn: Turn, action: Action) -> str:
        framing = len(self.chat.reply(self.tokens, f"\n{self.protocol.templates.notice}", action.called))
        reserve = framing + min(ANSWER_TOKENS, self.protocol.turn_tokens)
        budget = min(self.protocol.observation_tokens, self.room - reserve)
        tool, start = (
            self.chat.tools[action.argument if action.kind == "tool" else action.kind],
            time.perf_counter(),
        )
        seen = await tool.call(action, self.view, budget)
        turn.shown, turn.truncated, turn.failed = seen.items, seen.truncated, seen.failed
        if action.kind == "tool":
            return seen.text
        turn.retrieval_seconds = time.perf_counter() - start
        if (found := seen.found) is not None:
            self.steps.append(
                SearchStep(action.argument, [], [p.id for p in found], [p.corpus_id for p in found])
            )
        self.steps[-1].turns.append(len(self.turns) - 1)
        if guidance := await self.guide.observe(self, seen):
            turn.guidance = replace(guidance, ids=guidance.ids[: self.protocol.max_expand])
        return seen.text

    def _reply(self, turn: Turn, message: str, tool: str) -> bool:
        """Appends the reply, unless it would leave the policy no token to write."""

        def encode(note: str) -> tuple[str, list[int]]:
            text = "\n".join(part for part in (message, note) if part)
            return text, self.chat.reply(self.tokens, text, tool)

        text, tokens = encode(language.control_message(turn.guidance, self.protocol) if turn.guidance else "")
        is_last = self.turns_left == 1 or self.room - len(tokens) < self.protocol.turn_tokens + ANSWER_TOKENS
        if is_last and not turn.overruled:
            turn.guidance = None  # there is no budget left to follow it
            text, tokens = encode(self.protocol.templates.notice)
        if len(tokens) >= self.room:
            turn.shown = []
            return False
        turn.reply = text
        if turn.guidance and not turn.overruled:
            self._plain_replies[len(self.turns) - 1] = encode("")[1]
        self.tokens += tokens
        return True
