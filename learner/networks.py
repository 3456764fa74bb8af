"""The policy and the critic: any transformers model, run on packs and read at sampled positions only."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from deepcontrol_core.settings import Settings
from learner.attention import packed_attention
from learner.losses import logprobs_and_entropy
from learner.packing import Pack
from learner.ranks import transformer_layers

AttentionInterface.register("deepcontrol_packed", packed_attention)

SOFTMAX_ROWS = 512  # float32 copies of the logits exist for only this many tokens at a time


def load_language_model(name: str, dtype: torch.dtype) -> Any:
    disable_progress_bar()
    # Newer transformers would otherwise download kernels from the hub, and run them.
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation="deepcontrol_packed", use_kernels=False
    )


def recomputing(model: Any, count: int) -> Any:
    """The same model, whose first `count` layers keep no activations."""
    if count:
        # Newer transformers warn of the second name.
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        for layer in transformer_layers(model)[count:]:
            layer.gradient_checkpointing = False
        # That needs training mode, but dropout would make the policy differ from the one that sampled.
        model.train()
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
    return model


def wants_compiling(settings: Settings) -> bool:
    return settings.learner.compile and (settings.device, settings.dtype) == ("cuda", "bfloat16")


def compile_layers(network: nn.Module) -> None:
    """Fuses the work between matrix products. Layers of one kind share their code, for packs of any size."""
    torch._dynamo.config.recompile_limit = 64  # Each network needs a few versions, and all count together.
    for layer in transformer_layers(network):
        for part in layer.children():
            if all(parameter.dim() <= 2 for parameter in part.parameters()):  # Experts' shapes vary.
                part.compile(dynamic=True)
    if isinstance(network, Policy):
        network.softmax = torch.compile(logprobs_and_entropy, dynamic=True)


def value_head(model: Any) -> nn.Linear:
    head = nn.Linear(model.config.hidden_size, 1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)  # or the first advantages would be noise
    return head


def _inputs(pack: Pack) -> dict[str, Any]:
    return {
        "input_ids": pack.tokens,
        "position_ids": pack.positions,
        "segments": pack.segments,
        "use_cache": False,
    }


class Output(NamedTuple):
    """For each sampled token of a pack, [S]."""

    logprobs: Tensor
    entropy: Tensor  # where it was sampled
    values: Tensor  # empty, unless the policy has a value head


class Policy(nn.Module):
    def __init__(self, model: Any, with_values: bool = False) -> None:
        super().__init__()
        self.model = model
        self.head = value_head(model) if with_values else None
        self.softmax: Callable[..., tuple[Tensor, Tensor]] = logprobs_and_entropy

    def forward(self, pack: Pack, temperature: float) -> Output:
        result = self.model(
            **_inputs(pack), logits_to_keep=pack.predictors, output_hidden_states=self.head is not None
        )
        chunks = [
            checkpoint(self.softmax, rows, targets, temperature, use_reentrant=False)
            for rows, targets in zip(
                result.logits[0].split(SOFTMAX_ROWS), pack.targets.split(SOFTMAX_ROWS), strict=True
            )
        ]
        logprobs, entropies = zip(*chunks, strict=True)
        values = _values(self.head, result.hidden_states[-1], pack) if self.head else torch.zeros(0)
        return Output(torch.cat(logprobs), torch.cat(entropies), values)


class Critic(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.trunk = model.base_model
        self.head = value_head(model)

    def forward(self, pack: Pack) -> Tensor:
        return _values(self.head, self.trunk(**_inputs(pack)).last_hidden_state, pack)


def _values(head: nn.Module, hidden: Tensor, pack: Pack) -> Tensor:
    """The value of the state in which each sampled token was chosen: [S]."""
    return head(hidden[0, pack.predictors])[:, 0].float()
