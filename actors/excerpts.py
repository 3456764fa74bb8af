"""Chooses the sentences of a search's passages that the agent is shown."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import regex

from deepcontrol_core.evidence import Passage
from deepcontrol_core.scores import UNSPACED
from deepcontrol_core.sentences import sentences

ELLIPSIS = "..."
# Six letters are a rough stem in most languages. Scripts without spaces count by the character.
_TERM = regex.compile(rf"([{UNSPACED}])|([^\W{UNSPACED}]{{1,6}})[^\W{UNSPACED}]*")
RANK_DECAY = 0.7  # A sentence's score falls with its passage's rank to this power.
NEIGHBOUR = 0.3  # A sentence inherits this share of the match of the sentence before or after it.
OPENING = 0.2  # A passage's first sentence often says who or what the others are about.
FLOOR = 0.1  # This lets the best passages fill what room is left.


def excerpts(query: str, passages: Sequence[Passage], budget: int, count: Callable[[str], int]) -> list[str]:
    """Returns the best sentences of each passage, within `budget` tokens in all. Some may get none.

    `count` gives the tokens of a text. An ellipsis marks each place where sentences were left out.
    """
    split = [sentences(" ".join(passage.text.split())) for passage in passages]
    chosen: list[set[int]] = [set() for _ in passages]
    for rank, index in _ranked(query, split):
        label = "" if chosen[rank] else f"[1] {passages[rank].place}: {ELLIPSIS}\n"
        cost = count(label + split[rank][index])
        if cost <= budget or not any(chosen):
            chosen[rank].add(index)
            budget -= cost
    return [_joined(own, kept) for own, kept in zip(split, chosen, strict=True)]


def _ranked(query: str, split: Sequence[Sequence[str]]) -> list[tuple[int, int]]:
    """Returns each sentence as its passage's rank and its own index, best first."""
    wanted = _terms(query)
    found = [[_terms(sentence) & wanted for sentence in own] for own in split]
    frequency = Counter(term for own in found for terms in own for term in terms)
    weight = {term: math.log(1 + sum(map(len, split)) / count) for term, count in frequency.items()}
    matches = [[math.fsum(weight[term] for term in terms) for terms in own] for own in found]
    best = max((match for own in matches for match in own), default=0) or 1
    scores = {
        (rank, index): (
            (match + NEIGHBOUR * max(own[max(index - 1, 0) : index + 2])) / best
            + OPENING * (index == 0)
            + FLOOR
        )
        / (rank + 1) ** RANK_DECAY
        for rank, own in enumerate(matches)
        for index, match in enumerate(own)
    }
    return sorted(scores, key=lambda place: -scores[place])


def _terms(text: str) -> set[str]:
    return {character or stem for character, stem in _TERM.findall(text.lower())}


def _joined(own: Sequence[str], kept: set[int]) -> str:
    parts = (s if i in kept else ELLIPSIS for i, s in enumerate(own) if i in kept or i == 0 or i - 1 in kept)
    return " ".join(parts) if kept else ""
