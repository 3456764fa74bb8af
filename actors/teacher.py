"""Scripted episodes for the warm start, played through the real episode loop and retriever.

The teacher knows the answer and may look ahead, but writes only what an agent could have written: its
queries are the question, or the title of a source that the text so far has named.
"""

import random
from collections.abc import Sequence
from dataclasses import replace

from actors.chat import Chat
from actors.engines.interface import Generation
from actors.episode import Episode, Guide
from actors.replay import written
from actors.view import Observation
from deepcontrol_core.citations import is_unanswerable, supports, with_citations
from deepcontrol_core.evidence import Hit, Retriever, next_to_open
from deepcontrol_core.protocol import ACTIONS, Action
from deepcontrol_core.records import Guidance, Request, Shown, Trajectory
from deepcontrol_core.scores import contains_answer, is_yes_or_no, names

LEADING_ITEMS = 2  # The best items of an observation are the ones that may name the next source.
MISTAKE_RATE = 0.5  # of guided episodes: a hasty answer or a needless search, which is then overruled


async def demonstrate(request: Request, chat: Chat, retriever: Retriever) -> Trajectory | None:
    """An episode that reads the evidence and answers rightly, if the teacher can find one."""
    teacher = Teacher(request, chat, retriever)
    trajectory = await Episode(request, chat, retriever, teacher, teacher).run()
    if not teacher.searches:
        teacher.read = trajectory.given
        return (
            trajectory
            if trajectory.answer and (teacher.has_seen_answer or chat.protocol.kind == "direct")
            else None
        )
    if request.question.supporting_ids and not teacher.read:  # the ids may be another corpus's
        unlabelled = replace(request.question, supporting_ids=())
        return await demonstrate(replace(request, question=unlabelled), chat, retriever)
    return (
        trajectory
        if trajectory.end == "answered" and teacher.satisfied and not trajectory.violations
        else None
    )


class Teacher(Guide):
    """Both the policy and, in a controlled request, the guide that it obeys."""

    def __init__(self, request: Request, chat: Chat, retriever: Retriever) -> None:
        self.question = request.question
        self.chat = chat
        self.retriever = retriever
        self.searches = "search" in ACTIONS[chat.protocol.kind]
        self.guided = request.mode == "controlled"
        self.may_err = self.guided and random.Random(request.seed).random() < MISTAKE_RATE
        self.correction: Guidance | None = None
        self.read: list[Shown] = []
        self._newest: list[Shown] = []  # the passages of the last observation that had any
        self.routes: dict[str, tuple[str, ...]] = {}  # wanted passages, and the nodes above each
        self._unread: list[tuple[str, ...]] = []  # the routes to those that have not been read whole

    @property
    def satisfied(self) -> bool:
        if self.question.supporting_ids:
            has_all = {item.corpus_id for item in self.read} >= set(self.question.supporting_ids)
            return has_all and (self.has_seen_answer or not self._unread)
        return self.has_seen_answer

    @property
    def has_seen_answer(self) -> bool:
        """No passage spells out a yes, a no or an abstention, so for those any evidence counts."""
        answers = self.question.golden_answers
        if is_yes_or_no(answers) or is_unanswerable(answers):
            return bool(self.read)
        return any(contains_answer(f"{item.title} {item.text}", answers) for item in self.read)

    async def write(self, episode: Episode, max_tokens: int) -> Generation:
        action = await self._next_action(episode)
        if self.may_err and self.read and action.kind != "expand" and episode.turns_left > 3:
            self.may_err = False
            if action.kind == "answer":
                action, self.correction = Action("search", self.read[-1].title), Guidance("stop")
            else:
                action, self.correction = Action("answer", self.read[-1].title), Guidance("continue")
        return written(action, episode, max_tokens)

    async def observe(self, episode: Episode, seen: Observation) -> Guidance | None:
        passages = [item for item in seen.items if item.corpus_id is not None]
        self.read, self._newest = self.read + passages, passages or self._newest
        hits = {passage.id: passage for passage in seen.found or ()}
        for item in seen.items if seen.found is not None else ():
            if item.number is None or self._is_premature(item.title):
                continue
            if (hit := hits.get(item.node)) is None:
                self.routes |= await self._routes((item.node,), episode.view.query)
            elif self._wanted(hit.corpus_id, hit.text):
                self.routes[hit.id] = (hit.id,)
        self._unread = [path for passage, path in self.routes.items() if passage not in episode.view.read]
        ids = self._to_expand(episode)
        return Guidance("expand", ids) if self.guided and ids else None

    async def review(self, episode: Episode, action: Action) -> Guidance | None:
        correction, self.correction = self.correction, None
        return correction

    async def _next_action(self, episode: Episode) -> Action:
        if not self.searches:
            return Action("answer", self.chat.plain(self.question.golden_answers[0]))
        if not episode.steps:
            return self._search(self.question.question)
        if ids := self._to_expand(episode):
            return Action("expand", ids=ids)
        if not self.satisfied:
            for hit in await self._leads():
                is_new = all(self._search(hit.title).argument != step.query for step in episode.steps)
                if is_new and self._is_named(hit.title):
                    return self._search(hit.title)
        answers = self.question.golden_answers
        seen = [
            answer for answer in answers if any(contains_answer(item.text, [answer]) for item in self.read)
        ]
        answer = self.chat.plain((seen or answers)[0])
        return Action("answer", with_citations(answer, self._evidence_ids()))

    def _evidence_ids(self) -> list[int]:
        """Returns the ids to cite: those of the labelled passages, or else of the first with the answer."""
        if not self.chat.protocol.cite or is_unanswerable(self.question.golden_answers):
            return []
        labelled = [item for item in self.read if item.corpus_id in self.question.supporting_ids]
        items = labelled or [item for item in self.read if supports(item, self.question)][:1]
        return list(dict.fromkeys(number for item in items if (number := item.number or item.parent)))

    def _search(self, text: str) -> Action:
        """Leaves out quotation marks, which a small model would forget to escape in a tool call."""
        return Action("search", self.chat.plain(text).replace('"', ""))

    def _to_expand(self, episode: Episode) -> tuple[int, ...]:
        if self.satisfied:
            return ()
        numbers = episode.view.numbers
        ids = dict.fromkeys(number for path in self._unread for number in next_to_open(path, numbers))
        return tuple(ids)[: self.chat.protocol.max_expand if self.question.supporting_ids else 1]

    async def _leads(self) -> list[Hit]:
        """Sources with a wanted passage that is still unread, found with the answer's help."""
        read, leads = {item.node for item in self.read}, []
        for text in [item.text for item in self._newest[:LEADING_ITEMS]] or [""]:
            query = f"{self.question.golden_answers[0]} {text}"
            hits = await self.retriever.search(f"{self.question.question} {query}", 10)
            leads += [hit for hit in hits if (await self._routes((hit.id,), query)).keys() - read]
        return leads

    async def _routes(self, path: tuple[str, ...], query: str) -> dict[str, tuple[str, ...]]:
        routes: dict[str, tuple[str, ...]] = {}
        for child in await self.retriever.expand(path[-1], query, self.chat.protocol.max_children):
            if not child.is_passage:
                routes |= await self._routes((*path, child.id), query)
            elif self._wanted(child.corpus_id, child.text):
                routes[child.id] = path
        return routes

    def _wanted(self, corpus_id: str | None, text: str) -> bool:
        if self.question.supporting_ids:
            return corpus_id in self.question.supporting_ids
        return contains_answer(text, self.question.golden_answers)

    def _is_named(self, title: str) -> bool:
        texts: Sequence[str] = [self.question.question, *(item.text for item in self.read)]
        return any(names(text, title) for text in texts)

    def _is_premature(self, title: str) -> bool:
        """Opening a later hop before anything has named it would teach guessing."""
        return len(self.question.supporting_ids) > 1 and not self._is_named(title)
