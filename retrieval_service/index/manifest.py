"""`index.json`: how an index was built, and which data folder beside it is the current one."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from deepcontrol_core.errors import UserError

FORMAT = 1
MANIFEST = "index.json"
DEFAULT_ENCODER = "intfloat/e5-small-v2"
ENCODING = {"encoder", "language", "query_prefix", "passage_prefix", "pooling"}  # what vectors depend on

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
    data: str = Field(pattern=r"^data-[0-9a-f]+$")
    options: IndexOptions
    documents: int
    passages: int
    dimensions: int | None = None
    background_distance: float | None = None
    recall: float | None = None  # of an approximate index, against exact search
    approximate_bytes: int | None = None
    lucene: Path | None = None  # a prebuilt index, used where it lies
    corpus_digest: str | None = None


def read_manifest(index: Path) -> Manifest:
    path = index / MANIFEST
    if not path.is_file():
        raise UserError(
            f"{index} is not a finished index: it has no {MANIFEST}. "
            f"Build one, or finish an interrupted build, with `deepcontrol index CORPUS --out {index}`."
        )
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] > FORMAT:
            raise UserError(
                f"{path} has format {fields['format']}, and this DeepControl reads format {FORMAT}. "
                "Upgrade DeepControl, or build the index again."
            )
        return Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({explain(error)}). Build the index again.") from error


def explain(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return str(error)
