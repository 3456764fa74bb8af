"""How much memory a learner rank needs, worked out from the model's config alone."""

from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deepcontrol_core.settings import Settings

SAMPLED_SHARE = 0.25  # of a pack's tokens; about an eighth is usual


@dataclass(frozen=True)
class Memory:
    state: float  # bytes of weights, gradients and optimiser moments
    activations: float  # bytes, for the largest pack
    checkpoint: float  # bytes on disk, for all ranks together

    @property
    def total(self) -> float:
        return self.state + self.activations


def estimate_memory(settings: Settings, ranks: int) -> Memory:
    s, config = settings.learner, AutoConfig.from_pretrained(settings.model)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    width = 4 if settings.dtype == "float32" else 2
    # Each network keeps a weight and two moments; they take turns to hold gradients.
    networks = 2 if s.algorithm == "ppo" else 1
    state = parameters * (12 * networks + 4 + (width if s.kl else 0)) / ranks
    hidden = config.hidden_size
    if width == 2 or ranks > 1:  # the compute copy: all of it, or under FSDP the embeddings and the head
        state += width * (parameters if ranks == 1 else 2 * config.vocab_size * hidden)
    layer = 16 * hidden + width * (8 * hidden + 4 * getattr(config, "intermediate_size", 4 * hidden))
    layers = config.num_hidden_layers
    token = 2 * layer + 4 * hidden * layers if s.recompute else layer * layers
    token += SAMPLED_SHARE * 3 * width * config.vocab_size
    return Memory(
        state, token * max(s.pack_tokens, settings.protocol.episode_tokens), 12 * networks * parameters
    )
