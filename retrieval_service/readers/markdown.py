"""Markdown, with the extensions that documentation sites use, read by way of HTML."""

import re
import tomllib
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any

import yaml
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, paragraph
from markdown_it.rules_inline import StateInline
from mdit_py_plugins.dollarmath.index import math_inline_dollar

from deepcontrol_core.errors import UserError
from retrieval_service.readers.html import html_outline
from retrieval_service.readers.outline import MAX_NESTING, Outline

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(.*?)\n\1[ \t]*(?:\n|$)", re.DOTALL)
_CODE = re.compile(r"<(script|style)\b(?:(?!<\1\b).)*?</\1>", re.DOTALL | re.IGNORECASE)
# Other tags in Markdown are the writer's words, as in List<String> or "wrap it in <answer>".
_NOT_FORMATTING = re.compile(
    r"<(?!!--|/?(?:a|b|blockquote|br|center|code|dd|del|details|div|dl|dt|em|figcaption|figure|font|h[1-6]|hr|i"
    r"|img|kbd|li|ol|p|picture|pre|small|source|span|strong|sub|summary|sup|table|tbody|td|th|thead|tr|u|ul)"
    r"[\s/>])",
    re.IGNORECASE,
)
_MATHS = re.compile(r"\$\$(?!.*\$\$.)|\\\[$|\\begin\{([a-zA-Z]+\*?)\}")
# Markdown also escapes brackets in this way, so only a sign of TeX between them makes them maths.
_BRACKETED = re.compile(r"\\\((?:(?!\\\().){1,1000}?\\\)|\\\[(?:(?!\\\[).){1,1000}?\\]")
_TEX = re.compile(r"\\[a-zA-Z]|(?<!\\)[\^_=]")
_MATHS_LINES = 200  # An opening that is not closed within these is ordinary text.
# MkDocs indents the body of a note or a tab. Docusaurus, VitePress and MyST fence it with colons.
_INDENTED = re.compile(r'(?:(?:!!!|\?\?\?\+?) +(?=\w)|===[+!]* +(?="))([^"]*)(?:"(.*)")?')
_FENCED = re.compile(r"(?::{3,}+|/{3,}+(?= |$))(.*)")
_ANCHOR = re.compile(r"\{:? ?#[^{}]*\}$")
_MDX_IMPORT = re.compile(r"""import [^'"]+ from ['"][^'"]+['"];?""")


def markdown_outline(path: Path, text: str) -> Outline:
    title, text = _front_matter(text)
    tokens = _PARSER.parse(text)
    for token in tokens:
        if token.level >= MAX_NESTING - 1 and token.nesting > 0:  # The parser drops whatever lies deeper.
            raise UserError(
                f"{path}: its lists or quotations nest more than {MAX_NESTING // 2 - 1} deep. Flatten them."
            )
    blocks = html_outline(path, _PARSER.renderer.render(tokens, _PARSER.options, {})).blocks
    return Outline(title, [b._replace(text=_ANCHOR.sub("", b.text)) if b.level else b for b in blocks])


def _front_matter(text: str) -> tuple[str, str]:
    """Returns the title that YAML or TOML at the top declares, and the text that follows."""
    if match := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, ValueError, RecursionError):
            fields = yaml.load(match[2], yaml.BaseLoader) if match[1] == "---" else tomllib.loads(match[2])
            if isinstance(fields, dict):
                title = fields.get("title")
                return title if isinstance(title, str) else "", text[match.end() :]
    return "", text


def _line(state: StateBlock, number: int) -> str:
    return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()


def _display_maths(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps a formula as it is written, where a line of it could pass for a heading or a list."""
    if state.is_code_block(start) or not (opening := _MATHS.match(_line(state, start))):
        return False
    closing = rf"\end{{{opening[1]}}}" if opening[1] else "$$" if opening[0] == "$$" else r"\]"
    for last in range(start, min(end, start + _MATHS_LINES)):
        line = _line(state, last)[opening.end() if last == start else 0 :]
        if closing in line:
            if not silent:
                state.push("fence", "code", 0).content = state.getLines(
                    start, last + 1, state.blkIndent, False
                )
                state.line = last + 1
            return True
        if line.startswith(("```", "## ", opening[0])):
            break
    return False


def _bracketed_maths(state: StateInline, silent: bool) -> bool:
    match = _BRACKETED.match(state.src, state.pos, state.posMax)
    if not (match and _TEX.search(match[0])):
        return False
    if not silent:
        state.push("math_inline", "math", 0).content = match[0]
    state.pos = match.end()
    return True


def _callout(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Reads the opening line of a note or a tab as a label, and an indented body as Markdown."""
    line = _line(state, start)
    indented, fenced = _INDENTED.fullmatch(line), _FENCED.fullmatch(line)
    if state.is_code_block(start) or not (match := indented or fenced):
        return False
    if not silent:
        label = (indented[2] if indented else "") or match[1].strip(" {}")
        label = _PARSER.renderInline(label[:1].upper() + label[1:])
        state.push("html_block", "", 0).content = f'<p class="admonition-title">{label}</p>'
        state.line = start + 1
        if indented:
            outer, state.blkIndent = state.blkIndent, state.sCount[start] + 4
            state.push("callout_open", "div", 1)
            state.md.block.tokenize(state, start + 1, end)
            state.push("callout_close", "div", -1)
            state.blkIndent = outer
    return True


def _footnote(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps a footnote as a paragraph, where a short one would pass for a link's target."""
    return _line(state, start).startswith("[^") and paragraph(state, start, end, silent)


def _import(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Passes over a line in which MDX imports a component."""
    if found := bool(_MDX_IMPORT.fullmatch(_line(state, start))):
        state.line = start + 1
    return found


def _render_html(_renderer: Any, tokens: Any, index: int, *_: Any) -> str:
    return _NOT_FORMATTING.sub("&lt;", _CODE.sub("", tokens[index].content))


def _render_maths(_renderer: Any, tokens: Any, index: int, *_: Any) -> str:
    token = tokens[index]
    return escape(token.markup + token.content + token.markup)


def _parser() -> MarkdownIt:
    parser = MarkdownIt(options_update={"maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
    interrupts: Any = {"alt": ["paragraph", "reference", "blockquote", "list"]}
    parser.block.ruler.before("table", "display_maths", _display_maths, interrupts)
    parser.block.ruler.before("table", "callout", _callout, interrupts)
    parser.block.ruler.before("reference", "footnote", _footnote)
    parser.block.ruler.before("reference", "import", _import)
    # With these options, "$5 or $6" is not maths.
    inline_maths = math_inline_dollar(allow_space=False, allow_digits=False, allow_double=True)
    parser.inline.ruler.before("escape", "math_inline", inline_maths)
    parser.inline.ruler.before("escape", "bracketed_maths", _bracketed_maths)
    for kind in ("html_inline", "html_block"):
        parser.add_render_rule(kind, _render_html)
    for kind in ("math_inline", "math_inline_double"):
        parser.add_render_rule(kind, _render_maths)
    return parser


_PARSER = _parser()
