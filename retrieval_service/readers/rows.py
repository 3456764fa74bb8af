"""Corpora that are tables: wiki-18, DPR, BEIR, KILT, and the paragraphs that come with questions."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from deepcontrol_core.bundles import contexts, unnest
from deepcontrol_core.fields import MOST_LISTED
from deepcontrol_core.paragraph_layouts import with_paragraphs
from deepcontrol_core.tables import read_rows
from deepcontrol_core.tables.cells import (
    MissingColumnError,
    Row,
    Rows,
    as_id,
    as_text,
    as_texts,
    first_of,
    make_row,
    require,
    unflatten,
)
from deepcontrol_core.tables.paths import MISSING, column_names, follow, normal_path, paths_in
from retrieval_service.readers.outline import LONGEST_HEADING, add_paragraph
from retrieval_service.tree import Paragraph, Section

ID = ("id", "_id", "docid", "doc_id", "pid", "wikipedia_id")
TITLE = ("title", "wikipedia_title")
TEXT = ("text", "contents", "content", "passage", "body", "page_content")
METADATA = ("metadata", "meta")  # where LangChain, LlamaIndex and Haystack keep the title
BUNDLED = ("context", "paragraphs")
COLUMNS = (*TEXT, *BUNDLED, *TITLE, *ID, "section", "summary")

Part = tuple[list[str], str]  # a paragraph's headings, outermost first, and its text

_USUAL = {"text": TEXT, "title": (*TITLE, *METADATA), "id": ID}
_LONGEST_BARE_TITLE = 100
_AFTER_TITLE = re.compile(r"[\n\t]")


class CorpusFields(NamedTuple):
    """The user's dotted paths to a row's fields. A field without one is found by its name."""

    text: str | None = None
    title: str | None = None
    id: str | None = None


BY_NAME = CorpusFields()


def corpus_rows(path: Path, fields: CorpusFields) -> Rows:
    """Yields a table's rows, with the fields that the user named under their usual names."""
    named = {role: normal_path(dotted) for role, dotted in fields._asdict().items() if dotted}
    columns = [*chain.from_iterable(map(column_names, named.values())), *COLUMNS]
    try:
        for place, row in unnest(read_rows(path, dict.fromkeys(columns))):
            if named:
                row = _renamed(place, row, named)
            if row.keys().isdisjoint(TEXT):
                row = with_paragraphs(row)
                if row.keys().isdisjoint(BUNDLED):
                    raise _missing(place, row, "text")
            yield place, row
    except MissingColumnError as error:
        raise MissingColumnError(
            f"{error} To choose the fields, give `deepcontrol index` --text-field PATH, and if need be "
            "--title-field and --id-field, where PATH is a name or a dotted path such as a.b.0."
        ) from None


def _renamed(place: str, row: Row, named: dict[str, str]) -> Row:
    found = {role: follow(row, dotted) for role, dotted in named.items()}
    for role, value in found.items():
        if value is MISSING:
            raise _missing(place, row, named[role])
    replaced = {name for role in named for name in _USUAL[role]}
    return {name: value for name, value in row.items() if name not in replaced} | found


def _missing(place: str, row: Row, field: str) -> MissingColumnError:
    listed = ", ".join(islice(filter(None, paths_in(row)), MOST_LISTED)) or "none"
    return MissingColumnError(f"{place}: no {field!r} among its fields ({listed}).")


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
        contents = value if isinstance(value := row.get("contents"), str) and len(parts) == 1 else None
        for headings, text in parts:
            add_paragraph(place, document, headings, Paragraph(own_id, text, contents))
    if document is not None:
        yield document
    for title, paragraphs in bundled.items():
        yield Section(title, [*paragraphs.values()])


def _title(place: str, row: Row) -> str:
    title = first_of(row, TITLE)
    if title is None and isinstance(metadata := unflatten(first_of(row, METADATA)), dict):
        title = first_of(make_row(metadata), TITLE)
    return as_text(place, title)


def _title_and_parts(place: str, row: Row, whole: bool) -> tuple[str, list[Part]]:
    title, value = _title(place, row), first_of(row, TEXT)
    if isinstance(value, dict):  # KILT on the Hub
        value = value.get("paragraph", value)
    if isinstance(value, list):
        parts = _kilt_parts(title, as_texts(place, value))
        return title, parts if parts and not whole else [([], "\n".join(text for _, text in parts))]
    text = as_text(place, value)
    if value is row.get("contents"):
        title, text = title_and_text(title, text)
    return title, [(as_texts(place, row["section"]) if "section" in row else [], text)]


def title_and_text(title: str, contents: str) -> tuple[str, str]:
    """Takes the title off the start of `contents`, where a line break or a tab follows it.

    wiki-18 quotes a title as in CSV, unless it is one word. `title` is the row's own, if it has one.
    """
    first, *after = _AFTER_TITLE.split(contents, maxsplit=1)
    first, rest = first.rstrip(), "".join(after)
    quoted = len(first) > 1 and first[0] == first[-1] == '"'
    heading = first[1:-1].replace('""', '"') if quoted else first
    if title:
        return title, rest.lstrip() if heading == title else contents
    if (after and quoted and len(first) <= LONGEST_HEADING) or (
        (after or quoted) and len(first) <= _LONGEST_BARE_TITLE
    ):
        return heading, rest.lstrip()
    return "", contents


def _kilt_parts(title: str, lines: list[str]) -> list[Part]:
    """Paragraphs with their headings. KILT writes `Section::::History.:Variants.` and `BULLET::::- item`."""
    parts: list[tuple[list[str], list[str]]] = []
    headings: list[str] = []
    for line in lines[1:] if lines[:1] == [title] else lines:
        if line.startswith("Section::::"):
            headings = line.removeprefix("Section::::").removesuffix(".").split(".:")
        elif line.startswith("BULLET::::") and parts and parts[-1][0] == headings:
            # An item means little without its list and the sentence that leads to it.
            parts[-1][1].append(line.removeprefix("BULLET::::"))
        else:
            parts.append((headings, [line.removeprefix("BULLET::::")]))
    return [(headings, "\n".join(texts)) for headings, texts in parts]
