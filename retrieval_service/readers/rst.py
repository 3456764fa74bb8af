"""reStructuredText, parsed by docutils and read by way of HTML."""

import re
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from docutils import frontend, nodes, utils
from docutils.parsers.rst import Parser
from docutils.parsers.rst.states import Inliner
from docutils.transforms.references import Substitutions

from deepcontrol_core.errors import UserError
from retrieval_service.readers.html import html_outline
from retrieval_service.readers.outline import Outline
from retrieval_service.readers.sphinx import register_names

_LONGEST_SUBSTITUTION = 10_000
# Up to 3,000 characters, ending with a sentence or else a word if that is possible.
_PIECE = re.compile(r".{1,3000}\Z|.{1,3000}\.\s|.{1,3000}\s|.{1,3000}", re.DOTALL)
_NEVER = 5  # a level that no message of docutils reaches
_PAGE_SETTINGS = {"orphan", "tocdepth", "nosearch", "no-search", "nocomments"}
_TAGS = {
    **dict.fromkeys(("literal_block", "doctest_block"), "pre"),
    **dict.fromkeys(("bullet_list", "enumerated_list", "field_list", "option_list", "line_block"), "ul"),
    **dict.fromkeys(("list_item", "field", "option_list_item", "line"), "li"),
    **dict.fromkeys(("paragraph", "title", "attribution", "container", "footnote", "citation"), "div"),
    **{
        "definition_list": "dl",
        "term": "dt",
        "definition": "dd",
        "row": "tr",
        "entry": "td",
        "tgroup": "table",
    },
}
_AROUND = {
    **dict.fromkeys(("footnote_reference", "citation_reference"), (" [", "]")),
    **{"label": ("[", "]:"), "field_name": ("", ":"), "classifier": (": ", ""), "option": ("", " ")},
}


class _PiecewiseInliner:
    """Reads a long paragraph in pieces, since docutils takes time quadratic in a paragraph's length."""

    def __init__(self) -> None:
        self.inliner = Inliner()  # It cannot be subclassed: it builds its patterns from its own class.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inliner, name)

    def parse(self, text: str, lineno: int, memo: Any, parent: Any) -> tuple[list[Any], list[Any]]:
        found: list[Any] = []
        for piece in _PIECE.findall(text):
            found += self.inliner.parse(piece, lineno, memo, parent)[0]
        return found, []


def rst_outline(path: Path, text: str) -> Outline:
    """Reads one file alone: it can neither include another file nor fetch an address."""
    settings = frontend.get_default_settings(Parser)
    settings.file_insertion_enabled = settings.raw_enabled = False
    settings.report_level = settings.halt_level = _NEVER
    settings.line_length_limit = len(text) * settings.tab_width
    document = utils.new_document(str(path), settings)
    register_names(text)
    inliner: Any = _PiecewiseInliner()
    try:
        Parser(inliner=inliner).parse(text, document)
        settings.line_length_limit = _LONGEST_SUBSTITUTION
        Substitutions(document).apply()
        blocks = html_outline(path, "".join(_html(document, 0))).blocks
    except RecursionError:
        raise UserError(f"{path}: its lists, quotations or sections nest too deep. Flatten them.") from None
    # Sphinx names a page after its first heading.
    return Outline(next((block.text for block in blocks if block.level == 1), ""), blocks)


def _is_hidden(node: nodes.Element) -> bool:
    if isinstance(node, nodes.field):
        return node[0].astext() in _PAGE_SETTINGS
    return isinstance(node, nodes.Invisible) and not isinstance(node, nodes.target)


def _html(node: nodes.Node, depth: int) -> Iterator[str]:
    """Writes just enough HTML to tell headings, paragraphs, lists, tables and code apart."""
    if not isinstance(node, nodes.Element):
        yield escape(node.astext())
        return
    children, tag = node.children, _TAGS.get(node.tagname)
    if isinstance(node, nodes.system_message):
        # An error holds the source that it could not parse, such as a ragged table.
        children = [each for each in children if isinstance(each, nodes.literal_block) and node["level"] >= 3]
    elif _is_hidden(node):
        return
    elif isinstance(node, nodes.title) and isinstance(node.parent, nodes.section):
        tag = f"h{min(depth, 6)}"
    before, after = _AROUND.get(node.tagname, ("", ""))
    yield f'<{tag} class="{escape(" ".join(node["classes"]))}">' if tag else before
    for child in children:
        yield from _html(child, depth + isinstance(node, nodes.section))
    yield f"</{tag}>" if tag else after
