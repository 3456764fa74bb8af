"""From headings and paragraphs in reading order to a tree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.cells import clean
from retrieval_service.tree import Paragraph, Section

MAX_NESTING = 100
# A heading is indexed with every paragraph below it. A longer one is prose that only looks like a heading.
LONGEST_HEADING = 500
_LONGEST_LEAD = 1500


class Block(NamedTuple):
    """A heading or a paragraph. A heading without text ends the open sections of its level and below."""

    text: str
    level: int = 0  # a heading's, from 1; 0 for a paragraph
    verbatim: bool = False  # whether it holds a block of code or maths
    leads: bool = False  # whether it belongs with the next paragraph, as a label or a signature does


class Outline(NamedTuple):
    title: str  # the one that the file declares, if any
    blocks: list[Block]


def add_paragraph(place: str, section: Section, headings: Sequence[str], paragraph: Paragraph) -> None:
    """Adds it at the very end, so that leaves stay in reading order when a heading comes back."""
    if len(headings) > MAX_NESTING:
        raise UserError(
            f"{place}: its sections nest {len(headings):,} deep, and the limit is {MAX_NESTING}. "
            "List only the headings that stand above this paragraph."
        )
    for heading in headings:
        last = section.children[-1] if section.children else None
        if not isinstance(last, Section) or last.title != heading:
            last = Section(heading)
            section.children.append(last)
        section = last
    section.children.append(paragraph)


def build_document(place: str, title: str, blocks: Sequence[Block], ids: Iterator[str]) -> Section:
    """Nests the blocks under their headings. A heading that outranks all others may replace `title`."""
    title, blocks = _take_title(title, _tidy(blocks))
    document = Section(clean(title)[:LONGEST_HEADING])
    opened: list[Block] = []
    for block, following in zip(blocks, [*blocks[1:], Block("", 1)], strict=False):
        if block.level:
            opened = [heading for heading in opened if heading.level < block.level]
        if not block.text:
            continue
        # A heading with nothing under it is kept as text, so that it can still be found.
        if block.level and not 0 < following.level <= block.level:
            opened.append(block)
        else:
            paragraph = Paragraph(next(ids), block.text, verbatim=block.verbatim)
            add_paragraph(place, document, [heading.text for heading in opened], paragraph)
    return document


def _take_title(title: str, blocks: list[Block]) -> tuple[str, list[Block]]:
    """The first heading is the title if it outranks all others, and opens the document or has level 1."""
    headings = [(at, block) for at, block in enumerate(blocks) if block.level and block.text]
    if len(blocks) < 2 or not headings:
        return title, blocks
    at, first = headings[0]
    after_a_banner = first.level == 1 and at < len(blocks) - at - 1
    if (at == 0 or after_a_banner) and all(other.level > first.level for _, other in headings[1:]):
        return first.text, blocks[:at] + blocks[at + 1 :]
    return title, blocks


def _tidy(blocks: Sequence[Block]) -> list[Block]:
    """Drops empty paragraphs, and keeps a list or an example with the words that lead to it."""
    kept: list[Block] = []
    for block in blocks:
        text = clean(block.text)
        block = block._replace(text=text, level=block.level if len(text) <= LONGEST_HEADING else 0)
        if not block.level and text and kept and _leads_on(kept[-1]):
            lead = kept.pop()
            block = block._replace(text=f"{lead.text}\n{text}", verbatim=lead.verbatim or block.verbatim)
        if text or block.level:
            kept.append(block)
    return kept


def _leads_on(block: Block) -> bool:
    introduces = block.leads or block.text.endswith((":", "："))
    return introduces and not block.level and len(block.text) <= _LONGEST_LEAD
