"""A PDF's text layer. Headings are the lines that its bookmarks name, or else those in larger type."""

import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import regex
from pdfminer.high_level import extract_pages
from pdfminer.layout import LAParams, LTChar, LTFigure, LTLayoutContainer, LTTextBox, LTTextLine
from pdfminer.pdfdocument import PDFDocument, PDFEncryptionError, PDFNoOutlines
from pdfminer.pdfparser import PDFParser

from deepcontrol_core.errors import UserError
from deepcontrol_core.scores import UNSPACED
from retrieval_service.readers.outline import Block

_MARGIN = 0.1  # of the page's height, where running heads and page numbers stand
_LARGER = 1.15
_LONGEST_HEADING = 150  # characters
_LONGEST_JOINED = 5000
_LIGATURES = str.maketrans({"ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"})
_LINE_BREAK = regex.compile(rf"(?<=\p{{Ll}})- *\n(?=\p{{Ll}})|(?<=[{UNSPACED}，。]) *\n(?=[{UNSPACED}])")


class _Run(NamedTuple):
    """Adjacent lines in one size of type."""

    text: str
    size: float
    in_margin: bool


def pdf_blocks(path: Path, content: bytes) -> list[Block]:
    try:
        bookmarks = _bookmarks(content)
        layouts = extract_pages(io.BytesIO(content), laparams=LAParams(all_texts=True))
        pages = [[*_runs(page, page.height)] for page in layouts]
    except PDFEncryptionError:
        raise UserError(f"{path} is protected by a password. Save a copy without one.") from None
    except Exception as error:  # pdfminer meets a damaged file with all kinds of built-in errors
        raise UserError(f"{path} is not a readable PDF ({error!r}). Export or copy it again.") from None
    runs = _without_running_heads(pages)
    if not runs:
        raise UserError(f"{path} has no text, so it is probably a scan. Run OCR on it, or leave it out.")
    sizes: Counter[float] = Counter()
    for run in runs:
        sizes[run.size] += len(run.text)
    body = sizes.most_common(1)[0][0]
    larger = sorted((size for size in sizes if size >= body * _LARGER), reverse=True)
    blocks: list[Block] = []
    for run in runs:
        if _key(run.text) in bookmarks:
            level = 1 + bookmarks[_key(run.text)]  # under the document's title
        elif run.size in larger and len(run.text) <= _LONGEST_HEADING and _key(run.text):
            level = 1 + larger.index(run.size)
        else:
            level = 0
        if not level and blocks and not blocks[-1].level and _runs_on(blocks[-1].text, run.text):
            blocks[-1] = Block(_join(f"{blocks[-1].text}\n{run.text}"))
        else:
            blocks.append(Block(run.text, level))
    return blocks


def _bookmarks(content: bytes) -> dict[str, int]:
    with suppress(PDFNoOutlines, RecursionError):
        outlines = PDFDocument(PDFParser(io.BytesIO(content))).get_outlines()
        return {_key(title): level for level, title, *_ in outlines if _key(title)}
    return {}


def _runs(container: LTLayoutContainer, height: float) -> Iterator[_Run]:
    for box in container:
        if isinstance(box, LTFigure):
            yield from _runs(box, height)
        elif isinstance(box, LTTextBox):
            in_margin = box.y1 < height * _MARGIN or box.y0 > height * (1 - _MARGIN)
            for size, lines in groupby(box, key=_type_size):
                if text := _join("".join(line.get_text() for line in lines)):
                    yield _Run(text.translate(_LIGATURES), size, in_margin)


def _type_size(line: LTTextLine) -> float:
    sizes = Counter(round(char.size * 2) / 2 for char in line if isinstance(char, LTChar))
    return sizes.most_common(1)[0][0]


def _without_running_heads(pages: list[list[_Run]]) -> list[_Run]:
    """Drops page numbers, and text that stands in the margin of at least half of the pages."""
    repeats = Counter(key for page in pages for key in {_key(run.text) for run in page if run.in_margin})
    running = {"", *(key for key, count in repeats.items() if count >= max(3, len(pages) / 2))}
    return [run for page in pages for run in page if not (run.in_margin and _key(run.text) in running)]


def _key(text: str) -> str:
    """Letters alone, since numbering differs between a heading and its bookmark, and from page to page."""
    return "".join(filter(str.isalpha, text.lower()))


def _runs_on(before: str, text: str) -> bool:
    """A sentence that a page or a column cut in two, a loose line, or an item of a list."""
    unfinished = before.rstrip('"”’)')[-1:] not in ".!?。！？"
    return (unfinished or text[0] == "•") and len(before) < _LONGEST_JOINED


def _join(lines: str) -> str:
    """Undoes line breaks, with the hyphens that they brought."""
    return " ".join(_LINE_BREAK.sub("", lines).split())
