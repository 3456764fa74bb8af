"""A network with its optimiser."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from deepcontrol_core.settings import LearnerSettings
from learner.ranks import Ranks, assign, shaped_like, whole


class Trainable:
    def __init__(self, network: nn.Module, lr: float, settings: LearnerSettings, ranks: Ranks) -> None:
        self.network = ranks.place(network)
        self.ranks = ranks
        self.max_grad_norm = settings.max_grad_norm
        self.optimiser = torch.optim.AdamW(
            network.parameters(), lr, weight_decay=settings.weight_decay, fused=True
        )

    def backward(self, losses: Tensor, tokens: int) -> None:
        """`tokens` counts the whole mini-batch, so neither packing nor sharding changes the gradient."""
        (losses.sum() * self.ranks.count / tokens).backward()  # FSDP averages over ranks

    def update(self) -> float:
        """Steps, unless the gradient's norm, which it returns, is not finite. Every rank sees the same."""
        norm = whole(nn.utils.clip_grad_norm_(self.network.parameters(), self.max_grad_norm))
        if norm.isfinite():
            self.optimiser.step()
        self.optimiser.zero_grad()
        return float(norm)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, so that any number of ranks can restore them."""
        for name, parameter in self.network.named_parameters():
            for part, tensor in {"weight": parameter, **self.optimiser.state[parameter]}.items():
                yield f"{name}/{part}", whole(tensor)

    def restore(self, key: str, tensor: Tensor) -> None:
        name, part = key.split("/")
        parameter = self.network.get_parameter(name)
        if part == "weight":
            assign(parameter, tensor)
        elif part == "step":
            self.optimiser.state[parameter][part] = tensor.to(parameter.device, copy=True)
        else:
            self.optimiser.state[parameter][part] = shaped_like(parameter, tensor)
