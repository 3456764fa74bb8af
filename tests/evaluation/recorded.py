"""Runs whose every episode is known, written without training."""

from statistics import fmean

import numpy as np

from deepcontrol.runs.folder import RunFolder
from deepcontrol.runs.validations import Validations
from deepcontrol_core.config import load_settings
from deepcontrol_core.records import Guidance, Question, Request, SearchStep, Trajectory, Turn


def make_run(path, *overrides, model_step=None):
    run = RunFolder(path)
    with run.claim(load_settings(None, overrides)):
        run.note_model(model_step)
    return run


def episode(question, right=True, mode="autonomous", turns=None):
    """Returns an episode that answers at once, unless `turns` are given."""
    turns = turns or [Turn(10, 13, "yew" if right else "elm", "answer", "yew" if right else "elm")]
    steps = [
        SearchStep(turn.argument, [n], [], [], 0.5, 0.0, 0.0, 0.25, 0.75)
        for n, turn in enumerate(turns)
        if turn.action == "search" and not turn.overruled
    ]
    sampled = np.array([any(turn.start <= n < turn.end for turn in turns) for n in range(turns[-1].end)])
    request, zeros = Request(Question("", question, ("yew",), "trees"), mode), np.zeros(len(sampled))
    return Trajectory(request, zeros, sampled, zeros, turns, steps, "answered", reward=float(right))


def steered(question):
    """Returns an episode with an ignored hint, an overruled answer and an overruled search."""
    turns = [
        Turn(10, 15, "find it", "search", "it", reply="Expand 1.", guidance=Guidance("expand", (1,))),
        Turn(20, 27, "elm", "answer", "elm", reply="Go on.", guidance=Guidance("continue"), complied=False),
        Turn(30, 34, "more", "search", "more", reply="Stop.", guidance=Guidance("stop"), complied=True),
        Turn(40, 43, "yew", "answer", "yew", complied=True),
    ]
    return episode(question, mode="controlled", turns=turns)


def log_step(run, step, episodes, **metrics):
    """Logs a step as the first release did, with no scores of the unguided episodes."""
    score = fmean(each.reward for each in episodes)
    controlled = sum(each.request.mode == "controlled" for each in episodes)
    counts = {"episodes": len(episodes), "controlled": controlled, "control_probability": 0.9}
    run.log({"step": step, "seconds": 1, "reward": score, "em": score} | counts | metrics, episodes)


def validate(run, stage, right, count=30):
    Validations(run.path).write(
        stage, [episode(f"Which tree is number {n}?", n < right) for n in range(count)]
    )
