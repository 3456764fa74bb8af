"""Turns a follow-up into a question that stands alone, since an agent is trained on no other kind."""

import re
from collections.abc import Sequence

from actors.episode import PolicyError
from actors.writers import LocalWriter
from deepcontrol_core.words import content_words

EXCHANGES = 3  # the latest ones, which a follow-up may refer to
CHARACTERS = 300  # of each earlier text; a longer question is taken to stand alone
_ASKS = re.compile(r"(?:who|what|when|where|which|why|how)\b", re.IGNORECASE)
_REFERS_BACK = re.compile(r"\b(?:he|she|it|they|him|her|them|his|its|their)\b")
TASK = (
    "Rewrite the last question so that it can be understood without the conversation. "
    "If it already can, repeat it.\n\n"
)
EXAMPLES = (
    (("Who founded the Harbour Bank?", "Ida Brandt"), "Where was she born?", "Where was Ida Brandt born?"),
    (
        ("When did the Lenz ferry open?", "1931"),
        "How long is the Arlo tunnel?",
        "How long is the Arlo tunnel?",
    ),
    (("Which port does Kestrel use?", "8443"), "How do I change it?", "How do I change the port of Kestrel?"),
    (("When did the Lenz ferry open?", "1931"), "And the Arlo tunnel?", "When did the Arlo tunnel open?"),
)


async def standing_alone(question: str, history: Sequence[str], writer: LocalWriter) -> str:
    """Returns the model's rewrite, if that only adds words from the conversation.

    Otherwise a question with a pronoun gets the last exchange beside it, and any other stays as it is.
    """
    if not history or len(question) > CHARACTERS:
        return question
    history = [text[:CHARACTERS] for text in history[-2 * EXCHANGES :]]
    texts = [text for earlier, asked, alone in EXAMPLES for text in (_case(earlier, asked), alone)]
    # Left to itself, a model that was trained to answer would answer. So it is made to begin a question.
    opening = match[0].capitalize() if (match := _ASKS.match(question)) else ""
    try:
        rewrite = await writer.write([TASK + texts[0], *texts[1:], _case(history, question)], 96, opening)
    except PolicyError:  # The conversation does not fit in the agent's context.
        return question
    own, said = content_words(question), content_words(" ".join(history))
    if own < content_words(rewrite) <= own | said:
        return rewrite
    return f"{question} (after: {' '.join(history[-2:])})" if _REFERS_BACK.search(question) else question


def _case(history: Sequence[str], question: str) -> str:
    earlier = "".join(
        "Q: {}\n".format("\nA: ".join(pair)) for pair in zip(history[::2], history[1::2], strict=False)
    )
    return f"{earlier}Last question: {question}"
