"""Corpora that are tables: wiki-18, DPR, BEIR, KILT, and the paragraphs that come with questions."""

from collections.abc import Iterator
from pathlib import Path

from deepcontrol_core.bundles import contexts, unnest
from deepcontrol_core.tables import read_rows
from deepcontrol_core.tables.cells import Row, Rows, as_id, as_text, as_texts, first_of, require
from retrieval_service.readers.outline import add_paragraph
from retrieval_service.tree import Paragraph, Section

ID = ("id", "_id", "docid", "doc_id", "pid", "wikipedia_id")
TITLE = ("title", "wikipedia_title")
TEXT = ("text", "contents", "content", "passage", "body")
BUNDLED = ("context", "paragraphs")
COLUMNS = (*TEXT, *BUNDLED, *TITLE, *ID, "section", "summary")

Part = tuple[list[str], str]  # a paragraph's headings, outermost first, and its text

_LONGEST_BARE_TITLE = 100


def corpus_rows(path: Path) -> Rows:
    for place, row in unnest(read_rows(path, COLUMNS)):
        require(place, row, TEXT + BUNDLED)
        yield place, row


def documents_from_rows(rows: Rows, *, whole_rows: bool) -> Iterator[Section]:
    """Adjacent rows with one title are one document. A row without an id takes its number, from 0."""
    bundled: dict[str, dict[str, Paragraph]] = {}
    document = None
    for number, (place, row) in enumerate(rows):
        if row.keys().isdisjoint(TEXT):
            found = contexts(place, row)
            if not found:
                require(place, row, TEXT)
            for context in found:
                bundled.setdefault(context.title, {})[context.id] = Paragraph(context.id, context.text)
            continue
        own_id = as_id(place, first_of(row, ID)) or str(number)
        title, parts = _title_and_parts(place, row, whole_rows)
        if document is None or not title or title != document.title:
            if document is not None:
                yield document
            document = Section(title)
        if "summary" in row and not document.summary:
            document.summary = as_text(place, row["summary"]) or None
        for headings, text in parts:
            add_paragraph(document, headings, Paragraph(own_id, text))
    if document is not None:
        yield document
    for title, paragraphs in bundled.items():
        yield Section(title, [*paragraphs.values()])


def _title_and_parts(place: str, row: Row, whole: bool) -> tuple[str, list[Part]]:
    title, value = as_text(place, first_of(row, TITLE)), first_of(row, TEXT)
    if isinstance(value, dict):  # KILT on the Hub
        value = value.get("paragraph", value)
    if isinstance(value, list):
        parts = _kilt_parts(title, as_texts(place, value))
        return title, parts if parts and not whole else [([], "\n".join(text for _, text in parts))]
    text = as_text(place, value)
    if value is row.get("contents"):
        title, text = _title_and_text(title, text)
    return title, [(as_texts(place, row["section"]) if "section" in row else [], text)]


def _title_and_text(title: str, contents: str) -> tuple[str, str]:
    """wiki-18 begins with its title on a line of its own, quoted as in CSV unless it is one word."""
    first, newline, rest = contents.partition("\n")
    first = first.rstrip()
    quoted = len(first) > 1 and first[0] == first[-1] == '"'
    heading = first[1:-1].replace('""', '"') if quoted else first
    if title:
        return title, rest.lstrip() if heading == title else contents
    if (newline and quoted) or ((newline or quoted) and len(first) <= _LONGEST_BARE_TITLE):
        return heading, rest.lstrip()
    return "", contents


def _kilt_parts(title: str, lines: list[str]) -> list[Part]:
    """Paragraphs with their headings. KILT writes `Section::::History.:Variants.` and `BULLET::::- item`."""
    parts: list[Part] = []
    headings: list[str] = []
    for line in lines[1:] if lines[:1] == [title] else lines:
        if line.startswith("Section::::"):
            headings = line.removeprefix("Section::::").removesuffix(".").split(".:")
        elif line.startswith("BULLET::::") and parts and parts[-1][0] == headings:
            # An item means little without its list and the sentence that leads to it.
            parts[-1] = headings, f"{parts[-1][1]}\n{line.removeprefix('BULLET::::')}"
        else:
            parts.append((headings, line.removeprefix("BULLET::::")))
    return parts
