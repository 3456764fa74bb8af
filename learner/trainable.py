"""A network with its optimiser."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from deepcontrol_core.settings import LearnerSettings
from learner.ranks import Ranks, assign, shaped_like, whole


class Trainable:
    def __init__(self, network: nn.Module, lr: float, settings: LearnerSettings, ranks: Ranks) -> None:
        self.network = ranks.place(network, settings)
        self.ranks = ranks
        self.max_grad_norm = settings.max_grad_norm
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        head = [p for name, p in self.parameters.items() if name.startswith("head.")]
        body = [p for name, p in self.parameters.items() if not name.startswith("head.")]
        groups: list[dict] = [{"params": body}, {"params": head, "lr": settings.critic_lr}]
        self.optimiser = torch.optim.AdamW(groups, lr, weight_decay=settings.weight_decay, fused=True)

    def set_learning_rates(self, body: float, head: float) -> None:
        for group, lr in zip(self.optimiser.param_groups, (body, head), strict=True):
            group["lr"] = lr

    def backward(self, losses: Tensor, tokens: int) -> None:
        """`tokens` counts the whole mini-batch, so neither packing nor sharding changes the gradient."""
        (losses.sum() * self.ranks.count / tokens).backward()  # the ranks' are averaged

    def update(self) -> float:
        """Steps, unless the gradient's norm, which it returns, is not finite. Every rank sees the same."""
        self.ranks.average(p.grad for p in self.parameters.values() if p.grad is not None)
        norm = whole(nn.utils.clip_grad_norm_(self.parameters.values(), self.max_grad_norm))
        if norm.isfinite():
            self.optimiser.step()
        self.optimiser.zero_grad()
        return float(norm)

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, so that any number of ranks can restore them."""
        for name, parameter in self.parameters.items():
            for part, tensor in {"weight": parameter, **self.optimiser.state[parameter]}.items():
                yield f"{name}/{part}", whole(tensor)

    def restore(self, key: str, tensor: Tensor) -> None:
        name, part = key.split("/")
        parameter = self.parameters[name]
        if part == "weight":
            assign(parameter, tensor)
        elif part == "step":
            self.optimiser.state[parameter][part] = tensor.to(parameter.device, copy=True)
        else:
            self.optimiser.state[parameter][part] = shaped_like(parameter, tensor)
