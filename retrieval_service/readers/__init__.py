"""Corpus files and folders of documents, read one source at a time as trees."""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path

from deepcontrol_core.errors import UserError
from retrieval_service.readers.documents import format_of, read_documents
from retrieval_service.readers.folders import corpus_files
from retrieval_service.readers.rows import BY_NAME, CorpusFields, corpus_rows, documents_from_rows
from retrieval_service.readers.splitting import split_paragraphs
from retrieval_service.tree import Paragraph, Section


def read_corpus(
    paths: Sequence[Path], *, split_long: bool = True, fields: CorpusFields = BY_NAME
) -> Iterator[Section]:
    """Leaves come in row order. Without `split_long`, row i is leaf i, as a prebuilt index needs."""
    found = False
    documents: Iterator[Section]
    for kind, files in groupby(corpus_files(paths, fields), key=lambda file: format_of(file.path)):
        if kind:
            documents = (each for file in files for each in read_documents(file.path, file.name, kind))
        else:
            # Together, since an article may run on from one shard into the next.
            rows = chain.from_iterable(corpus_rows(file.path, fields) for file in files)
            documents = documents_from_rows(rows, whole_rows=not split_long)
        for document in documents:
            if document.children:
                found = found or _has_text(document)
                yield split_paragraphs(document) if split_long else document
    if not found:
        raise UserError(
            f"No text in {', '.join(map(str, paths))}. Give Markdown, reStructuredText, HTML, text or PDF "
            "files, or a table with `title` and `text`. For other names, see --text-field."
        )


def _has_text(node: Section | Paragraph) -> bool:
    return bool(node.text) if isinstance(node, Paragraph) else any(map(_has_text, node.children))
