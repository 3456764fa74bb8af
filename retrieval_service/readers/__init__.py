"""Corpus files and folders of documents, as trees."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from retrieval_service.tree import Paragraph, Section


def read_corpus(paths: Sequence[Path], *, split_long: bool = True) -> Iterator[Section]:
    for path in paths:
        document = None
        with path.open(encoding="utf-8-sig") as lines:
            for number, row in enumerate(map(json.loads, lines)):
                if "contents" in row:
                    title, _, text = row["contents"].partition("\n")
                    title = title.strip('"')
                else:
                    title, text = row.get("title", ""), row["text"]
                if document is None or document.title != title:
                    if document is not None:
                        yield document
                    document = Section(title, summary=row.get("summary"))
                node, headings = document, row.get("section") or []
                for heading in [headings] if isinstance(headings, str) else headings:
                    last = node.children[-1] if node.children else None
                    if not (isinstance(last, Section) and last.title == heading):
                        node.children.append(last := Section(heading))
                    node = last
                node.children.append(Paragraph(str(row.get("id", number)), text))
        if document is not None:
            yield document
