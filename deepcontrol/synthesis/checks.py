"""The faults of a written question that its text alone shows. Each check returns the fault, or None."""

from collections.abc import Iterable
from difflib import SequenceMatcher

import regex

from deepcontrol.synthesis.spans import NAME
from deepcontrol_core.evidence import Passage
from deepcontrol_core.scores import contains_answer, f1, normalize
from deepcontrol_core.words import content_words, words

QUESTION_WORDS = range(4, 31)
COPIED_WORDS = 7  # in a row
_POINTS_ELSEWHERE = regex.compile(
    r"\b(?:the (?:text|passage|sentence|article|document|context|topic|author|following|above)|mentioned"
    r"|this|these|those|he|she|they|him|them)\b",
    regex.IGNORECASE,
)
_ASKS_YES_OR_NO = regex.compile(
    r"(?:is|are|was|were|do|does|did|can|has|have)\b(?!.*\bor\b)", regex.IGNORECASE
)


def fault_of(question: str, passage: Passage) -> str | None:
    source = f"{passage.place} {passage.text}"
    own, known = content_words(question), content_words(source)
    if len(words(question)) not in QUESTION_WORDS or question[-1] not in "?？" or question.count("?") > 1:
        return "is not one short question"
    if _ASKS_YES_OR_NO.match(question):
        return "asks for yes or no"
    has_subject = NAME.search(question) or own & content_words(passage.place) or len(own & known) > 3
    if _POINTS_ELSEWHERE.search(question) or len(own & known) < 2 or not has_subject:
        return "does not stand alone"
    if any(content_words(name) - known for name in NAME.findall(question)):
        return "names something that its passage does not"
    if copied_words(question, source) > COPIED_WORDS:
        return "copies its passage"
    return None


def leaks(text: str, answer: str) -> bool:
    wanted = content_words(answer)
    return contains_answer(text, [answer]) or 2 * len(wanted & content_words(text)) > len(wanted)


def copied_words(question: str, source: str) -> int:
    return SequenceMatcher(None, words(question), words(source), autojunk=False).find_longest_match().size


def gives(reply: str, answer: str) -> bool:
    """Whether a reader's reply is this answer. An untrained model often replies with a whole sentence."""
    return contains_answer(reply, [answer]) or f1(reply, [answer]) >= 0.6


class Duplicates:
    """Two questions are near duplicates if they share most words, or half of them and the answer."""

    def __init__(self, known: Iterable[tuple[str, str]]) -> None:
        self._known = [(content_words(question), normalize(answer)) for question, answer in known]

    def is_new(self, question: str, answer: str) -> bool:
        """Also remembers a new question."""
        own, answer = content_words(question), normalize(answer)
        for other, its_answer in self._known:
            if len(own & other) >= (0.5 if answer == its_answer else 0.8) * len(own | other):
                return False
        self._known.append((own, answer))
        return True
