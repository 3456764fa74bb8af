"""Builds or checks the index that a run or an evaluation searches."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from deepcontrol.console import progress, warn
from deepcontrol_core.files import remove_folder
from deepcontrol_core.settings import RetrievalSettings, Settings

FIXED_BY_INDEX = ("retriever", "encoder")
INDEX_OPTIONS = (*FIXED_BY_INDEX, "summary_words")


def forget_outdated(settings: Settings, folder: Path) -> None:
    """Empties `folder` if it was made from other settings, or from a corpus that has changed since."""
    data, retrieval = settings.data, settings.retrieval
    sources: list = [astuple(retrieval), data.world, data.hops, settings.model == "tiny" and settings.seed]
    if retrieval.corpus:
        from retrieval_service.readers.folders import corpus_digest

        sources.append(corpus_digest([Path(path) for path in retrieval.corpus]))
    stamp, digest = folder / "made-from", hashlib.sha256(json.dumps(sources).encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        remove_folder(folder)
        folder.mkdir()
        stamp.write_text(digest)


def check_index(settings: RetrievalSettings, chosen: Sequence[str]) -> None:
    """Refuses a missing index, and warns of the `chosen` settings that it overrules."""
    if not settings.index:
        return
    from retrieval_service.index.manifest import read_manifest

    built = read_manifest(Path(settings.index)).options
    for key in chosen:
        if (asked := getattr(settings, key)) != (used := getattr(built, key)):
            warn(
                f"retrieval.{key}={asked} has no effect: {settings.index} was built with {used}. "
                f"To change it, run `deepcontrol index` again with --{key} {asked}."
            )


def indexed(settings: RetrievalSettings, index: Path) -> RetrievalSettings:
    """The same settings, with `corpus` turned into an index at this place unless it is there already."""
    if not settings.corpus:
        return settings
    from retrieval_service.index.build import build_index, corpus_changed
    from retrieval_service.index.manifest import MANIFEST

    corpus = [Path(path) for path in settings.corpus]
    if not (index / MANIFEST).exists():
        options = {name: getattr(settings, name) for name in INDEX_OPTIONS}
        build_index(corpus, index, progress=progress, **options)
    elif all(path.exists() for path in corpus) and corpus_changed(corpus, index):
        warn("retrieval.corpus has changed. This run keeps the index it began with; a new --out would not.")
    return replace(settings, corpus=(), index=str(index))
