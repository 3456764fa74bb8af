"""The dense half of a build: get the vectors by the cheapest way, then index and measure them."""

import filecmp
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import faiss
import numpy as np

from deepcontrol_core.errors import UserError
from retrieval_service.calls import DEPTHS
from retrieval_service.index.build_vectors import VECTORS, encode_corpus
from retrieval_service.index.manifest import Manifest, Progress, read_manifest
from retrieval_service.index.prebuilt import THEIRS, import_vectors
from retrieval_service.index.store import Store
from retrieval_service.rankers import nearest
from retrieval_service.rankers.dense import PROBE, PROBE_TEXT
from retrieval_service.rankers.encoders import Encoder, background_distance, sample_rows
from retrieval_service.rankers.hardware import Hardware, check_memory


def build_dense(
    store: Store,
    folder: Path,
    manifest: Manifest,
    encoder: Encoder,
    parts: Sequence[Path],
    distribute: bool,
    progress: Progress,
) -> None:
    """Also fills in what `manifest` says about the vectors."""
    options = manifest.options = manifest.options.model_copy(update=encoder.settings)
    manifest.dimensions = encoder.dimensions
    if options.vector_index != "flat":
        check_memory(manifest, Hardware())
    if not (folder / "vectors-done").exists():
        if parts:
            with progress("Importing vectors", store.passages) as advance:
                import_vectors(parts, store, folder, encoder, advance)
        elif not _reuse_vectors(store, folder, encoder):
            with progress("Encoding passages", store.passages) as advance:
                encode_corpus(store, folder, options, None if distribute else encoder, advance)
        (folder / "vectors-done").touch()
    np.save(folder / PROBE, encoder.encode([PROBE_TEXT])[0])
    vectors = np.load(folder / VECTORS, mmap_mode="r")
    manifest.background_distance = background_distance(vectors[sample_rows(len(vectors), 4096)])

    approximate = folder / nearest.APPROXIMATE
    approximate.unlink(missing_ok=True)
    if (folder / THEIRS).exists():
        graph = isinstance(nearest.read_faiss(folder / THEIRS), faiss.IndexHNSW)
        manifest.options = options.model_copy(update={"vector_index": "hnsw" if graph else "compressed"})
        _link(folder / THEIRS, approximate)
    elif options.vector_index == "flat":
        return
    else:
        with progress(f"Building the {options.vector_index} index", store.passages) as advance:
            nearest.build_approximate(vectors, folder, options.vector_index, advance)
    manifest.approximate_bytes = approximate.stat().st_size
    # Short texts, encoded as queries: a passage's own vector would be too easy to find.
    openings = [store.text(row)[:80] for row in sample_rows(store.passages, 200).tolist()]
    search = nearest.open_nearest(folder, vectors, manifest.options, Hardware())
    manifest.recall = nearest.measure_recall(search, vectors, encoder.encode(openings, query=True), DEPTHS[0])


def _reuse_vectors(store: Store, folder: Path, encoder: Encoder) -> bool:
    """Takes the vectors of the index being replaced, if it has the same text and this encoder made them."""
    try:
        old = folder.parent / read_manifest(folder.parent).data / VECTORS
        vectors = np.load(old, mmap_mode="r")
    except UserError, OSError, ValueError, EOFError:  # there are none, or they are damaged
        return False
    if vectors.shape != (store.passages, encoder.dimensions):
        return False
    tables = [table.name for table in folder.glob("*.arrow")]
    rows = sample_rows(store.passages, 8).tolist()
    again = encoder.encode([store.indexed_texts(row, row + 1)[0] for row in rows])
    same_text = filecmp.cmpfiles(old.parent, folder, tables, shallow=False)[0] == tables
    if not (same_text and np.linalg.norm(again - vectors[rows], axis=1).max() < 0.01):
        return False
    shutil.rmtree(folder / "encoded", ignore_errors=True)
    (folder / VECTORS).unlink(missing_ok=True)
    _link(old, folder / VECTORS)
    return True


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)
