"""Where sentences end."""

from itertools import pairwise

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


def sentences(text: str) -> list[str]:
    cuts = [0, *(end.end() for end in SENTENCE_END.finditer(text)), len(text)]
    return [sentence for start, stop in pairwise(cuts) if (sentence := text[start:stop].strip())]
