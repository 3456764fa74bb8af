"""Where the learner computes: one process, or several that shard every network with FSDP2."""

from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

Network = TypeVar("Network", bound=nn.Module)


class Ranks:
    """With more than one, `torch.distributed` must be set up, and every rank must make the same calls."""

    def __init__(self, device: str = "cpu", dtype: str = "float32") -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def place(self, network: Network) -> Network:
        if self.count == 1:
            return network.to(self.device)
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from transformers.modeling_layers import GradientCheckpointingLayer

        mesh = dist.init_device_mesh(self.device.type, (self.count,))
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in [*layers, network]:
            fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
        return network

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def total(self, values: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return values
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor)
        return tensor.cpu().numpy()


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shaped_like(target: Tensor, value: Tensor) -> Tensor:
    """A copy of a whole tensor, on the device of `target` and sharded as it is."""
    value = value.to(target.device, target.dtype, copy=True)
    if isinstance(target, DTensor):
        return distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return value


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    parameter.copy_(shaped_like(parameter, value))
