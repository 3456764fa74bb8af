"""What the agent has seen of the evidence trees, and the observations that show it more."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from actors.chat import Chat
from deepcontrol_core.evidence import Passage, Retriever
from deepcontrol_core.protocol import fill
from deepcontrol_core.records import Shown

TITLE_CHARACTERS = 120
LEAST_TOKENS = 4  # an item that would get fewer is left out
ELLIPSIS = "..."


@dataclass(frozen=True)
class Observation:
    text: str
    template: str
    items: list[Shown]
    truncated: bool


def share(lengths: Sequence[int], budget: int) -> list[int]:
    """Equal shares; what short items leave goes to long ones. [10, 90, 90] and 100 give [10, 45, 45]."""
    shares = [0] * len(lengths)
    for done, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        shares[index] = min(lengths[index], max(budget, 0) // (len(lengths) - done))
        budget -= shares[index]
    return shares


class EvidenceView:
    def __init__(self, retriever: Retriever, chat: Chat) -> None:
        self.retriever = retriever
        self.chat = chat
        self.protocol = chat.protocol
        self.numbers: dict[str, int] = {}  # node id to the small id that the agent uses, from 1
        self.read: set[str] = set()  # passages that were shown
        self.query = ""
        self._children: dict[int, set[str]] = {}  # shown so far, for each expanded number

    def knows(self, number: int) -> bool:
        return 1 <= number <= len(self.numbers)

    async def search(self, query: str, budget: int) -> tuple[Observation, list[Passage]]:
        self.query = query
        hits = await self.retriever.search(query, self.protocol.top_k)
        found = sorted((p for hit in hits for p in hit.passages), key=lambda passage: -passage.score)
        if self.protocol.kind != "tree":
            found = found[: self.protocol.top_k]
            return self._show(self.preview(found, budget)), found
        items = [Shown(hit.id, hit.title, hit.summary) for hit in hits]
        return self._show(self._render(self.protocol.templates.results, items, budget)), found

    async def expand(self, numbers: Sequence[int], budget: int) -> Observation:
        children = await asyncio.gather(*map(self._next_children, numbers))
        items = [child for family in children for child in family]
        return self._show(self._render(self.protocol.templates.information, items, budget))

    def preview(self, passages: Sequence[Passage], budget: int) -> Observation:
        """How these passages would look in full, without showing them."""
        items = [Shown(p.id, p.title, p.text, corpus_id=p.corpus_id) for p in passages]
        return self._render(self.protocol.templates.information, items, budget)

    async def _next_children(self, number: int) -> list[Shown]:
        seen, limit = self._children.get(number, set()), self.protocol.max_children
        nodes = await self.retriever.expand(list(self.numbers)[number - 1], self.query, len(seen) + limit)
        # With nothing new, show the best again: they may have been cut short the first time.
        nodes = [node for node in nodes if node.id not in seen] or nodes
        return [Shown(n.id, n.title, n.text, parent=number, corpus_id=n.corpus_id) for n in nodes[:limit]]

    def _show(self, observation: Observation) -> Observation:
        for item in observation.items:
            if item.number is None:
                self.read.add(item.node)
            else:
                self.numbers[item.node] = item.number
            if item.parent is not None:
                self._children.setdefault(item.parent, set()).add(item.node)
        return observation

    def _render(self, template: str, items: Sequence[Shown], budget: int) -> Observation:
        """Fits the items to the budget by cutting their texts, never the tags, ids or titles around them."""
        numbers, whole = dict(self.numbers), []
        for item in items:
            number = numbers.setdefault(item.node, len(numbers) + 1) if item.corpus_id is None else None
            title, text = (self.chat.plain(" ".join(part.split())) for part in (item.title, item.text))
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

    def _text(self, template: str, items: Sequence[Shown]) -> str:
        templates = self.protocol.templates
        lines = [
            fill(templates.node if item.number else templates.passage, id=item.number, **vars(item))
            for item in items
        ]
        return fill(template, items="\n".join(lines) or templates.nothing)
