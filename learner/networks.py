"""The policy and the critic: any transformers model, run on packs and read at sampled positions only."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM

from deepcontrol_core.architectures import require_supported
from learner.losses import logprobs_and_entropy
from learner.packing import Pack, packed_attention

AttentionInterface.register("deepcontrol_packed", packed_attention)

SOFTMAX_ROWS = 512  # float32 copies of the logits exist for only this many tokens at a time


def load_language_model(name: str, dtype: torch.dtype, recompute: bool = False) -> Any:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="deepcontrol_packed")
    require_supported(model.config)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    # Recomputation needs training mode, but dropout would make the policy differ from the one that sampled.
    model.train(recompute)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def _inputs(pack: Pack) -> dict[str, Any]:
    return {
        "input_ids": pack.tokens,
        "position_ids": pack.positions,
        "lengths": pack.lengths,
        "use_cache": False,
    }


class Policy(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
        """Each sampled token's log-probability, and the entropy where it was sampled: [S] and [S]."""
        logits = self.model(**_inputs(pack), logits_to_keep=pack.predictors).logits[0]
        chunks = [
            checkpoint(logprobs_and_entropy, rows, targets, temperature, use_reentrant=False)
            for rows, targets in zip(
                logits.split(SOFTMAX_ROWS), pack.targets.split(SOFTMAX_ROWS), strict=True
            )
        ]
        logprobs, entropies = zip(*chunks, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)


class Critic(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.trunk = model.base_model
        self.head = nn.Linear(model.config.hidden_size, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # or the first advantages would be noise

    def forward(self, pack: Pack) -> Tensor:
        """The value of the state in which each sampled token was chosen: [S]."""
        hidden = self.trunk(**_inputs(pack)).last_hidden_state[0, pack.predictors]
        return self.head(hidden)[:, 0].float()
