"""The words of a text that carry its content."""

from functools import lru_cache

import regex
import Stemmer

from deepcontrol_core.scores import UNSPACED, fold

_FUNCTION_WORDS = (
    "a about above after again against all also although always am among an and another any are around as at "
    "be because been before being below between both but by can could did do does during each either even "
    "for from had has have having he her here him his how however i if in including instead into is it its "
    "just later like many may me might more most much must my neither no nor not now of off often on once "
    "only onto or other our out over rather s several shall she should since so some still such than that "
    "the their them then there these they this those though through throughout thus to too toward towards "
    "under until up upon us usually very via was we were what when where whereas whether which while who "
    "whom whose why will with within without would yet you your"
)
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())
_WORD = regex.compile(rf"(?V1)[{UNSPACED}]|[\w--[{UNSPACED}]]+")


def words(text: str) -> list[str]:
    return _WORD.findall(fold(text))


def content_words(text: str) -> set[str]:
    """Returns their stems. Function words and stems are those of English."""
    return {_stem(word) for word in words(text) if word not in FUNCTION_WORDS}


@lru_cache(65_536)
def _stem(word: str) -> str:
    return Stemmer.Stemmer("english", 0).stemWord(word)
