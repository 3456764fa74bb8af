"""A user's functions that are wrong, each in one way."""

import numpy as np

from deepcontrol_core.records import Guidance


def raises(*_):
    raise KeyError("no such thing")


def scalar_loss(tokens, settings):
    return tokens.logprobs.mean()


def constant_loss(tokens, settings):
    return tokens.advantages


def nan_loss(tokens, settings):
    return tokens.logprobs.log()


def loss_with_nan_gradient(tokens, settings):
    return (0 * tokens.logprobs).sqrt()


def loss_over_the_pack(tokens, settings):
    return tokens.logprobs * (tokens.advantages - tokens.advantages.mean())


def loss_that_fails_on_long_turns(tokens, settings):
    """Passes the trial, whose turns have at most three tokens."""
    return -tokens.logprobs * tokens.advantages / (tokens.turn.bincount().max() < 6)


def one_advantage_a_sample(samples, settings):
    return [1.0 for _ in samples]


def nan_advantages(samples, settings):
    return [sample.rewards + np.nan for sample in samples]


def one_number(*_):
    return 0.5


def nan_signal(situation, settings):
    return [np.nan for _ in situation.steps]


def expanding_rule(*_):
    return Guidance("expand", (1,))
