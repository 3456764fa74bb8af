"""The first passage of a two-hop question does not raise the gold score. It names the source that would."""

from collections.abc import Sequence

from deepcontrol_core.evidence import Passage, Retriever
from deepcontrol_core.scores import contains_answer, names

SOURCES = 5  # looked through for the answer


async def is_bridge(passage: Passage, answers: Sequence[str], retriever: Retriever) -> bool:
    """Whether it lacks the answer, and names another source that holds it."""
    if contains_answer(passage.text, answers):
        return False
    hits = await retriever.search(f"{answers[0]} {passage.text}", SOURCES)
    return any(
        contains_answer(lead.text, answers)
        for hit in hits
        if names(passage.text, hit.title) and not names(passage.title, hit.title)
        for lead in hit.passages
    )
