"""Whether the agent beats the strongest RAG that was measured, in plain words."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deepcontrol.evaluation.comparison import read_predictions
from deepcontrol.evaluation.folder import Evaluation
from deepcontrol.evaluation.pairing import mean_score, score_arrays, shared_questions
from deepcontrol.evaluation.statistics import Difference, paired_difference
from deepcontrol.evaluation.summary import scores_in

HEADLINES = {
    "better": "The agent beats RAG.",
    "worse": "The agent is worse than RAG.",
    "unclear": "The agent is not shown to be better than RAG: the difference could be chance.",
}


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["better", "worse", "unclear"]
    score: str  # `f1`, or `judged` if the run has a judge
    agent: float
    rag: float
    rag_passages: int  # of the strongest RAG
    difference: Difference
    questions: int
    written: str  # `yours`, or `model-written`
    run: Path
    report: Path
    seconds: float

    def __str__(self) -> str:
        gap, run = self.difference, shlex.quote(str(self.run))
        score = "F1" if self.score == "f1" else "the share of answers that the judge accepts"
        caveat = (
            " The agent was trained on questions like these, which favours it. "
            "`evaluate --questions FILE` tests it on yours."
        )
        return (
            f"{HEADLINES[self.verdict]}\n"
            f"On {self.questions:,} held-out questions ({self.written}), {score} is {self.agent:.3f} for the "
            f"agent, and {self.rag:.3f} for the untrained model with the top {self.rag_passages} passages. "
            f"The difference is {gap.value:+.3f}, with a 95% interval of {gap.low:+.3f} to {gap.high:+.3f}."
            f"{caveat * (self.written != 'yours')}\n"
            f"This took {self.seconds / 60:.0f} minutes. The report is {self.report}\n"
            f'  deepcontrol ask {run} "Your question?"\n'
            f"  deepcontrol serve {run}"
        )


def verdict_of(
    agent: Evaluation, rags: Sequence[Evaluation], written: str, run: Path, report: Path, seconds: float
) -> Verdict:
    """Pools the questions that every evaluation has."""
    rows = {each: read_predictions(each) for each in (agent, *rags)}
    score = scores_in(row for each in rows.values() for row in each.values())[-1]
    shared = [key for keys in shared_questions(list(rows.values())).values() for key in keys]
    scores = {each: score_arrays([rows[each]], [shared], score) for each in rows}
    best = max(rags, key=lambda each: mean_score(scores[each]))
    gap = paired_difference(scores[best], scores[agent])
    return Verdict(
        "better" if gap.low > 0 else "worse" if gap.high < 0 else "unclear",
        score,
        mean_score(scores[agent]),
        mean_score(scores[best]),
        best.results["setup"]["protocol"]["top_k"],
        gap,
        len(shared),
        written,
        run,
        report,
        seconds,
    )
