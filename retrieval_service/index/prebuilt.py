"""Takes a corpus's vectors from a FAISS index that already has them, such as Search-R1's for wiki-18."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import faiss
import numpy as np

from deepcontrol_core.errors import UserError
from retrieval_service.index.build_vectors import VECTORS, write_vectors
from retrieval_service.index.store import Store
from retrieval_service.rankers.encoders import Encoder, sample_rows
from retrieval_service.rankers.hardware import GB
from retrieval_service.rankers.nearest import CHUNK, read_faiss

THEIRS = "prebuilt.faiss"
CHECKED = 24  # passages that are encoded again, to prove that corpus, index and encoder belong together


def import_vectors(
    parts: Sequence[Path], store: Store, folder: Path, encoder: Encoder, advance: Callable[[int], None]
) -> None:
    """Writes `vectors.npy`. An index that is not flat is also kept, to search with."""
    name = " + ".join(map(str, parts))
    size = sum(part.stat().st_size for part in parts)
    joined = folder / "joined.faiss"
    (folder / VECTORS).unlink(missing_ok=True)
    joined.unlink(missing_ok=True)
    needed = 4 * store.passages * encoder.dimensions + (size if len(parts) > 1 else 0)
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"Importing {name} needs {needed / GB:.3g} GB of disk, and {folder.parent} has "
            f"{free / GB:.3g} GB free. Make room, or choose another --out."
        )
    if len(parts) > 1:
        with joined.open("wb") as whole:
            for part in parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, whole, 2**24)
    source = joined if len(parts) > 1 else parts[0]
    try:
        index = read_faiss(source)
    except ValueError as error:
        raise UserError(
            f"{name} is no whole FAISS index ({error}). Give every part in order, and check each one's size."
        ) from error
    if index.ntotal != store.passages:
        raise UserError(
            f"The corpus has {store.passages:,} rows and {name} has {index.ntotal:,} vectors; vector i must "
            "be row i. Use the whole corpus that it was built from: a copy may be cut short."
        )
    if index.d != encoder.dimensions:
        raise UserError(
            f"{name} has vectors of {index.d} dimensions, and the encoder's have {encoder.dimensions}. "
            "Name the model that made them with --encoder."
        )
    flat = isinstance(index, faiss.IndexFlat)

    def read(start: int, count: int) -> np.ndarray:
        try:
            vectors = index.reconstruct_n(start, min(count, store.passages - start))
        except RuntimeError as error:
            raise UserError(f"{name} cannot give its vectors back by row. Use its flat form.") from error
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not np.all(abs(lengths - 1) < (0.01 if flat else 0.5)):  # compression changes a length
            raise UserError(f"{name} holds vectors that are not of unit length. Index the corpus without it.")
        return vectors if flat else vectors / lengths

    rows = sample_rows(store.passages, CHECKED).tolist()
    stored = np.concatenate([read(row, 1) for row in rows])
    cosines = encoder.encode([store.indexed_texts(row, row + 1)[0] for row in rows]) @ stored.T
    if np.mean((cosines.diagonal() >= cosines.max(axis=1) - 1e-3) & (cosines.diagonal() > 0.75)) < 0.8:
        raise UserError(
            f"The vectors in {name} are not those of this corpus under this encoder. "
            "Check --encoder, the order of the parts, and that the corpus's rows are in their first order."
        )
    chunks = ((start, read(start, CHUNK)) for start in range(0, store.passages, CHUNK))
    for _, count in write_vectors(folder / VECTORS, store.passages, chunks):
        advance(count)
    if not flat:
        shutil.copyfile(source, folder / THEIRS)
    joined.unlink(missing_ok=True)
