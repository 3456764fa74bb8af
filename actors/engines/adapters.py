"""LoRA adapters in the transformers engine, so that a new version copies only the adapters."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from deepcontrol_core.kernels import with_low_rank


def attach_adapters(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> list[RemovableHandle]:
    """Attaches `NAME.down` and `NAME.up` to each linear layer `NAME`, and returns handles to detach them."""
    parts, handles = dict(tensors), []
    for name in sorted({name.rpartition(".")[0] for name in parts}):
        layer = model.get_submodule(name)
        down, up = (parts[f"{name}.{part}"].to(layer.get_parameter("weight")) for part in ("down", "up"))
        handles.append(layer.register_forward_hook(partial(_adapted, down, up)))
    return handles


def _adapted(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return with_low_rank(output, inputs[0].to_dense(), down, up)
