"""The policy and the critic: any transformers model, run on packs and read at sampled positions only."""

from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from deepcontrol_core.settings import Settings
from learner.attention import packed_attention
from learner.losses import logprobs_and_entropy
from learner.packing import Pack
from learner.ranks import text_layers

PACKED = "deepcontrol_packed"
AttentionInterface.register(PACKED, packed_attention)

SOFTMAX_ROWS = 512  # float32 copies of the logits exist for only this many tokens at a time


def recomputing(model: Any, count: int) -> Any:
    """The same model, whose first `count` layers keep no activations."""
    if count and model.supports_gradient_checkpointing:
        # Newer transformers warn of the second name.
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable({"use_reentrant": False})
        for index, layer in enumerate(text_layers(model)):
            layer.gradient_checkpointing = index < count
            # That needs training mode, but dropout or a router's noise would make the policy differ from the
            # one that sampled. So the layer's parts stay out of that mode, and its own dropout is zero.
            layer.training = True
            for name, value in vars(layer).items():
                if "dropout" in name and isinstance(value, float):
                    setattr(layer, name, 0.0)
    return model


def wants_compiling(settings: Settings) -> bool:
    return settings.learner.compile and (settings.device, settings.dtype) == ("cuda", "bfloat16")


def compile_layers(network: nn.Module) -> None:
    """Fuses the work between matrix products. Layers of one kind share their code, for packs of any size."""
    torch._dynamo.config.recompile_limit = 64  # Each network needs a few versions, and all count together.
    for layer in text_layers(network):
        for part in layer.children():
            if all(parameter.dim() <= 2 for parameter in part.parameters()):  # Experts' shapes vary.
                part.compile(dynamic=True)
    if isinstance(network, Policy):
        network.softmax = torch.compile(logprobs_and_entropy, dynamic=True)


def trunk_of(model: Any) -> Any:
    """Returns the model without its head. Llama 4's text model names itself as its base."""
    return model.get_decoder() if model.base_model is model else model.base_model


def value_head(model: Any) -> nn.Linear:
    head = nn.Linear(model.config.get_text_config().hidden_size, 1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)  # or the first advantages would be noise
    return head


def _inputs(model: Any, pack: Pack) -> dict[str, Any]:
    if model.config._attn_implementation != PACKED:
        if len(pack.samples) > 1:
            raise ValueError(
                "A model with its own attention would let the episodes of a pack see each other."
            )
        return {"input_ids": pack.tokens, "use_cache": False}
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
        self._selects_logits = "logits_to_keep" in signature(model.forward).parameters
        self.softmax: Callable[..., tuple[Tensor, Tensor]] = logprobs_and_entropy

    def forward(self, pack: Pack, temperature: float) -> Output:
        wanted = {"logits_to_keep": pack.predictors} if self._selects_logits else {}
        result = self.model(**_inputs(self.model, pack), **wanted, output_hidden_states=self.head is not None)
        logits = result.logits[0] if wanted else result.logits[0, pack.predictors]
        chunks = [
            checkpoint(self.softmax, rows, targets, temperature, use_reentrant=False)
            for rows, targets in zip(
                logits.split(SOFTMAX_ROWS), pack.targets.split(SOFTMAX_ROWS), strict=True
            )
        ]
        logprobs, entropies = zip(*chunks, strict=True)
        values = _values(self.head, result.hidden_states[-1], pack) if self.head else torch.zeros(0)
        return Output(torch.cat(logprobs), torch.cat(entropies), values)


class Critic(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.trunk = trunk_of(model)
        self.head = value_head(model)

    def forward(self, pack: Pack) -> Tensor:
        return _values(self.head, self.trunk(**_inputs(self.trunk, pack)).last_hidden_state, pack)


def _values(head: nn.Module, hidden: Tensor, pack: Pack) -> Tensor:
    """The value of the state in which each sampled token was chosen: [S]."""
    return head(hidden[0, pack.predictors])[:, 0].float()
