"""Paragraphs too long for an encoder or an observation are cut at sentence ends."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

import regex

from deepcontrol_core.scores import UNSPACED
from retrieval_service.index.summary import SENTENCE_END
from retrieval_service.tree import Paragraph, Section

MAX_WORDS = 300
PIECE_WORDS = 150

_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]{{1,50}}")


def split_paragraphs(section: Section) -> Section:
    """In place. The pieces keep their paragraph's id."""
    children: list[Section | Paragraph] = []
    for child in section.children:
        if isinstance(child, Section):
            children.append(split_paragraphs(child))
        elif _surely_short(child.text):
            children.append(child)
        else:
            children += (Paragraph(child.id, piece) for piece in _pieces(child.text))
    section.children = children
    return section


def _surely_short(text: str) -> bool:
    """Spares nearly every passage the count of its words. Unspaced scripts take three bytes a character."""
    extra_bytes = len(text.encode()) - len(text)
    return text.count(" ") + text.count("\n") + text.count("\t") + extra_bytes + len(text) // 50 < MAX_WORDS


def _pieces(text: str) -> Iterator[str]:
    starts = [match.start() for match in _WORD.finditer(text)]
    total = len(starts)
    if total <= MAX_WORDS:
        yield text
        return
    # Each sentence end, as the number of words before it.
    ends = {bisect_left(starts, match.end()): match.end() for match in SENTENCE_END.finditer(text)}
    counts = [count for count in ends if count < total]
    done = offset = 0
    while (pieces := round((total - done) / PIECE_WORDS)) > 1:
        aim = done + (total - done) // pieces
        near = counts[bisect_right(counts, done) : bisect_right(counts, done + MAX_WORDS)]
        if not near and total - done <= MAX_WORDS:
            break
        done = min(near, key=lambda count: abs(count - aim), default=aim)
        end = ends.get(done, starts[done])
        yield text[offset:end].strip()
        offset = end
    yield text[offset:].strip()
