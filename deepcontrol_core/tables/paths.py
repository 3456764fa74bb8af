"""Dotted paths to the fields inside a row, such as `reward_model.ground_truth` or `messages.0.content`."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from deepcontrol_core.tables.cells import Row, field_name, make_row, unflatten

MISSING: Any = object()

_INDEX = re.compile(r"-?[0-9]{1,9}")
_DEEPEST_LISTED = 4


def normal_path(path: str) -> str:
    """Returns a path as rows spell it: `Gold Answer.-1` is `gold_answer.-1`."""
    return ".".join(step if _INDEX.fullmatch(step) else field_name(step) for step in path.split("."))


def column_names(path: str | None) -> list[str]:
    """Returns the columns that a path may begin with, since a column's own name may hold dots."""
    steps = normal_path(path).split(".") if path else []
    return [".".join(steps[:length]) for length in range(len(steps), 0, -1)]


def follow(value: Any, path: str) -> Any:
    """Returns what a normal path leads to, or `MISSING`. A name after a list is taken from every item."""
    value = unflatten(value)
    step, _, rest = path.partition(".")
    if isinstance(value, dict):
        fields = value if path in value else make_row(value)
        if path in fields:
            return fields[path]
        step = next((name for name in column_names(path) if name in fields), "")
        return follow(fields[step], path[len(step) + 1 :]) if step else MISSING
    if not isinstance(value, list):
        return MISSING
    if not _INDEX.fullmatch(step):
        found = [
            item for each in value if isinstance(each, dict) and (item := follow(each, path)) is not MISSING
        ]
        return found if found or not value else MISSING
    if not -len(value) <= int(step) < len(value):
        return MISSING
    return follow(value[int(step)], rest) if rest else value[int(step)]


def paths_in(value: Any, prefix: str = "") -> Iterator[str]:
    """Yields the paths that a user could name, with the first item standing for a list of objects."""
    value = unflatten(value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {"0": value[0]}
    if not isinstance(value, dict) or not value or prefix.count(".") >= _DEEPEST_LISTED:
        yield prefix.removesuffix(".")
        return
    for name, item in value.items():
        yield from paths_in(item, f"{prefix}{name}.")


def unused_paths(row: Row, used: Collection[str], prefix: str = "") -> Iterator[str]:
    """Yields the outermost fields that none of the `used` paths leads to or through."""
    for name, value in row.items():
        if not name or (path := prefix + field_name(name)) in used:
            continue
        if not any(each.startswith(f"{path}.") for each in used):
            yield path
        elif isinstance(value, dict):
            yield from unused_paths(value, used, f"{path}.")
