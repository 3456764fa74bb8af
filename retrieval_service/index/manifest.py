"""`index.json`: how an index was built, and which data folder beside it is the current one."""

import hashlib
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from deepcontrol_core.errors import UserError
from deepcontrol_core.stored import FORMAT, Fingerprint, Kind

MANIFEST, DATA = "index.json", r"data-[0-9a-f]+"
INDEX = Kind(
    "index",
    MANIFEST,
    ("data", "options", "passages"),
    "Copy it again, or delete it and build it again.",
    True,
)
DEFAULT_ENCODER = "intfloat/e5-small-v2"
ENCODING = {"encoder", "language", "query_prefix", "passage_prefix", "pooling"}  # what vectors depend on
IDENTIFYING = {*ENCODING, "retriever", "k1", "b", "summary_words", "summary_characters"}

# How a build reports: (label, total) to a block that yields `advance(count)`.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], None]]]


class IndexOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    retriever: Literal["bm25", "dense", "hybrid", "pyserini"] = "bm25"
    language: str = "english"
    k1: float = Field(0.9, ge=0)
    b: float = Field(0.4, ge=0, le=1)
    encoder: str = DEFAULT_ENCODER
    # None: whatever the encoder's own files say.
    query_prefix: str | None = None
    passage_prefix: str | None = None
    pooling: Literal["mean", "cls", "lasttoken"] | None = None
    vector_index: Literal["flat", "hnsw", "compressed"] = "flat"
    effort: int = Field(64, ge=1)  # HNSW's efSearch; the lists that a compressed index probes
    summary_words: int = Field(20, ge=1)
    summary_characters: int = Field(220, ge=20)

    @property
    def dense(self) -> bool:
        return self.retriever in ("dense", "hybrid")


class Manifest(BaseModel):
    format: int = FORMAT
    data: str = Field(pattern=f"^{DATA}$")
    options: IndexOptions
    documents: int
    passages: int
    dimensions: int | None = None
    background_distance: float | None = None
    recall: float | None = None  # of an approximate index, against exact search
    approximate_bytes: int | None = None
    lucene: Path | None = None  # a prebuilt index, used where it lies
    corpus_digest: str | None = None
    files: dict[str, Fingerprint] = Field({}, exclude=True)  # by their paths inside the index

    @property
    def identity(self) -> str:
        """A digest that two builds of one corpus with the same options share, wherever they lie."""
        # The options are named, so that one that a later release adds leaves the digest as it is.
        options = self.options.model_dump(include=IDENTIFYING) | {"encoder": Path(self.options.encoder).name}
        content = [self.corpus_digest, self.documents, self.passages, options]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_manifest(index: Path) -> Manifest:
    """Also checks the index's files, unless they all lie on other machines of a cluster."""
    if not (index / MANIFEST).is_file():
        raise UserError(
            f"{index} is not a finished index: it has no {MANIFEST}. "
            f"Build one, or finish an interrupted build, with `deepcontrol index CORPUS --out {index}`."
        )
    try:
        manifest = Manifest.model_validate(INDEX.read(index))
    except ValidationError as error:
        raise INDEX.damaged(index, f"{MANIFEST} has a bad {explain(error)}") from error
    if (index / manifest.data).exists():
        INDEX.check(index, manifest.files)
    return manifest


def explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return str(error)
