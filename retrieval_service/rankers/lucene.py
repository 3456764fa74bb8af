"""BM25 on Lucene, through Pyserini's bridge to Anserini.

Pyserini's Python wrappers import much that BM25 does not need, so its Java classes are used directly.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np

from deepcontrol_core.errors import UserError
from retrieval_service.calls import DEPTHS, QUERY_CHARACTERS
from retrieval_service.index.manifest import IndexOptions
from retrieval_service.index.store import Store
from retrieval_service.rankers.analyzer import Analyzer
from retrieval_service.rankers.encoders import sample_rows
from retrieval_service.rankers.hardware import threads
from retrieval_service.rankers.ranking import Ranking

STEP, COMMIT = 4096, 128 * 4096
LANGUAGES = {
    "english": "en", "arabic": "ar", "danish": "da", "dutch": "nl", "finnish": "fi", "french": "fr",
    "german": "de", "hindi": "hi", "hungarian": "hu", "indonesian": "id", "italian": "it", "norwegian": "no",
    "portuguese": "pt", "russian": "ru", "spanish": "es", "swedish": "sv", "turkish": "tr",
}  # fmt: skip
SET_UP = (
    "Install it with `pip install --no-deps pyserini pyjnius`, and point JAVA_HOME at Java 21 or later "
    "(conda-forge has `openjdk=21`). The `bm25` retriever needs neither."
)


@cache
def java() -> Callable[[str], Any]:
    """Starts the Java machine, and returns a function from a class's name to the class."""
    try:
        import jnius_config

        if not jnius_config.vm_running:
            jnius_config.add_options("-Xrs", "-Xmx2g")  # Ctrl-C stays Python's; the index is mapped
        from pyserini.pyclass import autoclass
    except Exception as error:  # pyjnius raises plain ones
        raise UserError(f"Pyserini cannot start ({error}). {SET_UP}") from error
    version = autoclass("java.lang.System").getProperty("java.specification.version")
    if float(version) < 21:
        raise UserError(f"Pyserini cannot run on Java {version}. {SET_UP}")
    # Anserini logs to standard output, which is for results.
    off = autoclass("org.apache.logging.log4j.Level").OFF
    autoclass("org.apache.logging.log4j.core.config.Configurator").setAllLevels("", off)
    autoclass("org.apache.lucene.search.IndexSearcher").setMaxClauseCount(4 * QUERY_CHARACTERS)
    return autoclass


def language_code(options: IndexOptions) -> str:
    if options.language not in LANGUAGES:
        raise UserError(f"Pyserini's languages are {', '.join(LANGUAGES)}. For others, use `bm25`.")
    return LANGUAGES[options.language]


def _searcher(path: Path, options: IndexOptions) -> Any:
    if not path.is_dir():
        raise UserError(f"The Lucene index {path} is gone. Put it back, or index again from where it is now.")
    searcher_class = java()("io.anserini.search.SimpleSearcher")
    try:
        searcher = searcher_class(str(path))
    except Exception as error:
        raise UserError(
            f"{path} is no whole Lucene index ({str(error)[:200]}). Name the folder with the `segments` file."
        ) from error
    if options.language != "english":
        searcher.set_language(language_code(options))
    searcher.set_bm25(options.k1, options.b)
    return searcher


def build_lucene(store: Store, folder: Path, options: IndexOptions, advance: Callable[[int], None]) -> None:
    path, done = folder / "lucene", 0
    if any(path.glob("segments_*")):
        searcher = _searcher(path, options)
        advance(done := searcher.get_total_num_docs())
        searcher.close()
    arguments = ["-index", str(path), "-input", "", "-collection", "JsonCollection", "-append"]
    arguments += ["-language", language_code(options), "-memoryBuffer", "256", "-threads", str(threads())]
    for first in range(done, store.passages, COMMIT):
        indexer = java()("io.anserini.index.SimpleIndexer")(arguments)
        try:
            for start in range(first, min(first + COMMIT, store.passages), STEP):
                # Lucene breaks ties by id, and drops a document that is only white space.
                rows = enumerate(store.indexed_texts(start, start + STEP), start)
                batch = [json.dumps({"id": f"{row:010}", "contents": f"{text} ."}) for row, text in rows]
                if indexer.addRawDocuments(batch) != len(batch):
                    raise OSError(f"Lucene did not take all the passages from row {start} on")
                advance(len(batch))
        finally:
            indexer.close()


def _hash(names: Iterable[str]) -> np.ndarray:
    return np.fromiter((blake2b(name.encode(), digest_size=8).digest() for name in names), "S8").view("u8")


def adopt_lucene(path: Path, store: Store, folder: Path, options: IndexOptions) -> None:
    """Checks that a prebuilt index is this corpus's, and writes the table from its ids to rows."""
    searcher = _searcher(path, options)
    fix = "Use the whole corpus that it was built from"
    if (count := searcher.get_total_num_docs()) != store.passages:
        raise UserError(f"The corpus has {store.passages:,} rows and {path} has {count:,} documents. {fix}.")
    hashes = _hash(store.corpus_ids())
    rows = np.argsort(hashes)
    hashes = hashes[rows]
    if len(repeats := rows[1:][hashes[1:] == hashes[:-1]]):
        raise UserError(f"The corpus has the id {store.corpus_id(int(repeats[0]))!r} twice. {fix}.")
    found = []
    for row in sample_rows(store.passages, 24).tolist():
        hits = searcher.search(store.indexed_texts(row, row + 1)[0][:QUERY_CHARACTERS], 50)
        found.append(store.corpus_id(row) in {hit.docid for hit in hits})
    if np.mean(found) < 0.8:
        raise UserError(
            f"{path} does not find this corpus's passages by their ids. {fix}, and its --language."
        )
    np.save(folder / "lucene_ids.npy", np.stack([hashes, rows.astype(np.uint64)]))


class Lucene:
    def __init__(self, folder: Path, prebuilt: Path | None, store: Store, options: IndexOptions) -> None:
        self.store, self.analyzer = store, Analyzer(options.language)
        self.searcher = _searcher(prebuilt or folder / "lucene", options)
        self.ids = np.load(folder / "lucene_ids.npy", mmap_mode="r") if prebuilt else None
        if self.searcher.get_total_num_docs() != store.passages:
            raise ValueError("its Lucene index has changed")

    def rank(self, queries: Sequence[str], depth: int) -> list[Ranking]:
        texts, keys = (java()("java.util.ArrayList")() for _ in range(2))
        for number, query in enumerate(queries):
            texts.add(java()("java.lang.String")(query))
            keys.add(java()("java.lang.String")(str(number)))
        found = self.searcher.batch_search(texts, keys, depth, threads())
        rankings = (list(found.get(str(number))) for number in range(len(queries)))
        return [
            (self._rows([hit.docid for hit in hits]), np.array([hit.score for hit in hits]))
            for hits in rankings
        ]

    def _rows(self, names: list[str]) -> np.ndarray:
        if self.ids is None:
            return np.array(list(map(int, names)), np.int64)
        (hashes, rows), wanted = self.ids, _hash(names)
        places = hashes.searchsorted(wanted).clip(max=len(hashes) - 1)
        if (hashes[places] != wanted).any():
            raise UserError("The Lucene index holds ids that the corpus lacks. Index its own corpus with it.")
        return rows[places].astype(np.int64)

    def score(self, query: str, span: range) -> np.ndarray:
        """What a search found comes first, in its order; the rest follow by the words that they share."""
        scores = self.analyzer.overlap(query, self.store.indexed_texts(span.start, span.stop))
        rows, found = self.rank([query], DEPTHS[0])[0]
        inside = (span.start <= rows) & (rows < span.stop)
        scores[rows[inside] - span.start] = scores.max() + found[inside]
        return scores
