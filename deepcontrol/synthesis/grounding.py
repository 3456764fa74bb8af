"""Finds a reader's answer in the text that it read, since an untrained model often replies in a sentence."""

import re
from difflib import SequenceMatcher

from deepcontrol_core.words import content_words, words

ANSWER_WORDS = 12
COVERED = 0.7  # of the words that the reply adds to the question, which the span must have
_ASKS_FOR_A_NUMBER = re.compile(r"\b(?:how many|(?:what|which) (?:year|decade|percentage))\b", re.IGNORECASE)
_NUMBER = re.compile(
    r"\d|\b(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve)\b", re.IGNORECASE
)


def grounded_answer(reply: str, question: str, text: str) -> str | None:
    """Returns the span of the text that the reply gives as its answer, if there is one."""
    tokens, asked = text.split(), content_words(question)
    said, known = ([tuple(words(token)) for token in each] for each in (reply.split(), tokens))

    def news(part: list[str]) -> set[str]:
        return content_words(" ".join(part)) - asked

    blocks = SequenceMatcher(None, said, known, autojunk=False).get_matching_blocks()
    span = max((tokens[block.b : block.b + block.size] for block in blocks), key=lambda part: len(news(part)))
    if not news(span) or len(news(span)) < COVERED * len(news([reply])):
        return None
    new = [index for index, token in enumerate(span) if news([token])]
    first, last = new[0], new[-1]
    # A name or an amount stays whole, even where the question has a part of it.
    while first and _is_marked(span[first]) and span[first - 1][-1].isalnum() and _is_name(span[first - 1]):
        first -= 1
    while last + 1 < len(span) and span[last][-1].isalnum() and _continues(span[last], span[last + 1]):
        last += 1
    answer = " ".join(span[first : last + 1]).rstrip(".,;:").strip('"“”`').rstrip(".,;:")
    if answer.count("(") != answer.count(")") or re.fullmatch(r"\([^()]*\)", answer):
        answer = answer.strip("()").partition(" (")[0]
    answer = answer.replace('"', "") if answer.count('"') % 2 else answer
    fits = not _ASKS_FOR_A_NUMBER.search(question) or _NUMBER.search(answer)
    return answer if fits and last - first < ANSWER_WORDS else None


def _is_name(token: str) -> bool:
    return token[0].isupper() and bool(content_words(token))


def _is_marked(token: str) -> bool:
    return token[0].isupper() or token[0].isdigit()


def _continues(token: str, following: str) -> bool:
    return _is_marked(token) and following[0].isupper()
