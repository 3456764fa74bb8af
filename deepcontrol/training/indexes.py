"""Builds or checks the index that a run or an evaluation searches."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from deepcontrol.console import progress, warn
from deepcontrol_core.errors import UserError
from deepcontrol_core.files import remove_folder, replace_text, writing
from deepcontrol_core.settings import RetrievalSettings, Settings

MADE = ("world", "tiny-model", "index")  # anything else among a run's inputs is the user's
FIXED_BY_INDEX = ("retriever", "encoder")
INDEX_OPTIONS = (*FIXED_BY_INDEX, "summary_words")


def forget_outdated(settings: Settings, folder: Path) -> None:
    """Removes what was made in `folder` from other settings, or from a corpus that has changed since."""
    data, retrieval = settings.data, settings.retrieval
    sources: list = [astuple(retrieval), data.world, data.hops, settings.model == "tiny" and settings.seed]
    if retrieval.corpus:
        from retrieval_service.readers.folders import corpus_digest

        sources.append(corpus_digest([Path(path) for path in retrieval.corpus]))
    stamp, digest = folder / "made-from", hashlib.sha256(json.dumps(sources).encode()).hexdigest()
    if not (stamp.exists() and stamp.read_text() == digest):
        named = [settings.model, retrieval.index, *retrieval.corpus, *data.train, *data.validation]
        for made in (folder / name for name in MADE):
            if not any(Path(name).resolve().is_relative_to(made.resolve()) for name in named if name):
                remove_folder(made)
        with writing(folder):
            folder.mkdir(exist_ok=True)
        replace_text(stamp, digest)


def check_index(settings: RetrievalSettings, chosen: Sequence[str]) -> None:
    """Refuses an index that is missing or damaged, or was built otherwise than the `chosen` settings ask."""
    if not settings.index:
        return
    from retrieval_service.index.manifest import read_manifest

    built = read_manifest(Path(settings.index)).options
    for key in chosen:
        asked, used = getattr(settings, key), getattr(built, key)
        if used not in (asked, str(Path(asked).resolve())):  # an encoder may be a folder
            raise UserError(
                f"retrieval.{key} is {asked}, but {settings.index} was built with {used}. "
                f"Set retrieval.{key}={used}, or run `deepcontrol index` again with --{key} {asked}."
            )


def indexed(settings: RetrievalSettings, index: Path, refresh: bool = False) -> RetrievalSettings:
    """The same settings, with `corpus` turned into an index at this place unless it is there already.

    With `refresh`, an index is also built again if its corpus has changed.
    """
    if not settings.corpus:
        return settings
    from retrieval_service.index.build import build_index, corpus_changed
    from retrieval_service.index.manifest import MANIFEST

    corpus = [Path(path) for path in settings.corpus]
    if not (index / MANIFEST).exists() or (refresh and corpus_changed(corpus, index)):
        options = {name: getattr(settings, name) for name in INDEX_OPTIONS}
        build_index(corpus, index, progress=progress, **options)
    elif all(path.exists() for path in corpus) and corpus_changed(corpus, index):
        warn("retrieval.corpus has changed. This run keeps the index it began with; a new --out would not.")
    return replace(settings, corpus=(), index=str(index))
