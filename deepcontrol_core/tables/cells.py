"""A row's values as text, whichever format and tool they passed through."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from deepcontrol_core.errors import UserError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place, such as "dev.csv, line 7"

_STRING = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_STRING})[\s,]*+)++\]")
_STRUCTURE = ("[", "{", "('", '("', "array(")
_LONGEST_PRINTED = 1_000_000  # characters; Python's parser takes hundreds of bytes for each


class MissingColumnError(UserError):
    """The table may be sound, but it holds something else."""


@lru_cache(maxsize=1024)
def field_name(name: str) -> str:
    """`Golden Answers` is `golden_answers`."""
    return "_".join(name.lower().replace("-", " ").split())


def make_row(fields: dict[str, Any]) -> Row:
    return {field_name(name): value for name, value in fields.items()}


def refuse_repeated(place: str, names: Sequence[str], columns: Collection[str]) -> None:
    """Refuses two fields whose names differ at most in case or spacing, if one of them would be read."""
    if twice := next((name for name, times in Counter(names).items() if times > 1 and name in columns), None):
        raise UserError(f"{place}: two columns are named {twice!r}. Rename one.")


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
    """Returns the list or object that a cell spells out, as JSON or as Python and NumPy print it."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(_STRUCTURE):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) > _LONGEST_PRINTED:
        return value
    # The parser reports deep nesting as a MemoryError, and warns of backslashes in what is only text.
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        if _PRINTED_LIST.fullmatch(text):
            # One by one, since Python would join NumPy's strings, which have no commas between them.
            return [ast.literal_eval(string) for string in re.findall(_STRING, text)]
        if isinstance(parsed := _literal(ast.parse(text, mode="eval").body), list | dict):
            return parsed
    return value


def _literal(node: ast.expr | None) -> Any:
    """Returns the value of a Python literal, in which tuples, sets and NumPy's arrays are lists."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_literal(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_literal(key)): _literal(item) for key, item in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array"), [items]):
            return _literal(items)
        case ast.Constant(str() | int() | float() | None) | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError("not a literal")


def as_texts(place: str, value: Any) -> list[str]:
    """One value or a list of them, without the empty ones."""
    value = unflatten(value)
    return [
        text for item in (value if isinstance(value, list) else [value]) if (text := as_text(place, item))
    ]
