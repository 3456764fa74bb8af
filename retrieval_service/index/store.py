"""Trees on disk: two memory-mapped Arrow tables, both in depth-first order.

Passage i is row i of every ranker, and a section's passages are the rows `start:stop`.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from retrieval_service.tree import Paragraph, Section

TEXT = pa.large_string()
# `contents` is null where it would equal `_usual_contents`, as it does for most of wiki-18.
PASSAGES = pa.schema({"corpus_id": TEXT, "text": TEXT, "parent": pa.int32(), "contents": TEXT})
SECTIONS = pa.schema(
    {
        "title": TEXT,
        "summary": TEXT,
        "parent": pa.int32(),
        "start": pa.int32(),
        "stop": pa.int32(),
        "next": pa.int32(),  # the first section that is not inside this one
    }
)
NO_PARENT = -1
BATCH_ROWS = 32_768


def _usual_contents(title: str, text: str) -> str:
    return f'"{title}"\n{text}'


class _Table:
    def __init__(self, path: Path, schema: pa.Schema) -> None:
        self.file = pa.OSFile(os.fsencode(path), "wb")
        self.writer = pa.ipc.new_file(self.file, schema)
        self.schema = schema
        self.rows: list[list[Any]] = []
        self.written = 0

    def __len__(self) -> int:
        return self.written + len(self.rows)

    def flush(self) -> None:
        if self.rows:
            self.writer.write_batch(pa.record_batch(list(zip(*self.rows, strict=True)), self.schema))
        self.written, self.rows = len(self), []

    def close(self) -> None:
        self.flush()
        self.writer.close()
        self.file.close()


def write_store(documents: Iterable[Section], folder: Path, advance: Callable[[int], None]) -> None:
    passages = _Table(folder / "passages.arrow", PASSAGES)
    sections = _Table(folder / "sections.arrow", SECTIONS)

    def add(section: Section, parent: int, title: str) -> None:
        number, start = len(sections), len(passages)
        row = [section.title, section.summary, parent, start]
        sections.rows.append(row)
        for child in section.children:
            if isinstance(child, Paragraph):
                usual = child.contents == _usual_contents(title, child.text)
                passages.rows.append([child.id, child.text, number, None if usual else child.contents])
            else:
                add(child, number, title)
        row += [len(passages), len(sections)]
        if len(passages) == start:  # nothing to find or to show
            sections.rows.pop()

    for document in documents:
        before = len(passages)
        add(document, NO_PARENT, document.title)
        advance(len(passages) - before)
        if len(passages.rows) >= BATCH_ROWS:
            passages.flush()
            sections.flush()
    passages.close()
    sections.close()


class Store:
    def __init__(self, folder: Path) -> None:
        passages, sections = (
            pa.ipc.open_file(pa.memory_map(os.fsencode(folder / f"{name}.arrow"))).read_all()
            for name in ("passages", "sections")
        )
        self._corpus_id, self._text, self._owner = passages.columns[:3]
        self._contents = passages["contents"] if "contents" in passages.column_names else None
        self._title, self._summary, self._parent, self._start, self._stop, self._next = sections.columns
        self.passages: int = passages.num_rows
        self.sections: int = sections.num_rows

    def count_documents(self) -> int:
        return sum(int((chunk.to_numpy() == NO_PARENT).sum()) for chunk in self._parent.chunks)

    def text(self, passage: int) -> str:
        return self._text[passage].as_py()

    def contents(self, passage: int) -> str:
        """Returns a passage with its title as the corpus has it, or else in Search-R1's layout."""
        own = None if self._contents is None else self._contents[passage].as_py()
        return (
            _usual_contents(self.title(self.ancestors(passage)[0]), self.text(passage))
            if own is None
            else own
        )

    def corpus_id(self, passage: int) -> str:
        return self._corpus_id[passage].as_py()

    def corpus_ids(self) -> Iterator[str]:
        for chunk in self._corpus_id.chunks:
            yield from chunk.to_pylist()

    def title(self, section: int) -> str:
        return self._title[section].as_py()

    def summary(self, section: int) -> str | None:
        return self._summary[section].as_py()

    def span(self, section: int) -> range:
        """The passages anywhere below a section."""
        return range(self._start[section].as_py(), self._stop[section].as_py())

    def ancestors(self, passage: int) -> list[int]:
        """The sections above a passage, its document first."""
        return self._chain(self._owner[passage].as_py())

    def _chain(self, section: int) -> list[int]:
        chain = []
        while section != NO_PARENT:
            chain.append(section)
            section = self._parent[section].as_py()
        return chain[::-1]

    def children(self, section: int) -> tuple[list[int], list[int]]:
        """A section's own sections and passages."""
        span = self.span(section)
        inside = self._parent[section : self._next[section].as_py()].to_numpy()
        owners = self._owner[span.start : span.stop].to_numpy()
        return (
            (section + np.flatnonzero(inside == section)).tolist(),
            (span.start + np.flatnonzero(owners == section)).tolist(),
        )

    def indexed_texts(self, start: int, stop: int) -> list[str]:
        """Passages as rankers see them: under their title and headings."""
        owners = self._owner[start:stop].to_pylist()
        headings = {owner: ". ".join(map(self.title, self._chain(owner))) for owner in set(owners)}
        texts = self._text[start:stop].to_pylist()
        return [f"{headings[owner]}\n{text}" for owner, text in zip(owners, texts, strict=True)]
