"""The losses, token by token. The learner sums them and divides by the mini-batch's sampled tokens."""

import torch
from torch import Tensor


def policy_loss(logprobs: Tensor, old: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's clipped surrogate."""
    ratio = (logprobs - old).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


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
