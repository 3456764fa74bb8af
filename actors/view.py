"""What the agent has seen of the evidence trees, and the observations that show it more."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from actors.chat import Chat
from actors.excerpts import ELLIPSIS, excerpts
from deepcontrol_core.evidence import Node, Passage, Retriever
from deepcontrol_core.protocol import fill
from deepcontrol_core.records import Shown

TITLE_CHARACTERS = 120
QUESTION_CHARACTERS = 400  # A reply repeats no more of the question, which would crowd out its items.
LONGEST_TOKEN = 128  # characters
LEAST_TOKENS = 4  # an item that would get fewer is left out


@dataclass(frozen=True)
class Observation:
    text: str
    template: str
    items: list[Shown]
    truncated: bool
    found: list[Passage] | None = None  # what a search retrieved
    failed: bool = False  # a user's tool raised or ran out of time


def share(lengths: Sequence[int], budget: int) -> list[int]:
    """Equal shares; what short items leave goes to long ones. [10, 90, 90] and 100 give [10, 45, 45]."""
    shares = [0] * len(lengths)
    for done, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        shares[index] = min(lengths[index], max(budget, 0) // (len(lengths) - done))
        budget -= shares[index]
    return shares


def _child(node: Node, parent: int, section: str = "") -> Shown:
    return Shown(node.id, node.title, node.text, parent=parent, corpus_id=node.corpus_id, section=section)


class EvidenceView:
    def __init__(self, retriever: Retriever, chat: Chat, question: str = "", first_id: int = 1) -> None:
        self.retriever, self._first_id = retriever, first_id
        self.chat = chat
        self.protocol = chat.protocol
        self.numbers: dict[str, int] = {}  # node id to the small id that the agent uses
        self.read: set[str] = set()  # passages that were shown; under the evidence protocol, shown whole
        self.question, self.query = question, ""
        self._children: dict[int, set[str]] = {}  # shown so far, for each expanded number
        self._hits: dict[str, Passage] = {}  # the passages that have an id, by node
        self._texts: dict[str, str] = {}  # of the passages that were about to be shown, uncut

    def knows(self, number: int) -> bool:
        return 0 <= number - self._first_id < len(self.numbers)

    async def search(self, query: str, budget: int) -> Observation:
        self.query = query
        hits = await self.retriever.search(query, self.protocol.top_k)
        found = sorted((p for hit in hits for p in hit.passages), key=lambda passage: -passage.score)
        if self.protocol.kind == "tree":
            items = [Shown(hit.id, hit.title, hit.summary) for hit in hits]
            seen = self._render(self.protocol.templates.results, items, budget)
        else:
            found = found[: self.protocol.top_k]
            seen = (self._excerpts if self.protocol.kind == "evidence" else self.preview)(found, budget)
        return replace(self._show(seen), found=found)

    async def expand(self, numbers: Sequence[int], budget: int) -> Observation:
        children = await asyncio.gather(*(self._more(number, budget // len(numbers)) for number in numbers))
        items = list({child.node: child for family in children for child in family}.values())
        self._texts |= {item.node: self._plain(item.text) for item in items}
        return self._show(self._render(self.protocol.templates.information, items, budget))

    def preview(self, passages: Sequence[Passage], budget: int) -> Observation:
        """How these passages would look in full, without showing them."""
        items = [Shown(p.id, p.title, p.text, corpus_id=p.corpus_id, section=p.section) for p in passages]
        return self._render(self.protocol.templates.information, items, budget)

    def fit(self, text: str, budget: int) -> Observation:
        """Returns a tool's result as inert text, cut to the budget."""
        text = self.chat.plain(text[: budget * LONGEST_TOKEN].encode(errors="replace").decode())
        spans = self.chat.spans(text)
        is_cut = len(spans) > budget
        return Observation(
            text[: spans[max(budget - 2, 0)][0]] + ELLIPSIS if is_cut else text, "", [], is_cut
        )

    def _excerpts(self, found: Sequence[Passage], budget: int) -> Observation:
        # A later search shows what is new, so a passage that has been read whole gives up its room.
        found = [passage for passage in found if passage.id not in self.read] or found[:1]
        room = min(budget, self.protocol.search_tokens)
        texts = excerpts(self.query, found, room, lambda text: len(self.chat.encode(text)))
        self._hits |= {passage.id: passage for passage in found}
        self._texts |= {passage.id: self._plain(passage.text) for passage in found}
        items = [
            Shown(p.id, p.place, text, corpus_id=p.corpus_id, section=p.section)
            for p, text in zip(found, texts, strict=True)
        ]
        return self._render(
            self.protocol.templates.results, [item for item in items if item.text], budget, True
        )

    async def _more(self, number: int, budget: int) -> list[Shown]:
        """Returns a hit's whole passage, then the unread rest of its section, then what lies around that.

        For a section, it returns the next children.
        """
        if (hit := self._hits.get(self._node(number))) is None:
            return await self._next_children(number)
        limit = self.protocol.max_children
        whole = Shown(
            hit.id, hit.title, hit.text, parent=number, corpus_id=hit.corpus_id, section=hit.section
        )
        shown = {*self.read, *self._children.get(number, ())}
        items, known = [] if hit.id in shown else [whole], {hit.id, *hit.path, *shown}
        for section in reversed(hit.path):
            if len(items) < limit:
                nodes = await self.retriever.expand(section, self.query, len(known) + limit)
                headings = hit.section if section == hit.path[-1] else ""
                items += [_child(node, number, headings) for node in nodes if node.id not in known]
        # Later items wait for the next expansion, rather than cut the first one short.
        sizes = accumulate(len(self.chat.encode(self._plain(f"{i.title}: {i.text}"))) for i in items[:limit])
        return items[: max(1, sum(size <= budget for size in sizes))] or [whole]

    async def _next_children(self, number: int) -> list[Shown]:
        seen, limit = self._children.get(number, set()), self.protocol.max_children
        nodes = await self.retriever.expand(self._node(number), self.query, len(seen) + limit)
        # With nothing new, show the best again: they may have been cut short the first time.
        nodes = [node for node in nodes if node.id not in seen] or nodes
        return [_child(node, number) for node in nodes[:limit]]

    def _node(self, number: int) -> str:
        return list(self.numbers)[number - self._first_id]

    def _show(self, observation: Observation) -> Observation:
        for item in observation.items:
            if item.number is not None:
                self.numbers[item.node] = item.number
            is_whole = self._texts.get(item.node) == item.text
            if item.corpus_id is not None and (is_whole or self.protocol.kind != "evidence"):
                self.read.add(item.node)
            if item.parent is not None:
                self._children.setdefault(item.parent, set()).add(item.node)
        return observation

    def _render(self, template: str, items: Sequence[Shown], budget: int, hits: bool = False) -> Observation:
        """Fits the items to the budget by cutting their texts, never the tags, ids or titles around them.

        Sections get an id. So do passages if they are `hits`.
        """
        numbers, whole = dict(self.numbers), []
        for item in items:
            number = (
                numbers.setdefault(item.node, len(numbers) + self._first_id)
                if hits or item.corpus_id is None
                else None
            )
            title, text = self._plain(item.title), self._plain(item.text)
            whole.append(replace(item, number=number, title=title[:TITLE_CHARACTERS], text=text))
        kept = whole
        spans: list[list[tuple[int, int]]] = []  # of each text's tokens, once any must be cut
        while (excess := len(self.chat.encode(self._text(template, kept))) - budget) > 0 and kept:
            if not spans:
                spans = [self.chat.spans(item.text) for item in whole]
                allowance = sum(map(len, spans))
            allowance -= excess
            if allowance < LEAST_TOKENS * len(kept):
                kept, spans = whole[: len(kept) - 1], spans[:-1]
                allowance = sum(map(len, spans))
                continue
            shares = share([len(span) for span in spans], allowance)
            kept = [
                item if count == len(span) else replace(item, text=item.text[: span[count][0]] + ELLIPSIS)
                for item, span, count in zip(whole, spans, shares, strict=False)
            ]
        return Observation(self._text(template, kept), template, kept, truncated=kept != whole)

    def _plain(self, text: str) -> str:
        return self.chat.plain(" ".join(text.split()))

    def _text(self, template: str, items: Sequence[Shown]) -> str:
        templates = self.protocol.templates
        lines = [
            fill(templates.node if item.number else templates.passage, id=item.number, **vars(item))
            for item in items
        ]
        question = self.chat.plain(self.question or self.query)[-QUESTION_CHARACTERS:]
        return fill(template, items="\n".join(lines) or templates.nothing, question=question)
