"""A document's tree, as text for a person."""

from collections.abc import Iterator
from pathlib import Path
from textwrap import shorten

from retrieval_service.index.manifest import read_manifest
from retrieval_service.index.store import Store

WIDTH = 90


def outline(index: Path, node: str) -> Iterator[str]:
    """Yields a line for each section and each passage below a node, indented by its depth."""
    store, above = Store(index / read_manifest(index).data), list[int]()
    for passage in store.span(int(node.removeprefix("s"))):
        sections = store.ancestors(passage)
        for depth, section in enumerate(sections):
            if section not in above:
                yield "  " * depth + store.title(section)
        above = sections
        yield "  " * len(sections) + "- " + shorten(store.text(passage), WIDTH, placeholder=" ...")
