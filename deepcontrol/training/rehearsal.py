"""Tries the signal, the rules, the estimator and the loss on made-up episodes, before the cluster starts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from controller import rules, signals
from deepcontrol_core.control import Situation
from deepcontrol_core.errors import ExtensionError, UserError
from deepcontrol_core.records import Question, Request, SearchStep, Shown, Trajectory, Turn
from deepcontrol_core.settings import ControlSettings, LearnerSettings, Settings
from learner.advantages import estimate
from learner.losses import Tokens
from learner.samples import Sample
from learner.surrogate import Surrogate, labels

QUESTION = Question("0", "Where was Ada Quill born?", ("Tolvik",))
PASSAGE = Shown("0", "Ada Quill", "Ada Quill was born in Tolvik.", corpus_id="0")


def rehearse(settings: Settings) -> None:
    """Refuses a function that cannot be loaded, raises, or returns the wrong thing."""
    size = max(settings.train.samples, 2)
    episodes = [_episode(1 + index % 2, index % 3 / 2, index // size) for index in range(2 * size)]
    samples = [Sample.of(episode) for episode in episodes]
    if settings.learner.algorithm == "ppo":
        for sample in samples:
            sample.values = np.linspace(0.1, 0.6, len(sample.rewards), dtype=np.float32)
    try:
        _try_control(episodes[1], settings.control)
        estimate(samples, settings.learner)
        _try_loss(samples[:2], settings.learner)
    except ExtensionError as error:
        raise UserError(f"{error} This was a trial on made-up episodes; see docs/extending.md.") from None


def _try_control(episode: Trajectory, settings: ControlSettings) -> None:
    for count in range(1, len(episode.turns)):
        turns = [*episode.turns[:count], replace(episode.turns[count], reply="", shown=[])]
        situation = Situation(turns[-1].action, episode.steps[:count], 4, 0, QUESTION, turns)
        values = signals.measure(situation, settings)
        for name in settings.rules:
            rules.ask(name, situation, values, settings)


def _try_loss(samples: Sequence[Sample], settings: LearnerSettings) -> None:
    surrogate = Surrogate(settings)

    def gradient(packed: Sequence[Sample]) -> torch.Tensor:
        positions = torch.from_numpy(np.concatenate([sample.positions for sample in packed])).float()
        logprobs, entropy = (-positions / 8).requires_grad_(), (positions / 9).requires_grad_()
        old, advantages = logprobs.detach() + positions.sin() / 20, positions.cos()
        tokens = Tokens(logprobs, old, entropy, advantages, *labels(packed, positions.device))
        loss = surrogate.checked(tokens).sum()
        try:
            return torch.stack(torch.autograd.grad(loss, [logprobs, entropy], materialize_grads=True), 1)
        except RuntimeError as error:
            raise surrogate.loss.error(f"cannot be differentiated ({error}).") from None

    together, apart = gradient(samples), torch.cat([gradient([sample]) for sample in samples])
    if not together.isfinite().all():
        raise surrogate.loss.error("has a gradient of NaN or infinity.")
    if not torch.allclose(together, apart, rtol=1e-3, atol=1e-5):
        raise surrogate.loss.error(
            "mixes the tokens of different episodes, so its gradient would depend on packing. "
            "Use tokens.mean_by, and compare episodes in learner.advantage."
        )


def _episode(searches: int, reward: float, group: int) -> Trajectory:
    turns = [
        Turn(
            8 * i + 4, 8 * i + 7, "<search>Ada</search>", "search", "Ada", reply=PASSAGE.text, shown=[PASSAGE]
        )
        for i in range(searches)
    ]
    start = 8 * searches + 4
    turns.append(Turn(start, start + 2, "<answer>Tolvik</answer>", "answer", "Tolvik", reward=reward))
    steps = [SearchStep("Ada", [i], ["0"], ["0"], 1.0 - i, 2.0, -1.5, 0.6, 0.7) for i in range(searches)]
    sampled = np.zeros(turns[-1].end, bool)
    for turn in turns:
        sampled[turn.start : turn.end] = True
    tokens, logprobs = np.arange(len(sampled), dtype=np.int32), -sampled.astype(np.float32)
    return Trajectory(
        Request(QUESTION, group=group), tokens, sampled, logprobs, turns, steps, "answered", reward
    )
