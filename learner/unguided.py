"""A controlled episode, retold as if the agent had done the same things unprompted.

Trained in its own context, a guided action teaches the policy to obey, which is no use once control is gone.
"""

from dataclasses import replace

import numpy as np

from deepcontrol_core.records import Trajectory, Turn


def without_guidance(trajectory: Trajectory) -> Trajectory:
    """Leaves out the control messages, and the turns that they overruled."""
    turns = trajectory.turns
    tokens: list[int] = trajectory.tokens[: turns[0].start].tolist()
    kept: list[Turn] = []
    sampled: list[int] = []  # where each sampled token was
    for index, turn in enumerate(turns):
        if turn.overruled:
            continue
        kept.append(replace(turn, start=len(tokens), end=len(tokens) + turn.end - turn.start, guidance=None))
        sampled += range(turn.start, turn.end)
        reply = trajectory.tokens[turn.end : turns[index + 1].start if turn is not turns[-1] else None]
        tokens += trajectory.tokens[turn.start : turn.end].tolist()
        tokens += trajectory.plain_replies.get(index, reply.tolist())
    mask, logprobs = np.zeros(len(tokens), bool), np.zeros(len(tokens), np.float32)
    for turn in kept:
        mask[turn.start : turn.end] = True
    logprobs[mask] = trajectory.logprobs[sampled]
    places = np.cumsum([not turn.overruled for turn in turns]) - 1
    steps = [replace(step, turns=places[step.turns].tolist()) for step in trajectory.steps]
    return replace(
        trajectory,
        tokens=np.array(tokens, np.int32),
        sampled=mask,
        logprobs=logprobs,
        turns=kept,
        steps=steps,
    )
