"""Opens a document file and hands it to the reader for its format."""

import io
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from deepcontrol_core.errors import UserError
from deepcontrol_core.tables.files import reading
from retrieval_service.readers.html import html_outline
from retrieval_service.readers.outline import Outline, build_document
from retrieval_service.readers.text import text_outlines
from retrieval_service.tree import Section


def _decoded(content: bytes) -> str:
    """Returns the text with plain spaces, since markup does not count a no-break space as one."""
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read().replace("\xa0", " ")


def _text(path: Path, content: bytes) -> list[Outline]:
    return text_outlines(_decoded(content))


def _html(path: Path, content: bytes) -> list[Outline]:
    outline = html_outline(path, content)
    if any("\ufffd" in block.text for block in outline.blocks):
        content.decode()  # This names the place where the parser met bytes that it had to replace.
    return [outline]


# The parsers below are slow to import, and most corpora need none of them.
def _markdown(path: Path, content: bytes) -> list[Outline]:
    from retrieval_service.readers.markdown import markdown_outline

    return [markdown_outline(path, _decoded(content))]


def _rst(path: Path, content: bytes) -> list[Outline]:
    from retrieval_service.readers.rst import rst_outline

    return [rst_outline(path, _decoded(content))]


def _pdf(path: Path, content: bytes) -> list[Outline]:
    from retrieval_service.readers.pdf import pdf_blocks

    return [Outline("", pdf_blocks(path, content))]


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    mebibytes: int  # the largest file, which is parsed whole at many times its size in memory
    read: Callable[[Path, bytes], list[Outline]]


FORMATS = (
    Format((".rst", ".rst.txt"), 4, _rst),  # Sphinx publishes its sources as `page.rst.txt`.
    Format((".md", ".markdown", ".mdx"), 16, _markdown),
    Format((".html", ".htm", ".xhtml"), 64, _html),
    Format((".txt", ".text"), 128, _text),
    Format((".pdf",), 512, _pdf),
)


def format_of(path: Path) -> Format | None:
    return next((each for each in FORMATS if path.name.lower().endswith(each.suffixes)), None)


def read_documents(path: Path, name: str, kind: Format) -> Iterator[Section]:
    """Reads a file as one document, or a wiki's text as one for each page. Ids begin with `name`."""
    limit = kind.mebibytes * 2**20
    with reading(path), path.open("rb") as file:
        size = path.stat().st_size if path.is_file() else limit  # A pipe has no size until it is read.
        if size > limit or len(content := file.read(size + 1)) > limit:
            raise UserError(
                f"{path} is larger than {kind.mebibytes} MiB, the limit for a {kind.suffixes[0]} document. "
                "Split it into several files, or give its passages as JSONL."
            )
        outlines = kind.read(path, content)
    ids = (f"{name}#{number}" for number in count(1))
    stem = PurePosixPath(name).stem.removesuffix(".rst")
    for title, blocks in outlines:
        yield build_document(str(path), title or stem, blocks, ids)
