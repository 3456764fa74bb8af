"""Splits an answer into tokens that keep its signs and symbols, with one spelling for dates and numbers."""

import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

import regex

from deepcontrol_core.scores import UNSPACED, fold


class Token(NamedTuple):
    """A word or symbol, a number, a part of a date, or a separator between the items of a list."""

    text: str
    kind: Literal["word", "number", "day", "month", "separator"] = "word"


def _numbered(words: str, start: int, step: int = 1) -> dict[str, int]:
    return {word: start + index * step for index, word in enumerate(words.split())}


_MONTHS = _numbered(
    "january february march april may june july august september october november december", 1
)
_MONTH_NAMES = {number: name for name, number in _MONTHS.items()}
_SHORT_MONTHS = {name[:3]: number for name, number in _MONTHS.items()}
_ONES = _numbered("one two three four five six seven eight nine", 1)
_TEENS = _numbered("ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen", 10)
_TENS = _numbered("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10)
_FIRSTS = _numbered("first second third fourth fifth sixth seventh eighth ninth", 1)
_TENTHS = {("twelfth" if n == 12 else f"{word}th"): n for word, n in _TEENS.items()} | {
    f"{word[:-1]}ieth": n for word, n in _TENS.items()
}
_SMALL = {"zero": 0} | _ONES | _TEENS | _TENS | _FIRSTS | _TENTHS
_SCALES = {"hundred": 2} | _numbered("thousand million billion trillion", 3, 3)  # powers of ten
_SYNONYMS = {"&": "and", "percent": "%", "dollar": "$", "dollars": "$", "euro": "€", "euros": "€"}
_SYNONYMS |= {"≤": "<=", "≥": ">=", "≠": "!=", "degree": "°", "degrees": "°", "、": ",", "\n": ";"}
_PLAIN_MARKS = str.maketrans("−‐‑‒–’‘⁄", "-----''/")


def _either(*tables: dict[str, int]) -> str:
    return rf"(?:{'|'.join(word for table in tables for word in table)})\b"


_TO_99 = rf"(?:{_either(_TENS)}(?:[ -]{_either(_ONES)})?|{_either(_ONES, _TEENS)})"
_TO_999 = rf"(?:{_TO_99} hundred\b(?:(?: and)? {_TO_99})?|{_TO_99})"
_ORDINAL = rf"(?:(?:{_either(_TENS)}[ -])?{_either(_FIRSTS)}|{_either(_TENTHS)})"
_MONTH = rf"(?P<month>{_either(_MONTHS)}|(?:sept\b|{_either(_SHORT_MONTHS)})\.?)"
_DAY = rf"(?P<day>(?:[12][0-9]|3[01]|0?[1-9])(?:st|nd|rd|th)?\b|{_ORDINAL})"
_YEAR = r"(?P<year>[0-9]{3,4})\b"
_THEN_YEAR = rf"(?:(?: ?,? ?|-){_YEAR})?"
_LETTER = rf"[^\W\d{UNSPACED}]"
_PATTERNS = (
    rf"(?P<date>{_DAY}(?: of |\.? |-){_MONTH}{_THEN_YEAR}|{_MONTH} (?:the )?{_DAY}{_THEN_YEAR}"
    rf"|{_MONTH}(?:,| of)? {_YEAR}"
    r"|(?P<year>[12][0-9]{3})[-/.年](?P<month>1[0-2]|0?[1-9])[-/.月](?P<day>[0-9]{1,2})(?:日|\b)"
    r"|(?P<day>[0-3]?[0-9])\.(?P<month>1[0-2]|0?[1-9])\.(?P<year>[12][0-9]{3})\b"
    r"|(?P<one>[0-9]{1,2})[-/.](?P<other>[0-9]{1,2})[-/.](?P<year>[12][0-9]{3})\b)",
    rf"(?P<ordinal>[0-9]{{1,9}}(?:st|nd|rd|th)\b|{_ORDINAL})",
    rf"(?P<spelled>zero\b|{_TO_999}(?: {_either(_SCALES)}(?:(?: and)? {_TO_999})?){{0,4}})",
    # A hyphen is a sign only where it does not join two things, as it does in "B-29" and "1990-95".
    r"(?P<sign>(?<![\w%°)-])-|\b(?:minus|negative) )?(?P<currency>\p{Sc} ?)?(?P<sign>(?<=\p{Sc})-)?"
    r"(?:(?P<code>[0-9]+(?:\.[0-9]+){2,}|[0-9]+(?:[:/][0-9]+)+|(?<=\p{L})0[0-9]+|0[0-9]{2,})"
    r"|(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,3}(?: 000)+\b|[0-9]+)(?:\.[0-9]+)?"
    r"|(?<![\w.])\.[0-9]+)"
    r"(?:e(?P<power>[-+]?[0-9]{1,3})\b| ?[x×*] ?10\^(?P<power>[-+]?[0-9]{1,3})\b)?"
    rf"(?: (?P<scale>{_either(_SCALES)}))?)",
    r"(?P<article>(?:an?|the) (?!or\b|and\b)(?=[\w\"'“\p{Sc}]))",
    rf"(?P<word>[{UNSPACED}]\p{{M}}*|(?:(?<!\S)(?:--?|\.))?{_LETTER}+(?:'{_LETTER}+)*"
    r"(?:[+#]+(?![\w+#])|\+\+|(?<=\b(?:[abcdfo]|ab))-(?!\S))?)",
    r"(?P<word>\+(?![0-9])\+*|(?<=\w)\+|[!<>=]=+|->|[<>=*&|]+|(?![`+])[\p{S}\p{N}%#@\\/,;、(\n])",
)
_TOKEN = regex.compile("|".join(_PATTERNS))
_EITHER_ORDER = regex.compile(r"\b(1[0-2]|0?[1-9])[-/](1[0-2]|0?[1-9])[-/]([12][0-9]{3})\b")
_SEPARATORS = {",", ";", "/", "|", "(", "and"}
_SIMPLE_FRACTIONS = {"1/2": "0.5", "1/4": "0.25", "3/4": "0.75"}
# Python 3.10 is not Python 3.1, so a zero is kept where the number may well be a version.
_VERSION = regex.compile(r"[1-9][0-9]?\.[12]0")


def tokens(text: str) -> list[Token]:
    """Returns the tokens of an answer. "Mar. 5th, 1990" and "1990-03-05" have the same ones."""
    text = regex.sub(r"[¼-¾]", lambda match: " " + unicodedata.normalize("NFKC", match[0]), fold(text))
    text = regex.sub(r"[^\S\n]+", " ", text).translate(_PLAIN_MARKS).replace("per cent", "percent").strip()
    text = regex.sub(r"^\*\*(.+)\*\*\.?$", r"\1", text)  # Markdown's bold type is no symbol.
    return [token for match in _TOKEN.finditer(text) for token in _read(match)]


def readings(text: str) -> list[str]:
    """Returns the text and, if it has a date like 03/04/1990, that text with each day that may be meant."""
    if not _EITHER_ORDER.search(text):
        return [text]
    return [text, _EITHER_ORDER.sub(r"\3-\1-\2", text), _EITHER_ORDER.sub(r"\3-\2-\1", text)]


def _read(match: regex.Match[str]) -> Iterator[Token]:
    if match["date"]:
        yield from _date(match)
    elif match["ordinal"]:
        yield Token(f"{_integer(match['ordinal'])}th", "number")
    elif match["spelled"]:
        yield Token(str(_integer(match["spelled"])), "number")
    elif match["code"] or match["digits"]:
        number = _SIMPLE_FRACTIONS.get(match["code"], match["code"]) or _decimal(match)
        yield Token(f"-{number}" if match["sign"] else number, "number")
        if match["currency"]:  # It follows the number, as it does in "5 dollars".
            yield Token(match["currency"].strip())
    elif word := match["word"]:
        word = _SYNONYMS.get(word, word).replace("'", "")
        yield Token(word, "separator" if word in _SEPARATORS else "month" if word in _MONTHS else "word")


def _date(match: regex.Match[str]) -> Iterator[Token]:
    day, month = match["day"], match["month"]
    if match["one"]:
        low, high = sorted((int(match["one"]), int(match["other"])))
        if not 1 <= low <= 12 or low < high <= 12:  # 03/04/1990 is one of two days, so it stays as it is.
            yield Token(f"{int(match['one'])}/{int(match['other'])}/{match['year']}", "number")
            return
        day, month = str(high), str(low)
    if day:
        yield Token(str(_integer(day)), "day")
    yield Token(_MONTH_NAMES[int(month) if month.isdigit() else _SHORT_MONTHS[month[:3]]], "month")
    if match["year"]:
        yield Token(str(int(match["year"])), "number")


def _integer(text: str) -> int:
    """Returns the value of "21st", "twenty-first" or "two thousand and five"."""
    total = group = 0
    for word in regex.findall(r"[0-9]+|[a-z]+", text):
        if word == "hundred":
            group *= 100
        elif word in _SCALES:
            total, group = total + group * 10 ** _SCALES[word], 0
        else:
            group += int(word) if word.isdigit() else _SMALL.get(word, 0)
    return total + group


def _decimal(match: regex.Match[str]) -> str:
    """Returns a number in plain digits, without the zeros that do not change its value."""
    if _VERSION.fullmatch(match[0]) and not regex.match(r" ?(?:%|percent)", match.string, pos=match.end()):
        return match[0]
    power = int(match["power"] or 0) + _SCALES.get(match["scale"], 0)
    plain = format(Decimal(f"{regex.sub('[, ]', '', match['digits'])}e{power}"), "f")
    return plain.rstrip("0").rstrip(".") if "." in plain else plain
