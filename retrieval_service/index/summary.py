"""Extractive summaries."""

from collections.abc import Iterable

from deepcontrol_core.sentences import SENTENCE_END


def summarize(paragraphs: Iterable[str], words: int, characters: int) -> str:
    """The shortest run of whole opening sentences that has `words` words, cut to `characters`."""
    text = ""
    for paragraph in paragraphs:
        text = " ".join(f"{text} {paragraph}".split())
        if text.count(" ") + 1 >= words or len(text) > characters:
            break
    ends = (end.end() for end in SENTENCE_END.finditer(text, endpos=characters + 2))
    text = text[: next((end for end in ends if text.count(" ", 0, end) + 1 >= words), None)]
    if len(text) <= characters:
        return text
    space = text.rfind(" ", characters // 2, characters)
    return text[: space if space > 0 else characters - 1] + "…"
