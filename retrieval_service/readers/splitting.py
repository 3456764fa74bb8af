"""Cuts paragraphs that are too long for an encoder or an observation: prose at sentence ends."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import regex

from deepcontrol_core.scores import UNSPACED
from deepcontrol_core.sentences import SENTENCE_END
from deepcontrol_core.tables.cells import clean
from retrieval_service.tree import Paragraph, Section

MAX_WORDS = 300
# Code and maths mean little in pieces, so they stay whole up to about what one observation can show.
MAX_VERBATIM_WORDS = 600

_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]{{1,50}}")
_BLANK_LINE = regex.compile(r"\n\n")
_LINE_END = regex.compile(r"\n")


def split_paragraphs(section: Section) -> Section:
    """In place. The pieces keep their paragraph's id."""
    children: list[Section | Paragraph] = []
    for child in section.children:
        if isinstance(child, Section):
            children.append(split_paragraphs(child))
        elif _surely_short(child.text):
            children.append(child)
        else:
            children += _split(child)
    section.children = children
    return section


def _split(paragraph: Paragraph) -> list[Paragraph]:
    if paragraph.verbatim:
        pieces = [*_pieces(paragraph.text, MAX_VERBATIM_WORDS, (_BLANK_LINE, _LINE_END))]
    else:
        pieces = [piece.lstrip() for piece in _pieces(paragraph.text, MAX_WORDS, (SENTENCE_END,))]
    if len(pieces) == 1:
        return [paragraph]
    if not (contents := clean(paragraph.contents or "")).endswith(paragraph.text):
        return [Paragraph(paragraph.id, piece) for piece in pieces]
    title_line = contents.removesuffix(paragraph.text)
    return [Paragraph(paragraph.id, piece, title_line + piece) for piece in pieces]


def _surely_short(text: str) -> bool:
    """Spares nearly every passage the count of its words. Unspaced scripts take three bytes a character."""
    extra_bytes = len(text.encode()) - len(text)
    return text.count(" ") + text.count("\n") + text.count("\t") + extra_bytes + len(text) // 50 < MAX_WORDS


def _pieces(text: str, most: int, breaks: Sequence[regex.Pattern[str]]) -> Iterator[str]:
    """Cuts a text of over `most` words into pieces of about half that, at the first of `breaks` in reach."""
    starts = array("q", (match.start() for match in _WORD.finditer(text)))
    total = len(starts)
    if total <= most:
        yield text
        return
    # The places to cut, by the number of words before each.
    ends = [{bisect_left(starts, m.end()): m.end() for m in pattern.finditer(text)} for pattern in breaks]
    counts = [[count for count in places if count < total] for places in ends]
    done = offset = 0
    while (pieces := round(2 * (total - done) / most)) > 1:
        aim = done + (total - done) // pieces
        in_reach = (each[bisect_right(each, done) : bisect_right(each, done + most)] for each in counts)
        near = next(filter(None, in_reach), [])
        if not near and total - done <= most:
            break
        done = min(near, key=lambda count: abs(count - aim), default=aim)
        end = next((places[done] for places in ends if done in places), starts[done])
        yield text[offset:end].lstrip("\n").rstrip()
        offset = end
    yield text[offset:].lstrip("\n")
