"""Everything that an evaluation's score depends on, as plain data."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from deepcontrol.agent.card import protocol_record
from deepcontrol.agent.source import model_file
from deepcontrol.runs.folder import MAY_CHANGE, RunFolder
from deepcontrol.training.indexes import INDEX_OPTIONS
from deepcontrol_core.config import differences, from_yaml
from deepcontrol_core.records import Question
from deepcontrol_core.settings import RetrievalSettings, RewardSettings, Settings
from retrieval_service.index.manifest import read_manifest

MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja")


def describe(settings: Settings, questions: Sequence[Question], endpoint: str | None) -> dict[str, Any]:
    return _reward(settings.reward) | {
        "model": {"name": settings.model, "endpoint": _without_secrets(endpoint)}
        if endpoint
        else _weights(settings.model),
        "decoding": "greedy",
        "control": "off",
        "protocol": json.loads(json.dumps(protocol_record(settings.protocol))),
        "retrieval": _retrieval(settings.retrieval),
        "questions": {"count": len(questions), "sha256": digest([astuple(q) for q in questions])},
    }


def recipe(run: RunFolder) -> str:
    """The same for runs that differ only in their seed, or in where they ran."""
    first_defaults = from_yaml("{}")  # these stay put, so a later release gives the same digest
    changed = differences(first_defaults, run.settings())
    return digest({key: new for key, (_, new) in changed.items() if shapes_training(key) and key != "seed"})


def shapes_training(key: str) -> bool:
    names_the_task = key in (
        "data.train",
        "train.steps",
        "train.minutes",
        "retrieval.address",
        "retrieval.index",
    )
    return names_the_task or not key.startswith(MAY_CHANGE)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _reward(settings: RewardSettings) -> dict[str, Any]:
    named = {"judge": settings.judge, "function": settings.function}
    return {"reward": named} if any(named.values()) else {}


def _weights(model: str) -> dict[str, Any]:
    if (folder := Path(model)).is_dir():
        return {"sha256": _contents(file for file in folder.iterdir() if file.suffix in MODEL_FILES)}
    config = model_file(model, "config.json")
    return {"name": model, "revision": config and config.parent.name}


def _retrieval(settings: RetrievalSettings) -> dict[str, Any] | None:
    if settings.index:
        manifest = read_manifest(Path(settings.index))
        return {"build": manifest.data, "passages": manifest.passages, **manifest.options.model_dump()}
    if settings.corpus:
        paths = [Path(name) for name in settings.corpus]
        files = (file for path in paths for file in (path, *path.rglob("*")) if file.is_file())
        options = {name: getattr(settings, name) for name in INDEX_OPTIONS}
        return {"corpus_sha256": _contents(files), **options}
    return {"address": _without_secrets(settings.address)} if settings.address else None


def _contents(files: Iterable[Path]) -> str:
    digests = []
    for file in sorted(files):
        with file.open("rb") as opened:
            digests.append(hashlib.file_digest(opened, "sha256").hexdigest())
    return digest(digests)


def _without_secrets(address: str) -> str:
    url = urlsplit(address)
    return url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl()
