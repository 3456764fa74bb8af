"""A page's headings and paragraphs, without its navigation, scripts and styles."""

import re
from collections.abc import Iterator

from selectolax.lexbor import LexborHTMLParser, LexborNode

from retrieval_service.readers.outline import Block

_NOT_CONTENT = (
    "script, style, template, noscript, svg, iframe, nav, select, body > footer, [hidden], "
    "[role=navigation], [role=search], [role=banner], [role=contentinfo], "
    ".headerlink, .hash-link, .mw-editsection"
)
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
# A list or a table is one paragraph, with a line for each item or row.
_GROUPS = {"ul", "ol", "dl", "table"}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "caption", "center", "dd", "details", "div", "dt"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "li", "main", "p", "pre", "section"),
    *("summary", "tr", *_GROUPS),
}
_SPACES = re.compile(r"\s+")
_TRAILING_SPACES = re.compile(r"(?<! ) +(?=\n)")


def html_blocks(html: str | bytes) -> tuple[str, list[Block]]:
    """The page's title and blocks. Bytes are decoded as the page declares."""
    page = LexborHTMLParser(html, encoding=True)
    title = page.css_first("head > title")
    root = page.css_first("main:not([hidden]), [role=main]") or page.body
    skipped = {node.mem_id for node in page.css(_NOT_CONTENT)}
    return " ".join(title.text().split()) if title else "", _blocks(root, skipped) if root else []


def _blocks(root: LexborNode, skipped: set[int]) -> list[Block]:
    blocks: list[Block] = []
    lines = [""]
    groups = cells = preformatted = level = 0

    def end_block() -> None:
        text = [line.removesuffix(" | ").rstrip() for line in lines]
        blocks.append(Block((" " if level else "\n").join(line for line in text if line), level))
        lines[:] = [""]

    for node, step in _walk(root, skipped):
        tag = node.tag
        if tag == "-text":
            text = node.text_content or ""
            if not preformatted:
                text = _SPACES.sub(" ", text)
                text = text.lstrip() if lines[-1][-1:] in " \n" else text
            lines[-1] += _TRAILING_SPACES.sub("", text)
        elif tag in _HEADINGS:
            end_block()
            level = _HEADINGS[tag] if step > 0 else 0
        elif tag in ("td", "th"):
            cells += step
            if step < 0 and lines[-1]:
                lines[-1] = lines[-1].rstrip() + " | "
        elif tag == "br" or tag in _BLOCKS:
            inside = groups > 1 if step < 0 and tag in _GROUPS else groups > 0
            groups += step * (tag in _GROUPS)
            preformatted += step * (tag == "pre")
            if cells and tag != "tr":
                lines[-1] += "" if lines[-1][-1:] in " \n" else " "
            elif inside or level or tag == "br":
                lines.append("")
            else:
                end_block()
    end_block()
    return blocks


def _walk(root: LexborNode, skipped: set[int]) -> Iterator[tuple[LexborNode, int]]:
    """1 on the way into a node, -1 on the way out of an element. Real pages nest too deep to recurse."""
    stack = [(root, 1)]
    while stack:
        node, step = stack.pop()
        if node.mem_id in skipped:
            continue
        yield node, step
        if step > 0 and node.is_element_node:
            stack.append((node, -1))
            stack += ((child, 1) for child in reversed([*node.iter(include_text=True)]))
