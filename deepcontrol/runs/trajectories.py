"""A trajectory as a row of JSON, and as text for a person."""

from collections.abc import Iterator
from dataclasses import asdict
from textwrap import indent
from typing import Any

from deepcontrol_core.citations import citation_precision
from deepcontrol_core.records import Trajectory
from deepcontrol_core.scores import exact_match, f1


def as_row(trajectory: Trajectory) -> dict[str, Any]:
    request, answers = trajectory.request, trajectory.request.question.golden_answers
    precision = citation_precision(trajectory)
    return {
        **asdict(request.question),
        "prediction": trajectory.answer,
        "em": exact_match(trajectory.answer, answers),
        "f1": f1(trajectory.answer, answers),
        "reward": trajectory.reward,
        **({"parts": trajectory.parts} if trajectory.parts else {}),
        **({} if trajectory.judged is None else {"judged": trajectory.judged}),
        **({} if precision is None else {"citation_precision": precision}),
        "end": trajectory.end,
        "mode": request.mode,
        "version": request.version,
        "group": request.group,
        "tokens": len(trajectory.tokens),
        "sampled_tokens": int(trajectory.sampled.sum()),
        "given": [asdict(item) for item in trajectory.given],
        "turns": [asdict(turn) for turn in trajectory.turns],
        "steps": [asdict(step) for step in trajectory.steps],
    }


def as_text(row: dict[str, Any]) -> str:
    return "\n".join(_lines(row))


def turn_text(text: str, reply: str) -> str:
    return f"agent> {text}\n{indent(reply, ' ' * 7)}" if reply else f"agent> {text}"


def _lines(row: dict[str, Any]) -> Iterator[str]:
    yield f"Question: {row['question']}"
    scored = {step["turns"][-1]: step for step in row["steps"] if step["utility"] is not None}
    for index, turn in enumerate(row["turns"]):
        yield turn_text(turn["text"], turn["reply"])
        if step := scored.get(index):
            yield (
                "       ("
                + ", ".join(f"{k} {step[k]:.2f}" for k in ("novelty", "effectiveness", "utility"))
                + ")"
            )
    yield f"Gold: {' | '.join(row['golden_answers'])}. Ended: {row['end']}. Reward: {row['reward']:.2f}."
