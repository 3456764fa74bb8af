"""Markdown, HTML, text and PDF files, each one document."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from markdown_it import MarkdownIt

from deepcontrol_core.tables.files import reading
from retrieval_service.readers.html import html_blocks
from retrieval_service.readers.outline import Block, build_document
from retrieval_service.tree import Section

MARKDOWN = {".md", ".markdown", ".mdx"}
HTML = {".html", ".htm", ".xhtml"}
SUFFIXES = {".txt", ".text", ".rst", ".pdf", *MARKDOWN, *HTML}

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
_UNDERLINED = re.compile(r"(?:[=\-~^*#]{3,}\n)?([^\n]*\w[^\n]*)\n([=\-~^*#])\2{2,}(?:\n|$)")
_CODE = re.compile(r"<(script|style)\b.*?</\1>", re.DOTALL | re.IGNORECASE)
# Other tags in Markdown are the writer's words, as in List<String> or "wrap it in <answer>".
_NOT_FORMATTING = re.compile(
    r"<(?!!--|/?(?:a|b|blockquote|br|center|code|dd|del|details|div|dl|dt|em|figcaption|figure|font|h[1-6]|hr|i"
    r"|img|kbd|li|ol|p|picture|pre|small|source|span|strong|sub|summary|sup|table|tbody|td|th|thead|tr|u|ul)"
    r"[\s/>])",
    re.IGNORECASE,
)


def _render_html(_renderer: Any, tokens: Any, index: int, *_: Any) -> str:
    return _NOT_FORMATTING.sub("&lt;", _CODE.sub("", tokens[index].content))


_MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])
_MARKDOWN.add_render_rule("html_inline", _render_html)
_MARKDOWN.add_render_rule("html_block", _render_html)


def read_document(path: Path, name: str) -> Section:
    suffix = path.suffix.lower()
    with reading(path):
        if suffix == ".pdf":
            from retrieval_service.readers.pdf import pdf_blocks  # slow to import

            title, blocks = "", pdf_blocks(path)
        elif suffix in HTML:
            title, blocks = html_blocks(page := path.read_bytes())
            if any("\ufffd" in block.text for block in blocks):
                page.decode()  # names the place where the parser met bytes that it had to replace
        else:
            text = path.read_text(encoding="utf-8-sig")
            title, blocks = _markdown_blocks(text) if suffix in MARKDOWN else ("", _text_blocks(text))
    return build_document(name, title or path.stem, blocks)


def _markdown_blocks(text: str) -> tuple[str, list[Block]]:
    title = ""
    if match := _FRONT_MATTER.match(text):
        with suppress(yaml.YAMLError, ValueError):
            if isinstance(fields := yaml.safe_load(match[1]), dict):
                title, text = str(fields.get("title") or ""), text[match.end() :]
    return title, html_blocks(_MARKDOWN.render(text))[1]


def _text_blocks(text: str) -> list[Block]:
    """Empty lines part paragraphs. An underlined line is a heading, ranked by its style's first use."""
    blocks: list[Block] = []
    styles: dict[str, int] = {}
    for paragraph in re.split(r"\n{2,}", "\n".join(line.rstrip() for line in text.splitlines()).strip()):
        if match := _UNDERLINED.match(paragraph):
            blocks.append(Block(match[1], styles.setdefault(match[2], len(styles) + 1)))
            paragraph = paragraph[match.end() :]
        blocks.append(Block(paragraph))
    return blocks
