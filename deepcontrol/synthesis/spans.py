"""The spans of a passage that could answer a question. A small writer needs to be handed one."""

import random
from typing import NamedTuple

import regex

from deepcontrol_core.sentences import sentences
from deepcontrol_core.words import FUNCTION_WORDS, content_words, words

SENTENCE_WORDS = range(6, 51)
_FUNCTION = rf"(?i:{'|'.join(sorted(FUNCTION_WORDS))})\b(?![-\w])"
_CAPITALISED = rf"(?!{_FUNCTION})(?:\p{{Lu}}\.|\p{{Lu}}[\w-]*+)"
_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_PLAIN = rf"(?!{_FUNCTION})\p{{Ll}}[\p{{L}}-]++"
_NOUNS = rf"{_PLAIN}(?: {_PLAIN}){{0,2}}"
_END = r"(?=[,;:.)](?:\s|$)|$)"
NAME = regex.compile(
    rf"(?<![\w.'’-]|^)(?!{_MONTH}){_CAPITALISED}(?: (?:(?:of|of the|de|van|von) )?{_CAPITALISED})*+"
    r"(?![\w(]|\.\w| \d)"
    rf"|^{_CAPITALISED}(?: {_CAPITALISED})++"
)
NUMBER = regex.compile(
    rf"(?<![\w.,(/–-])(?:(?:\d\d? )?{_MONTH} (?:\d\d?, )?\d{{4}}"
    r"|[$€£]?\d(?:[\d,.]*\d)?+(?:%|s| (?:percent|million|billion|seconds|minutes|hours|days|weeks|years))?)"
    r"(?![\w/–-])"
)
CODE = regex.compile(
    r"(?<=(?:^|\s)`)[^`\s][^`]{1,40}(?=`)|(?<!\S)--\w[\w-]++|(?<![\w.`])\p{L}\w++(?:(?:\.\p{L}|(?<=_\w*))\w*+)++(?:\(\))?"
)
# A phrase is taken only where a preposition or a copula opens it and a mark ends it, or it may hold a verb.
PHRASE = regex.compile(
    rf"(?<=\b(?:as|by|called|for|from|in|into|is|are|on|was|were|with|using|of|the|an?) )"
    rf"(?!(?<=\b(?:the|an?) )\w+{_END})"  # One word after an article is too vague, as in "the world".
    rf"{_NOUNS}(?:,? (?:and|or|of|of the) {_NOUNS})?{_END}"
)
REASON = regex.compile(
    rf"(?:\bbecause|\bdue to|\bso that|(?<=\bin order )to)(?: [^\s,;:.()]++){{2,12}}{_END}"
)
KINDS = ((NAME, 3), (NUMBER, 2), (CODE, 3), (PHRASE, 4), (REASON, 4))  # each with its weight in the draw


class Span(NamedTuple):
    answer: str
    sentence: str
    context: str  # the sentence, after the one before it


def spans(text: str, title: str, rng: random.Random) -> list[Span]:
    """Returns at most one for each sentence, in a random order. The title is no answer."""
    found, parts, named = [], sentences(text), content_words(title)
    for before, sentence in zip(["", *parts], parts, strict=False):
        if len(words(sentence)) not in SENTENCE_WORDS:
            continue
        kinds = [
            (answers, weight)
            for pattern, weight in KINDS
            if (answers := [each for each in pattern.findall(sentence) if content_words(each) - named])
        ]
        if kinds:
            options, weights = zip(*kinds, strict=True)
            answer = rng.choice(rng.choices(options, weights)[0])
            found.append(Span(answer, sentence, f"{before[-300:]} {sentence}".strip()))
    return rng.sample(found, len(found))
