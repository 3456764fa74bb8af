"""A page's headings and paragraphs, without its navigation, scripts and styles."""

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from selectolax.lexbor import LexborHTMLParser, LexborNode

from deepcontrol_core.errors import UserError
from retrieval_service.readers.outline import Block, Outline

_NOT_CONTENT = (
    "script, style, template, noscript, svg, iframe, nav, select, body > footer, [hidden], "
    "[role=navigation], [role=search], [role=banner], [role=contentinfo], "
    ".headerlink, .hash-link, .mw-editsection, .viewcode-link, .linenos, .katex-html"
)
_VERBATIM = "pre, div.math, div.arithmatex"
_LABELS = ".admonition-title, summary"
# Sphinx describes a function, a class or an option in a definition list that opens with its signature.
_SIGNATURES = "dl > dt.sig"
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
# A list or a table is one paragraph, with a line for each item or row.
_GROUPS = {"ul", "ol", "dl", "table"}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "caption", "center", "dd", "details", "div", "dt"),
    *("figcaption", "figure", "footer", "form", "header", "hr", "li", "main", "p", "pre", "section"),
    *("summary", "tr", *_GROUPS),
}
# The parser's time is quadratic in how deep these elements nest.
_CONTAINER = re.compile(
    rb"<(/?)(?:article|aside|blockquote|center|details|div|dl|figure|ol|section|span|ul)\b", re.I
)
MAX_OPEN_ELEMENTS = 10_000
_SPACES = re.compile(r"\s+")
_TRAILING_SPACES = re.compile(r"(?<! ) +(?=\n)")


def html_outline(path: Path, html: str | bytes) -> Outline:
    """Returns the page's title and blocks. Bytes are decoded as the page declares."""
    tags = _CONTAINER.finditer(html.encode() if isinstance(html, str) else html)
    if max(accumulate(-1 if tag[1] else 1 for tag in tags), default=0) > MAX_OPEN_ELEMENTS:
        raise UserError(
            f"{path}: its elements nest more than {MAX_OPEN_ELEMENTS:,} deep. Add the missing closing tags."
        )
    page = LexborHTMLParser(html, encoding=True)
    title = page.css_first("head > title")
    root = page.css_first("main:not([hidden]), [role=main]") or page.body
    return Outline(" ".join(title.text().split()) if title else "", _Reader(page).read(root) if root else [])


class _Reader:
    """Collects text into lines, and lines into blocks, on a walk through a page."""

    def __init__(self, page: LexborHTMLParser) -> None:
        self.skipped, self.verbatim, self.labels, self.signatures = (
            {node.mem_id for node in page.css(selector)}
            for selector in (_NOT_CONTENT, _VERBATIM, _LABELS, _SIGNATURES)
        )
        self.entries = {node.parent.mem_id for node in page.css(_SIGNATURES) if node.parent}
        self.blocks: list[Block] = []
        self.lines: list[list[str]] = [[]]  # each in pieces, none of them empty
        self.holds_verbatim = False
        self.level = 0  # of the heading being read
        # How many elements of each kind are open.
        self.groups = self.cells = self.preformatted = self.open_entries = 0

    def read(self, root: LexborNode) -> list[Block]:
        for node, step in self._walk(root):
            if node.tag == "-text":
                self._write(node.text_content or "")
            elif node.tag == "math" and step > 0:
                self._write(_formula(node))
            elif node.tag in _HEADINGS:
                self._end_block()
                self.level = _HEADINGS[node.tag] if step > 0 else 0
            elif node.tag in ("td", "th"):
                self.cells += step
                if step < 0 and (line := self.lines[-1]):
                    line[-1] = line[-1].rstrip() + " | "
            elif node.mem_id in self.entries:
                self._entry(node, step)
            elif node.tag == "br" or node.tag in _BLOCKS:
                self._boundary(node, step)
        self._end_block()
        return self.blocks

    def _walk(self, root: LexborNode) -> Iterator[tuple[LexborNode, int]]:
        """Yields 1 on the way into a node and -1 on the way out. Real pages nest too deep to recurse."""
        stack = [(root, 1)]
        while stack:
            node, step = stack.pop()
            if node.mem_id in self.skipped:
                continue
            yield node, step
            if step > 0 and node.is_element_node and node.tag not in ("br", "math"):
                stack.append((node, -1))
                stack += ((child, 1) for child in reversed([*node.iter(include_text=True)]))

    def _write(self, text: str) -> None:
        line = self.lines[-1]
        if self.preformatted:
            text, self.holds_verbatim = _TRAILING_SPACES.sub("", text), True
        else:
            text = _SPACES.sub(" ", text)
            text = text.lstrip() if not line or line[-1][-1] in " \n" else text
        if text:
            line.append(text)

    def _entry(self, node: LexborNode, step: int) -> None:
        """Makes a section of a described function or class, named by its signature without the arguments."""
        self._end_block()
        name = node.css_first("dt", default=node).text().partition("(")[0].strip(" \n¶#") if step > 0 else ""
        self.blocks.append(Block(" ".join(name.split()), len(_HEADINGS) + self.open_entries + (step > 0)))
        self.open_entries += step

    def _boundary(self, node: LexborNode, step: int) -> None:
        """Ends a block, or within a list, a table or a heading only a line."""
        tag, verbatim = node.tag, node.mem_id in self.verbatim
        within = self.groups > (step < 0 and tag in _GROUPS)
        self.groups += step * (tag in _GROUPS)
        self.preformatted += step * verbatim
        if tag == "br" and self.preformatted:
            self._write("\n")
        elif self.cells and tag != "tr":
            self._write("" if self.preformatted else " ")
        elif tag == "br" or self.level or (within and not (verbatim and step < 0)):
            self.lines.append([])
        else:  # A block of code also ends the part of a list that leads to it, so that it need not be cut.
            self._end_block(leads=step < 0 and (node.mem_id in self.labels or node.mem_id in self.signatures))

    def _end_block(self, leads: bool = False) -> None:
        lines = ("".join(line).removesuffix(" | ").rstrip() for line in self.lines)
        if text := (" " if self.level else "\n").join(filter(None, lines)):
            self.blocks.append(Block(text, self.level, self.holds_verbatim, leads))
        self.lines, self.holds_verbatim = [[]], False


def _formula(math: LexborNode) -> str:
    """Returns the TeX that MathML carries along, since its own text loses fractions and exponents."""
    source = math.css_first("annotation")
    return math.attributes.get("alttext") or (source or math).text()
