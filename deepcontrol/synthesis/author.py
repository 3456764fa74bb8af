"""Writes one question and tests it, and turns a good one into a multi-hop or an unanswerable one."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from actors.writers import Writer
from deepcontrol.synthesis import prompts
from deepcontrol.synthesis.checks import fault_of, gives, leaks
from deepcontrol.synthesis.grounding import grounded_answer
from deepcontrol.synthesis.sources import Source, split_of
from deepcontrol.synthesis.spans import NAME, SENTENCE_WORDS, Span
from deepcontrol_core.answers import holds_marker
from deepcontrol_core.citations import NO_ANSWER
from deepcontrol_core.evidence import Passage, Retriever
from deepcontrol_core.scores import contains_answer
from deepcontrol_core.sentences import sentences
from deepcontrol_core.words import FUNCTION_WORDS, content_words, words

ONE_HOP, MULTI_HOP, UNANSWERABLE = "one-hop", "multi-hop", "unanswerable"
QUESTION_TOKENS, ANSWER_TOKENS = 40, 32
FOUND_WITHIN = 10  # passages of a search for the question
DESCRIPTION_WORDS = range(3, 17)
_ENDS_A_PHRASE = re.compile(rf"[?,]| (?:{'|'.join(sorted(FUNCTION_WORDS))}|\w+ed|born)\b| \w+\?")


@dataclass(frozen=True)
class Draft:
    question: str
    answer: str
    kind: str = ONE_HOP
    evidence: tuple[tuple[str, str], ...] = ()  # a passage's id and its sentence, for each hop
    fault: str | None = None


class Author:
    def __init__(self, writer: Writer, retriever: Retriever) -> None:
        self._writer, self._retriever = writer, retriever

    async def one_hop(self, source: Source) -> Draft:
        passage, span = source.passage, source.span
        question = await self._writer.write(prompts.ask(passage.place, span), QUESTION_TOKENS)
        question = question.removeprefix("Question:").strip(' *"')
        draft = Draft(question, span.answer, evidence=((passage.corpus_id, span.sentence),))
        if fault := fault_of(question, passage):
            return replace(draft, fault=fault)
        if passage.text not in [found.text for found in await self._search(question, FOUND_WITHIN)]:
            return replace(draft, fault="is too vague to find its passage")
        # A small writer often asks for something else than it was given, so the answer is read back.
        reply = await self._read(passage, span, question)
        if not (answer := grounded_answer(reply, question, span.sentence)) or holds_marker(answer):
            return replace(draft, answer=reply, fault="has no short answer in its sentence")
        if gives(await self._writer.write(prompts.recall(question), ANSWER_TOKENS), answer):
            return replace(draft, answer=answer, fault="can be answered without searching")
        return replace(draft, answer=answer)

    async def multi_hop(self, draft: Draft, source: Source) -> Draft | None:
        """Replaces a name in the question by a description of it that only another passage resolves."""
        for name in _names(draft.question, source.passage):
            if not (bridge := await self._bridge(name, draft.answer, source.passage)):
                continue
            other, span = bridge
            described = (
                await self._writer.write(prompts.describe(other.place, span), QUESTION_TOKENS)
            ).strip(' ."')
            clue = content_words(described)
            if (
                len(words(described)) in DESCRIPTION_WORDS
                and clue.isdisjoint(content_words(name))
                and not leaks(described, draft.answer)
                and 2 * len(clue & content_words(f"{other.place} {span.sentence}")) > len(clue)
                and 2 * len(clue & content_words(source.passage.text)) <= len(clue)
                and gives(await self._read(other, span, f"Who or what is {described}?"), name)
            ):
                before, _, after = draft.question.partition(name)
                question = f"{before.removesuffix('the ')}{described[0].lower()}{described[1:]}{after}"
                return Draft(
                    question, draft.answer, MULTI_HOP, ((other.corpus_id, span.sentence), *draft.evidence)
                )
            break  # One try is paid for.
        return None

    async def unanswerable(self, draft: Draft, source: Source, others: Sequence[str]) -> Draft | None:
        """Asks the same of a name from another question, if no passage joins that name to the subject."""
        strangers = [name for text in others for name in NAME.findall(text)]
        strangers = [name for name in strangers if not contains_answer(source.passage.text, [name])]
        if not strangers or not (own := _names(draft.question, source.passage)):
            return None
        stranger = random.Random(source.key).choice(strangers)
        question = draft.question.replace(own[0], stranger)
        subject = content_words(question) - content_words(stranger)
        for passage in await self._search(question, 5 * FOUND_WITHIN):
            known = content_words(f"{passage.place} {passage.text}")
            if content_words(stranger) & known and 2 * len(subject & known) >= len(subject):
                return None
        return Draft(question, NO_ANSWER, UNANSWERABLE) if len(subject) > 1 else None

    async def _bridge(self, name: str, answer: str, passage: Passage) -> tuple[Passage, Span] | None:
        """Finds a sentence about the name, in a passage of the same split that lacks the answer."""
        found = await self._search(name, FOUND_WITHIN)
        for other in sorted(found, key=lambda other: other.title == passage.title):
            if split_of(other) == split_of(passage) and not contains_answer(other.text, [answer]):
                for sentence in sentences(other.text) if not contains_answer(other.title, [name]) else ():
                    if name in NAME.findall(sentence) and len(words(sentence)) in SENTENCE_WORDS:
                        return other, Span(name, sentence, sentence)
        return None

    async def _read(self, passage: Passage, span: Span, question: str) -> str:
        return await self._writer.write(prompts.read(passage.place, span, question), ANSWER_TOKENS)

    async def _search(self, query: str, count: int) -> list[Passage]:
        passages = [passage for hit in await self._retriever.search(query, count) for passage in hit.passages]
        return sorted(passages, key=lambda passage: -passage.score)[:count]


def _names(question: str, passage: Passage) -> list[str]:
    """Returns the names in a question that another noun phrase could replace, the longest first."""
    known = NAME.findall(f"On {passage.title}. {passage.text}")
    names = [name for name in NAME.findall(question) if question.count(name) == 1 and name in known]
    whole = [name for name in names if _ENDS_A_PHRASE.match(question.partition(name)[2])]
    return sorted(whole, key=len, reverse=True)
