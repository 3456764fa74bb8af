"""What the agent answered, and from what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from deepcontrol_core.citations import abstains, cited
from deepcontrol_core.records import EndReason, Shown, Trajectory, Turn
from deepcontrol_core.scores import contains_answer

_IN_FILE = re.compile(r"(.+\.\w+)#\d+")  # how the passages of a document file are named


@dataclass(frozen=True)
class Citation:
    id: str | None  # the corpus's; None for a summary
    title: str
    text: str  # as the agent saw it
    has_answer: bool
    file: str | None = None  # below the folder that was indexed; None for a row of a table
    section: str = ""  # the headings above it, where they are known

    @classmethod
    def of(cls, item: Shown, said: Sequence[str]) -> Citation:
        in_file = _IN_FILE.fullmatch(item.corpus_id or "")
        has_answer = contains_answer(f"{item.title} {item.text}", said)
        return cls(item.corpus_id, item.title, item.text, has_answer, in_file and in_file[1], item.section)


@dataclass(frozen=True)
class Answer:
    question: str
    text: str | None  # None if it ran out of turns or tokens
    end: EndReason
    citations: list[Citation]
    turns: list[Turn]
    tokens: int
    sampled_tokens: int
    abstained: bool = False  # it said that the documents hold no answer

    @classmethod
    def of(cls, trajectory: Trajectory) -> Answer:
        """Cites what the agent cited, or else all that it read. An abstention has no citations.

        Texts that hold the answer come first. A summary is cited only if no passage holds it.
        """
        said = [trajectory.answer] if trajectory.answer else []
        abstained = abstains(trajectory.answer)
        shown = [] if abstained else trajectory.shown
        shown = [item for items in cited(trajectory).values() for item in items] or shown
        longest = {item.node: item for item in sorted(shown, key=lambda item: len(item.text))}
        seen = [Citation.of(longest[node], said) for node in dict.fromkeys(item.node for item in shown)]
        kept = [citation for citation in seen if citation.id is not None]
        if not any(citation.has_answer for citation in kept):
            kept += [citation for citation in seen if citation.has_answer]
        return cls(
            trajectory.request.question.question,
            trajectory.answer,
            trajectory.end,
            sorted(kept, key=lambda citation: not citation.has_answer),
            trajectory.turns,
            len(trajectory.tokens),
            int(trajectory.sampled.sum()),
            abstained,
        )

    def described(self) -> str:
        """Returns the answer and its citations, as `ask` prints them."""
        lines = [f"Answer: {self.text}" if self.text else f"No answer ({self.end.replace('_', ' ')})."]
        if self.text and not self.abstained and not any(citation.has_answer for citation in self.citations):
            what = "cited" if self.turns[-1].ids else "read"
            lines.append(f"Nothing that the agent {what} contains these words.")
        for number, citation in enumerate(self.citations, 1):
            notes = [f"passage {citation.id}" if citation.id else "summary"]
            notes += ["has the answer"] * citation.has_answer
            place = citation.title
            if citation.section not in place:
                place += f" > {citation.section}"
            lines.append(f"[{number}] {place} ({', '.join(notes)})\n    {citation.text}")
        return "\n".join(lines)
