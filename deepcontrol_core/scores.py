"""Answer scores: SQuAD's exact match and token F1, extended to scripts other than English's."""

import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

# Scripts written without spaces between words, where each character counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

_WORD = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\s{UNSPACED}]+")
_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")
_ARTICLE = regex.compile(r"\b(?:a|an|the)\b")


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def normalize(text: str) -> str:
    """Lower case, without punctuation or English articles, one space between words."""
    return " ".join(_tokens(text))


def _tokens(text: str) -> list[str]:
    return words(_ARTICLE.sub(" ", _PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).lower())))


def exact_match(prediction: str | None, answers: Sequence[str]) -> float:
    said = _tokens(prediction or "")
    return float(bool(said) and any(said == _tokens(answer) for answer in answers))


def f1(prediction: str | None, answers: Sequence[str]) -> float:
    said = Counter(_tokens(prediction or ""))
    golds = (Counter(_tokens(answer)) for answer in answers)
    return max((2 * (said & g).total() / (said.total() + g.total()) for g in golds if g), default=0.0)


def contains_answer(text: str, answers: Sequence[str]) -> bool:
    text = f" {normalize(text)} "
    return any(f" {answer} " in text for answer in map(normalize, answers) if answer)
