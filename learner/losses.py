"""The losses, token by token. The learner averages them over the mini-batch, as `learner.average` says."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from deepcontrol_core.settings import LearnerSettings


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of some whole episodes, end to end. Every tensor has the shape [S]."""

    logprobs: Tensor  # the policy's, with a gradient
    old_logprobs: Tensor  # the policy's before the step's first update
    entropy: Tensor  # with a gradient
    advantages: Tensor
    sequence: Tensor  # a label below S, which the tokens of one of `Sample.chains` share
    turn: Tensor  # a label below S, which the tokens of one turn share

    def mean_by(self, labels: Tensor, values: Tensor) -> Tensor:
        """Returns for each token the mean of `values` over the tokens that share its label."""
        means = torch.zeros_like(values).scatter_reduce(0, labels, values, "mean", include_self=False)
        return means[labels]


# A loss returns a value for each token, which may depend only on the tokens of the same episode.
type Loss = Callable[[Tokens, LearnerSettings], Tensor]


def ppo(tokens: Tokens, settings: LearnerSettings) -> Tensor:
    """PPO's loss, which clips each token's importance ratio."""
    return policy_loss(tokens.logprobs, tokens.old_logprobs, tokens.advantages, *clip_range(settings))


def gspo(tokens: Tokens, settings: LearnerSettings) -> Tensor:
    """GSPO's loss, which clips the geometric mean of a sequence's ratios.

    The gradient goes through each token's own log-probability, so advantages may differ within a sequence.
    """
    current = tokens.logprobs.detach()
    log_ratio = tokens.mean_by(tokens.sequence, current - tokens.old_logprobs)
    return policy_loss(tokens.logprobs, current - log_ratio, tokens.advantages, *clip_range(settings))


def cispo(tokens: Tokens, settings: LearnerSettings) -> Tensor:
    """CISPO's loss, which caps the ratio as a constant weight, so that no token loses its gradient."""
    ratio = (tokens.logprobs - tokens.old_logprobs).detach().exp()
    return -ratio.clamp(max=1 + clip_range(settings)[1]) * tokens.advantages * tokens.logprobs


LOSSES: dict[str, Loss] = {"ppo": ppo, "gspo": gspo, "cispo": cispo}


def clip_range(settings: LearnerSettings) -> tuple[float, float]:
    """Returns how far the ratio may fall below 1, and rise above it."""
    return settings.clip, settings.clip if settings.clip_high is None else settings.clip_high


def policy_loss(
    logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """PPO's clipped surrogate."""
    ratio = (logprobs - old).exp()
    clipped = ratio.clamp(1 - clip, 1 + (clip if clip_high is None else clip_high))
    return -torch.minimum(ratio * advantages, clipped * advantages)


def engine_weight(old: Tensor, engine: Tensor, cap: float) -> Tensor:
    """Corrects for tokens that came from the engine's arithmetic and not from the learner's."""
    return (old - engine).exp().clamp(max=cap).detach()


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old + (values - old).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def kl_divergence(logprobs: Tensor, reference: Tensor) -> Tensor:
    """The k3 estimate, r - log r - 1 with r = reference / policy. The cap keeps one rare token finite."""
    log_ratio = (reference - logprobs).clamp(max=20)
    return log_ratio.expm1() - log_ratio


def logprobs_and_entropy(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)
