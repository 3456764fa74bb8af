"""Builds an index beside the one that is there, and switches to it in one step."""

import json
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from deepcontrol_core.errors import UserError
from deepcontrol_core.files import flush, replace_text
from deepcontrol_core.folders import writing_to
from deepcontrol_core.stored import FORMAT
from retrieval_service.index.manifest import (
    DATA,
    DEFAULT_ENCODER,
    ENCODING,
    INDEX,
    MANIFEST,
    IndexOptions,
    Manifest,
    Progress,
    explain,
    read_manifest,
)
from retrieval_service.index.store import Store, write_store
from retrieval_service.rankers import lucene
from retrieval_service.rankers.analyzer import Analyzer
from retrieval_service.rankers.bm25 import build_bm25
from retrieval_service.rankers.encoders import load_encoder
from retrieval_service.readers import read_corpus
from retrieval_service.readers.folders import corpus_digest
from retrieval_service.readers.rows import BY_NAME, CorpusFields

LOCK, STAGING = ".deepcontrol-index", "building"


def build_index(
    corpus: Sequence[Path],
    out: Path,
    *,
    retriever: str = "bm25",
    encoder: str = DEFAULT_ENCODER,
    faiss_index: Sequence[Path] = (),
    lucene_index: Path | None = None,
    fields: CorpusFields = BY_NAME,
    distribute: bool = False,
    progress: Progress = lambda label, total: nullcontext(lambda count: None),
    **settings: Any,
) -> Manifest:
    """Index files and folders. After an interruption, the same call goes on where it stopped.

    `faiss_index` (one file, or its parts in order) and `lucene_index` are prebuilt indexes of this corpus.
    `distribute` encodes on the connected Ray cluster. `settings` are the other fields of `IndexOptions`.
    """
    if Path(encoder).is_dir() and encoder != "words":
        encoder = str(Path(encoder).resolve())
    try:
        options = IndexOptions.model_validate({"retriever": retriever, "encoder": encoder, **settings})
    except ValidationError as error:
        raise UserError(f"Bad index option. {explain(error)}.") from error
    out, prebuilt = out.resolve(), bool(faiss_index or lucene_index)
    _check(corpus, out, options, faiss_index, lucene_index)
    digest = corpus_digest(corpus, fields)
    # Now, or a mistyped name would fail after the corpus is read, or when a run first asks for vectors.
    if options.dense or options.encoder != DEFAULT_ENCODER:
        model = load_encoder(options, None if options.dense and not distribute else "cpu")

    parts = [(str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns) for part in faiss_index]
    # The other options may change between two tries, since no finished step depends on them.
    plan = options.model_dump(include={"retriever", *ENCODING})
    with _staging(out, [plan, prebuilt, digest, parts, fields]) as folder:
        if not (folder / "read").exists():
            with progress("Reading passages", None) as advance:
                write_store(read_corpus(corpus, split_long=not prebuilt, fields=fields), folder, advance)
            for table in folder.glob("*.arrow"):
                flush(table)
            (folder / "read").touch()
        store = Store(folder)
        manifest = Manifest(
            data=f"data-{secrets.token_hex(4)}",
            options=options,
            documents=store.count_documents(),
            passages=store.passages,
            corpus_digest=digest,
        )
        if options.dense:
            from retrieval_service.index.build_dense import build_dense

            build_dense(store, folder, manifest, model, faiss_index, distribute, progress)
        if lucene_index:
            manifest.lucene = lucene_index.resolve()
            lucene.adopt_lucene(manifest.lucene, store, folder, options)
        elif options.retriever != "dense":
            build_words = lucene.build_lucene if options.retriever == "pyserini" else build_bm25
            with progress("Indexing words", store.passages) as advance:
                build_words(store, folder, options, advance)
        _publish(folder, manifest)
    return manifest


def corpus_changed(corpus: Sequence[Path], index: Path) -> bool:
    """Whether the index was built from other files than these are now. False if it does not say."""
    built_from = read_manifest(index).corpus_digest
    return built_from is not None and built_from != corpus_digest(corpus)


def _check(
    corpus: Sequence[Path],
    out: Path,
    options: IndexOptions,
    faiss_index: Sequence[Path],
    lucene_index: Path | None,
) -> None:
    """Whatever can be refused before hours of work."""
    for path in corpus:
        if out.is_relative_to(path.resolve()):
            raise UserError(f"{out} lies in the corpus {path}, and would be indexed too. Put it elsewhere.")
    Analyzer(options.language)
    if not options.dense and (faiss_index or options.vector_index != "flat"):
        raise UserError(f"{options.retriever} searches no vectors. Add `--retriever dense` or `hybrid`.")
    if lucene_index and options.retriever not in ("pyserini", "hybrid"):
        raise UserError("A Lucene index needs `--retriever pyserini` or `hybrid`.")
    for part in faiss_index:
        if not part.is_file():
            raise UserError(f"The FAISS index {part} is not a file. Name the index, or each of its parts.")
    if lucene_index and not any(lucene_index.glob("segments_*")):
        raise UserError(f"{lucene_index} is no Lucene index. Name the folder with the `segments` file.")
    if lucene_index or options.retriever == "pyserini":
        lucene.language_code(options)
        lucene.java()


@contextmanager
def _staging(out: Path, inputs: object) -> Iterator[Path]:
    """A locked folder to build in, which still holds an earlier try's work if its inputs were the same."""
    ours = (out / LOCK).exists() or INDEX.is_in(out)
    folder, plan = out / STAGING, json.dumps([FORMAT, inputs])
    try:
        with writing_to(out, "an index", ours):
            (out / LOCK).touch()
            if folder.exists() and not ((folder / "plan").exists() and (folder / "plan").read_text() == plan):
                shutil.rmtree(folder)
            folder.mkdir(exist_ok=True)
            (folder / "plan").write_text(plan)
            yield folder
    except OSError as error:
        raise UserError(f"Cannot build {out}: {error}. Fix that, and the same command goes on.") from error


def _publish(folder: Path, manifest: Manifest) -> None:
    out = folder.parent
    files = [path for path in folder.rglob("*") if path.is_file() and path != folder / "plan"]
    for file in files:
        flush(file)
    # The empty files only mark the steps of the build, and some ways of copying drop them.
    listed = INDEX.inventory(
        folder, (file for file in files if file.stat().st_size and file.name != MANIFEST)
    )
    manifest.files = {f"{manifest.data}/{name}": found for name, found in listed.items()}
    replace_text(folder / MANIFEST, INDEX.dumps(manifest.model_dump(mode="json"), manifest.files))
    data = folder.rename(out / manifest.data)
    (data / MANIFEST).replace(out / MANIFEST)
    flush(out)
    (data / "plan").unlink()
    for old in out.iterdir():
        is_a_build = any((old / f"{table}.arrow").exists() for table in ("passages", "sections"))
        if old != data and re.fullmatch(DATA, old.name) and is_a_build:
            shutil.rmtree(old, ignore_errors=True)  # NFS keeps files that a replica has open
