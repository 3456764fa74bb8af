"""Text to search terms, each a 64-bit hash, so that no vocabulary has to be kept in memory."""

import unicodedata
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import regex
import Stemmer

from deepcontrol_core.errors import UserError

STOP_WORDS = (
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these "
    "they this to was will with"
)
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = r"\p{L}\p{M}\p{N}"
RUNS = regex.compile(rf"(?V1)([[{LETTER}]&&[{UNSPACED}]]+)|([[{LETTER}]--[{UNSPACED}]]+)")
HAN = regex.compile(r"\p{Han}")
POSSESSIVE = regex.compile(r"(?<=\w)['’]s\b")
LATIN_ACCENTS = regex.compile(r"(?<=\p{Latin})\p{Mn}+")
CACHED_WORDS = 500_000


class Analyzer(dict[str, bytes]):
    """Maps each whitespace-separated word to its terms, and remembers the answer. Not thread-safe."""

    def __init__(self, language: str) -> None:
        if language not in (known := [*Stemmer.algorithms(), "none"]):
            raise UserError(f"No stemmer for the language {language!r}. Choose from: {', '.join(known)}.")
        self.stem = str if language == "none" else Stemmer.Stemmer(language, 0).stemWord
        self.stop_words = set(STOP_WORDS.split() if language == "english" else ())

    def terms(self, text: str) -> np.ndarray:
        return np.frombuffer(b"".join(map(self.__getitem__, text.split())), np.uint64)

    def _split(self, word: str) -> list[str]:
        if (bare := word.strip('.,;:"()').lower()).isalnum() and word.isascii():  # most words, at a glance
            return [] if bare in self.stop_words else [self.stem(bare)]
        terms: list[str] = []
        for run, plain in RUNS.findall(POSSESSIVE.sub("", unicodedata.normalize("NFKC", word).casefold())):
            if run:
                # Without spaces, neighbouring pairs stand in for words; a Han character is often one too.
                terms += [run[i : i + 2] for i in range(max(len(run) - 1, 1))] + HAN.findall(run)
            elif plain not in self.stop_words:
                terms.append(LATIN_ACCENTS.sub("", unicodedata.normalize("NFD", self.stem(plain))))
        return terms

    def __missing__(self, word: str) -> bytes:
        hashes = b"".join([blake2b(term.encode(), digest_size=8).digest() for term in self._split(word)])
        if len(self) >= CACHED_WORDS:
            self.clear()
        if len(word) < 40:
            self[word] = hashes
        return hashes

    def overlap(self, query: str, texts: Sequence[str]) -> np.ndarray:
        """A score for each of a few texts, with no index: the query's terms that it has, rare ones first."""
        wanted = np.unique(self.terms(query))
        found = np.array([np.isin(wanted, self.terms(text)) for text in texts])
        return found @ np.log1p(len(texts) / np.maximum(found.sum(0), 1))
