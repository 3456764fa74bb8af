"""Tabulates settings for a page that is passed around, so it holds no address and no whole path."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from deepcontrol.evaluation.tables import Table

PATHS = ("model", "model.name", "train", "validation", "index", "corpus", "encoder", "storage")
ADDRESSES = ("address", "endpoint")


def settings_tables(columns: Mapping[str, Mapping[str, Any]]) -> dict[str, Table]:
    """Returns the settings in which the columns differ, and those that they share."""
    different, shared = [["Setting", *columns]], [["Setting", "Value"]]
    for key in dict.fromkeys(key for values in columns.values() for key in values):
        values = [column.get(key) for column in columns.values()]
        if any(value != values[0] for value in values):
            different.append([key, *shareable(key, values)])
        else:
            shared.append([key, *shareable(key, values[:1])])
    return {"different": different, "shared": shared}


def shareable(key: str, values: Sequence[Any]) -> list[str]:
    """Returns one setting's values as text. Values that differ still do, though their places are hidden."""
    lists = [value if isinstance(value, list | tuple) else [value] for value in values]
    texts = list(dict.fromkeys(item for items in lists for item in items if isinstance(item, str)))
    last, hidden = key.rpartition(".")[2], {}
    if last in PATHS or key in PATHS:
        hidden = distinct_tails([text for text in texts if text.startswith(("/", "~", "."))])
    if last in PATHS or last in ADDRESSES:
        addresses = [text for text in texts if last in ADDRESSES or "://" in text]
        hidden |= {text: f"(address {number})" for number, text in enumerate(addresses, 1)}
    # A shortened path may look like a relative one that another run has, so it is marked.
    hidden = {text: f"…/{short}" if short in texts else short for text, short in hidden.items()}
    return [
        ", ".join(
            "null" if item is None else hidden.get(item, item) if isinstance(item, str) else str(item)
            for item in items
        )
        or "none"
        for items in lists
    ]


def distinct_tails(paths: Sequence[str]) -> dict[str, str]:
    """Returns the fewest last parts that tell each path from the others.

    For example, "/data/v1/train.csv" and "/data/v2/train.csv" become "v1/train.csv" and "v2/train.csv".
    """
    parts = {path: PurePosixPath(path).parts for path in paths}

    def tail(own: tuple[str, ...]) -> str:
        others = [other for other in parts.values() if other != own]
        lengths = (n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others))
        return str(PurePosixPath(*own[-next(lengths, len(own)) :]))

    return {path: tail(own) for path, own in parts.items()}
