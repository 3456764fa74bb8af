"""What the agent answered, and from what."""

from dataclasses import dataclass

from deepcontrol_core.records import EndReason, Trajectory, Turn
from deepcontrol_core.scores import contains_answer


@dataclass(frozen=True)
class Citation:
    id: str | None  # the corpus's; None for a summary
    title: str
    text: str  # as the agent saw it
    has_answer: bool


@dataclass(frozen=True)
class Answer:
    question: str
    text: str | None  # None if it ran out of turns or tokens
    end: EndReason
    citations: list[Citation]
    turns: list[Turn]
    tokens: int
    sampled_tokens: int

    @classmethod
    def of(cls, trajectory: Trajectory) -> Answer:
        """Cites the passages that were read and the summaries that hold the answer, those with it first."""
        said = [trajectory.answer] if trajectory.answer else []
        shown = [*trajectory.given, *(item for turn in trajectory.turns for item in turn.shown)]
        longest = {item.node: item for item in sorted(shown, key=lambda item: len(item.text))}
        seen = [
            Citation(
                item.corpus_id, item.title, item.text, contains_answer(f"{item.title} {item.text}", said)
            )
            for item in (longest[node] for node in dict.fromkeys(item.node for item in shown))
        ]
        cited = [citation for citation in seen if citation.id is not None]
        if not any(citation.has_answer for citation in cited):
            cited += [citation for citation in seen if citation.has_answer]
        return cls(
            trajectory.request.question.question,
            trajectory.answer,
            trajectory.end,
            sorted(cited, key=lambda citation: not citation.has_answer),
            trajectory.turns,
            len(trajectory.tokens),
            int(trajectory.sampled.sum()),
        )
