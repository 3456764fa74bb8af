"""A row's values as text, whichever format and tool they passed through."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from deepcontrol_core.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place, such as "dev.csv, line 7"

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*(?:(?:{_STRING})[\s,]*)+\]")


class MissingColumnError(UserError):
    """The table may be sound, but it holds something else."""


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """`Golden Answers` is `golden_answers`."""
    return "_".join(name.lower().replace("-", " ").split())


def make_row(fields: dict[str, Any]) -> Row:
    return {field_name(name): value for name, value in fields.items()}


def first_of(row: Row, names: Sequence[str]) -> Any:
    """The first of these fields that has a value."""
    for name in names:
        value = row.get(name)
        if value is not None and value != "" and value != []:
            return value
    return None


def require(place: str, row: Row, names: Sequence[str]) -> None:
    if row.keys().isdisjoint(names):
        raise MissingColumnError(
            f"{place}: no {names[0]!r} among its fields ({', '.join(list(row)[:12]) or 'none'}). "
            f"Name one of them {' or '.join(names)}."
        )


def clean(text: str) -> str:
    """Equal text as equal strings: composed accents, plain spaces and line ends."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    if "\r" in text:
        text = text.replace("\r\n", "\n")
    return text.replace("\0", "").strip()


def as_text(place: str, value: Any) -> str:
    """One value; nothing is the empty string."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{place}: {value[error.start]!a} is half a character. Remove that escape."
            ) from None
        return clean(value)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{place}: expected text, not {str(value)[:60]}. Give one string.")
    if isinstance(value, float):  # pandas writes 1999 as 1999.0 in a column with gaps, and the gaps as NaN
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value)


def as_id(place: str, value: Any) -> str:
    text = as_text(place, value)
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def unflatten(value: Any) -> Any:
    """The list or object that a cell spells out: as JSON, or as Python or NumPy print a list of strings."""
    if isinstance(value, str) and (text := value.strip()).startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(text)
        if _PRINTED_LIST.fullmatch(text):
            # One by one, since Python would join NumPy's strings, which have no commas between them.
            with suppress(SyntaxError, ValueError):
                return [ast.literal_eval(string) for string in re.findall(_STRING, text)]
    return value


def as_texts(place: str, value: Any) -> list[str]:
    """One value or a list of them, without the empty ones."""
    value = unflatten(value)
    return [
        text for item in (value if isinstance(value, list) else [value]) if (text := as_text(place, item))
    ]
