"""Builds an index beside the one that is there, and switches to it in one step."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from pydantic import ValidationError

from deepcontrol_core.errors import UserError
from retrieval_service.analyzer import Analyzer
from retrieval_service.bm25 import build_bm25
from retrieval_service.encode import VECTORS, encode_corpus
from retrieval_service.encoders import background_distance, sample_rows
from retrieval_service.manifest import DEFAULT_ENCODER, FORMAT, MANIFEST, IndexOptions, Manifest, explain
from retrieval_service.readers import read_corpus
from retrieval_service.store import Store, write_store

# (label, total) to a block that yields `advance(count)`
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]
LOCK, STAGING = ".deepcontrol-index", "building"


def build_index(
    corpus: Sequence[Path],
    out: Path,
    *,
    retriever: str = "bm25",
    encoder: str = DEFAULT_ENCODER,
    faiss_index: Sequence[Path] = (),
    lucene_index: Path | None = None,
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
    Analyzer(options.language)  # refuses an unknown language before any work is done
    prebuilt = bool(faiss_index or lucene_index)
    out = out.resolve()

    with _staging(
        corpus, out, [options.model_dump(), prebuilt, _describe([*corpus, *faiss_index])]
    ) as folder:
        if not (folder / "read").exists():
            with progress("Reading passages", None) as advance:
                write_store(read_corpus(corpus, split_long=not prebuilt), folder, advance)
            (folder / "read").touch()
        store = Store(folder)
        if not store.passages:
            raise UserError(f"There is no text in {', '.join(map(str, corpus))}. Name files that hold some.")
        manifest = Manifest(
            data=f"data-{secrets.token_hex(4)}",
            options=options,
            documents=store.count_documents(),
            passages=store.passages,
        )
        if options.dense:
            with progress("Encoding passages", store.passages) as advance:
                encode_corpus(store, folder, options, distribute, advance)
            vectors = np.load(folder / VECTORS, mmap_mode="r")
            manifest.dimensions = vectors.shape[1]
            manifest.background_distance = background_distance(vectors[sample_rows(len(vectors), 4096)])
        if options.retriever in ("bm25", "hybrid"):
            with progress("Indexing words", store.passages) as advance:
                build_bm25(store, folder, options, advance)
        _publish(folder, manifest)
    return manifest


def _describe(paths: Sequence[Path]) -> list[tuple[str, int, int]]:
    """Enough to tell that an input changed between an interruption and the next try."""
    files = (file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    stats = ((file.resolve(), file.stat()) for file in files if file.is_file())
    return [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats]


@contextmanager
def _staging(corpus: Sequence[Path], out: Path, inputs: object) -> Iterator[Path]:
    """A locked folder to build in, which still holds an earlier try's work if its inputs were the same."""
    for path in corpus:
        if out.is_relative_to(path.resolve()):
            raise UserError(f"{out} lies in the corpus {path}, and would be indexed too. Put it elsewhere.")
    ours = (out / LOCK).exists() or ((out / MANIFEST).exists() and any(out.glob("data-*/passages.arrow")))
    if out.is_file() or (out.is_dir() and not ours and any(out.iterdir())):
        raise UserError(f"{out} holds something other than an index. Choose a new or empty folder.")
    folder, plan = out / STAGING, json.dumps([FORMAT, inputs])
    try:
        out.mkdir(parents=True, exist_ok=True)
        (out / LOCK).touch()
        with FileLock(out / ".lock", timeout=0):
            if folder.exists() and not ((folder / "plan").exists() and (folder / "plan").read_text() == plan):
                shutil.rmtree(folder)
            folder.mkdir(exist_ok=True)
            (folder / "plan").write_text(plan)
            yield folder
    except Timeout:
        raise UserError(
            f"Another process is building {out}. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot build {out}: {error}. Fix that, and the same command goes on.") from error


def _publish(folder: Path, manifest: Manifest) -> None:
    out = folder.parent
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    data = folder.rename(out / manifest.data)
    (data / MANIFEST).replace(out / MANIFEST)
    (data / "plan").unlink()
    for old in out.glob("data-*/passages.arrow"):
        if old.parent != data:
            shutil.rmtree(old.parent, ignore_errors=True)  # NFS keeps files that a replica has open
