"""From headings and paragraphs in reading order to a tree."""

from collections.abc import Sequence
from typing import NamedTuple

from deepcontrol_core.tables.cells import clean
from retrieval_service.tree import Paragraph, Section


class Block(NamedTuple):
    text: str
    level: int = 0  # a heading's, from 1; 0 for a paragraph


def add_paragraph(section: Section, headings: Sequence[str], paragraph: Paragraph) -> None:
    """Only ever at the end, so that leaves stay in reading order when a heading comes back."""
    for heading in headings:
        last = section.children[-1] if section.children else None
        if not isinstance(last, Section) or last.title != heading:
            last = Section(heading)
            section.children.append(last)
        section = last
    section.children.append(paragraph)


def build_document(name: str, title: str, blocks: Sequence[Block]) -> Section:
    """A heading that opens the document and outranks all others replaces `title`."""
    blocks = _tidy(blocks)
    if len(blocks) > 1 and blocks[0].level and not any(0 < b.level <= blocks[0].level for b in blocks[1:]):
        title, blocks = blocks[0].text, blocks[1:]
    document = Section(clean(title))
    opened: list[Block] = []
    count = 0
    for block, following in zip(blocks, [*blocks[1:], Block("", 1)], strict=False):
        if block.level:
            opened = [heading for heading in opened if heading.level < block.level]
        # A heading with nothing under it is kept as text, so that it can still be found.
        if block.level and not 0 < following.level <= block.level:
            opened.append(block)
        else:
            count += 1
            add_paragraph(document, [h.text for h in opened], Paragraph(f"{name}#{count}", block.text))
    return document


def _tidy(blocks: Sequence[Block]) -> list[Block]:
    """Drops empty blocks, and keeps a list or an example with the sentence that leads to it."""
    kept: list[Block] = []
    for block in blocks:
        if not (text := clean(block.text)):
            continue
        if kept and kept[-1].text.endswith((":", "：")) and not (block.level or kept[-1].level):
            text = f"{kept.pop().text}\n{text}"
        kept.append(Block(text, block.level))
    return kept
