"""Answer scores: SQuAD's exact match and token F1, carried over to other scripts."""

import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import regex

# Scripts written without spaces between words, where each character counts as a word.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"

# The lookahead only spares most alphabets the slower test after it.
_UNSPACED_WORD = regex.compile(rf"(?=[^\0-\u0dff])[{UNSPACED}]\p{{M}}*")
_ARTICLE = regex.compile(r"\b(?:a|an|the)\b")
_OTHER_WIDTH = regex.compile("[\uff00-\uffef]+")
_ASCII_MARKS = regex.escape(string.punctuation)
_NOT_LATIN = r"[^\P{L}\p{Latin}]"
# SQuAD keeps the dashes and curly quotes of English, so they go only beside another script.
_PUNCTUATION = regex.compile(
    rf"(?<={_NOT_LATIN})\p{{P}}+|\p{{P}}+(?={_NOT_LATIN})|[{_ASCII_MARKS}]|[^\P{{P}}\u2010-\u2037]"
)
_ANY_MARK = regex.compile(rf"[\p{{P}}{_ASCII_MARKS}]")
_WORD_BREAK = regex.compile(rf"(?!(?<=\d)[.,]\d){_ANY_MARK.pattern}")


def normalize(text: str) -> str:
    """Lower case, without punctuation or English articles, and with one space between words."""
    plain = _ARTICLE.sub(" ", _PUNCTUATION.sub("", fold(text)))
    return " ".join(_UNSPACED_WORD.sub(r" \g<0> ", plain).split())


def exact_match(prediction: str | None, answers: Sequence[str]) -> float:
    """1 if the prediction equals any of the answers."""
    said = _tokens(prediction or "")
    return float(bool(said) and any(said == _tokens(answer) for answer in answers))


def f1(prediction: str | None, answers: Sequence[str]) -> float:
    """The best overlap in words with any of the answers: "Paris, France" against "Paris" is 2/3."""
    said = Counter(_tokens(prediction or ""))
    golds = (Counter(_tokens(answer)) for answer in answers)
    return max(
        (2 * (said & gold).total() / (said.total() + gold.total()) for gold in golds if gold), default=0.0
    )


def contains_answer(text: str, answers: Sequence[str]) -> bool:
    """Whether the text has an answer as whole words: "Paris" is in "Paris-based", not in "Parisian"."""
    within = _spellings(text)
    return any(
        wanted and f" {wanted} " in f" {words} "
        for answer in answers
        for wanted, words in zip(_spellings(answer), within, strict=True)
    )


def is_yes_or_no(answers: Sequence[str]) -> bool:
    return {normalize(answer) for answer in answers} <= {"yes", "no"}


def names(text: str, title: str) -> bool:
    """Whether a text mentions a source's title, less any qualifier in brackets."""
    return contains_answer(text, [title.partition(" (")[0]])


@lru_cache(4096)  # the controller looks for many titles in one passage
def _spellings(text: str) -> tuple[str, str]:
    """Normalised with its marks left out, and with them as breaks between words."""
    text = fold(text)
    return normalize(_ANY_MARK.sub("", text)), normalize(_WORD_BREAK.sub(" ", text))


def fold(text: str) -> str:
    """Returns the text in lower case, with composed accents and characters of ordinary width."""
    text = _OTHER_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return unicodedata.normalize("NFC", text).lower()


def _tokens(text: str) -> list[str]:
    """Answers like "The The", "A+" and "*" normalise to nothing, yet must differ from no answer."""
    return normalize(text).split() or _PUNCTUATION.sub("", fold(text)).split() or fold(text).split()
