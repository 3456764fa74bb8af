"""Plain text, with underlined headings or a wiki's `== Heading ==`."""

import re
from collections.abc import Iterator
from itertools import groupby
from textwrap import dedent

from retrieval_service.readers.outline import LONGEST_HEADING, Block, Outline

_RULE = re.compile(r"([=\-~^*#+])\1{2,}")
# WikiText puts spaces between the signs, as in `= = Rivers = =`.
_WIKI_HEADING = re.compile(r" *(=(?: ?=){0,5}+) *([^\s=](?:.*[^\s=])?) *\1")
_WIKITEXT_LINE = re.compile(r" \S")  # WikiText begins every paragraph with one space.
_FINISHED = re.compile(r"[.!?。] ?[\"')”]?$")


def text_outlines(text: str) -> list[Outline]:
    """Returns one outline, or one for each page if the text opens with a wiki's `= Title =`."""
    lines = [line.rstrip() for line in text.splitlines()]
    paragraphs = [[*group] for filled, group in groupby(lines, key=bool) if filled]
    plain = [*_plain_blocks(paragraphs)]
    wiki = [block for paragraph in paragraphs for block in _wiki_blocks(paragraph)]
    if sum(block.level > 0 for block in plain) >= sum(block.level > 0 for block in wiki):
        return [Outline("", plain)]
    if wiki[0].level != 1:
        return [Outline("", wiki)]
    pages: list[Outline] = []
    for block in wiki:
        if block.level == 1:
            pages.append(Outline(block.text, []))
        pages[-1].blocks.append(block)
    return pages


def _wiki_heading(line: str) -> Block | None:
    if line.endswith("=") and len(line) <= LONGEST_HEADING and (match := _WIKI_HEADING.fullmatch(line)):
        return Block(match[2], match[1].count("="))
    return None


def _wiki_blocks(lines: list[str]) -> Iterator[Block]:
    """A wiki's paragraphs take a line each, so a line that ends a sentence also ends its paragraph."""
    held: list[str] = []
    for line in lines:
        # A formula can look like a page's title, so a title must stand alone.
        if (heading := _wiki_heading(line)) and (heading.level > 1 or len(lines) == 1):
            yield from (Block("\n".join(held)), heading) if held else (heading,)
            held = []
            continue
        held.append(line)
        if _FINISHED.search(line[-3:]) or _WIKITEXT_LINE.match(line):
            yield Block("\n".join(held))
            held = []
    if held:
        yield Block("\n".join(held))


def _plain_blocks(paragraphs: list[list[str]]) -> Iterator[Block]:
    """An underlined line is a heading, ranked by its style's first use."""
    styles: dict[str, int] = {}
    example: list[str] = []  # the indented paragraphs after a colon, which are one block of code
    introduced = False
    for lines in paragraphs:
        if introduced and all(line.startswith(("  ", "\t")) for line in lines):
            example.append("\n".join(lines))
            continue
        if example:
            yield _example(example)
            example = []
        at = 1 if _RULE.fullmatch(lines[0]) else 0
        if len(lines) > at + 1 and _RULE.fullmatch(lines[at + 1]) and re.search(r"\w", lines[at]):
            yield Block(lines[at], styles.setdefault(lines[at + 1][0] * (at + 1), len(styles) + 1))
            lines = lines[at + 2 :]
        yield Block("\n".join(lines))
        introduced = bool(lines) and lines[-1].endswith(":") and not lines[-1][0].isspace()
    if example:
        yield _example(example)


def _example(paragraphs: list[str]) -> Block:
    return Block(dedent("\n\n".join(paragraphs)), verbatim=True)
