"""Tells a question whose evidence is hard to find from one whose answer the corpus does not spell out."""

import asyncio
from collections.abc import Sequence

from deepcontrol_core.evidence import Retriever
from deepcontrol_core.records import Question
from deepcontrol_core.scores import contains_answer, is_yes_or_no

SAMPLE = 200


async def finds_answer(query: str, question: Question, retriever: Retriever, k: int) -> bool:
    passages = (passage for hit in await retriever.search(query, k) for passage in hit.passages)
    return any(contains_answer(f"{p.title} {p.text}", question.golden_answers) for p in passages)


async def explain_misses(missed: Sequence[Question], retriever: Retriever, k: int) -> str:
    """Says why searches did not show these questions' answers, by searching for the answers themselves."""
    sample = [question for question in missed if not is_yes_or_no(question.golden_answers)][:SAMPLE]
    searches = (finds_answer(" ".join(q.golden_answers), q, retriever, 4 * k) for q in sample)
    absent = (await asyncio.gather(*searches)).count(False)
    if not sample:
        return "The answers of the others are yes or no."
    return (
        f"Of {len(sample):,} others, {absent:,} have an answer that the corpus does not seem to hold "
        f"word for word, such as a paraphrase, and {len(sample) - absent:,} need another query."
    )
