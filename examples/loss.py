"""A policy loss of your own: `learner.loss=examples.loss:clip_turns`"""

import torch

from deepcontrol_core.settings import LearnerSettings
from learner.losses import Tokens, clip_range


def clip_turns(tokens: Tokens, settings: LearnerSettings) -> torch.Tensor:
    """Clips one importance ratio for each turn, where PPO has one for each token."""
    ratio = tokens.mean_by(tokens.turn, tokens.logprobs - tokens.old_logprobs).exp()
    low, high = clip_range(settings)
    return -torch.minimum(ratio * tokens.advantages, ratio.clamp(1 - low, 1 + high) * tokens.advantages)
