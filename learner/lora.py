"""LoRA. The policy, the critic and the reference are separate modules over one copy of the base weights."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepcontrol_core.errors import TrainingError
from deepcontrol_core.kernels import with_low_rank
from deepcontrol_models.loading import text_tower

ALPHA = 32  # held fixed, so that one learning rate suits every rank
ADAPTER = "default"


def with_adapter(base: Any, rank: int) -> Any:
    """A model that shares the frozen weights of `base`, and has a float32 adapter of its own."""
    from peft import LoraConfig, inject_adapter_in_model  # takes seconds, which other runs are spared

    model = copy.deepcopy(base, {id(parameter): parameter for parameter in base.parameters()})
    config = LoraConfig(
        r=rank, lora_alpha=ALPHA, target_modules="all-linear", exclude_modules=_left_out(model)
    )
    inject_adapter_in_model(config, model)
    for _, layer in _layers(model):
        layer.lora_A.float()
        layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # autocast does it, without a float32 copy of each input
        if isinstance(layer.base_layer, nn.Linear):
            layer.forward = partial(_forward, layer)
    reset(model)
    return model


def _left_out(model: Any) -> list[str]:
    """Returns the names of the modules that get no adapter."""
    text, names = set(text_tower(model).modules()), []
    for name, module in model.named_modules():
        kind = type(module).__name__
        # Other towers never run, and a router that is a linear layer returns more than its product.
        if name and (module not in text or (isinstance(module, nn.Linear) and kind.endswith("Router"))):
            names.append(name)
        if hasattr(module, "A_log") and hasattr(module, "D"):  # Mamba's kernels read this weight directly.
            names.append(f"{name}.out_proj")
    return names


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    """Computes what PEFT's layer does, with two passes fewer over the output."""
    return with_low_rank(layer.base_layer(inputs), inputs, *_factors(layer))


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight * layer.scaling[ADAPTER]


@torch.no_grad()
def reset(model: nn.Module) -> None:
    """Back to an adapter that changes nothing, and the same one on every rank."""
    generator = torch.Generator().manual_seed(0)
    for _, layer in _layers(model):
        down, bound = layer.lora_A[ADAPTER].weight, layer.in_features**-0.5
        down.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
        layer.lora_B[ADAPTER].weight.zero_()


def merged(base: nn.Module, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The weights of a plain model that computes what `model` does, one at a time."""
    # The adapters of experts wrap one parameter each, and several of them nest around one module.
    layers = {
        f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in _layers(model)
    }
    if lost := layers.keys() - dict(base.named_parameters()).keys():
        raise TrainingError(
            f"The adapter of {min(lost)} has no weight to be merged into. Set learner.lora=0."
        )
    for name, weight in base.named_parameters():
        yield name, _sum(weight, layers[name].get_delta_weight(ADAPTER)) if name in layers else weight


def is_plain(model: nn.Module) -> bool:
    return all(isinstance(layer.base_layer, nn.Linear) for _, layer in _layers(model))


def adapters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields each layer's two factors, whose product is the change to its weight."""
    for name, layer in _layers(model):
        for part, factor in zip(("down", "up"), _factors(layer), strict=True):
            yield f"{name}.{part}", factor.detach()


def _sum(weight: Tensor, change: Tensor) -> Tensor:
    """In bfloat16, rounding to the nearest would erase every small change. Rounding at random, the same way
    each time, keeps it on average."""
    exact = weight + change
    if weight.dtype != torch.bfloat16:
        return exact
    generator = torch.Generator(exact.device).manual_seed(0)
    noise = torch.randint(1 << 16, exact.shape, generator=generator, dtype=torch.int32, device=exact.device)
    return ((exact.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32).bfloat16()


def _layers(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if hasattr(module, "lora_A")]
