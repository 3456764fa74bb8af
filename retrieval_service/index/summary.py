"""Extractive summaries."""

from collections.abc import Iterable

import regex

# A full stop after an initial, a title or another short abbreviation does not end a sentence.
SENTENCE_END = regex.compile(
    r"""
      \n
    | [。！？।؟។။]+ [\p{Pe}\p{Pf}]*
    | (?: (?<![!?]) [!?]++
        | \. (?<! (?<![\w'’]) (?: \p{L} | \p{Lu}\p{Ll} | Mrs | Prof | Fig | vs | ca | al ) \. ) )
      ["'\p{Pe}\p{Pf}]*+ (?= \s++ \P{Ll} )
    """,
    regex.VERBOSE,
)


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
