"""Where the learner computes: one process, or several that shard every network with FSDP2."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from deepcontrol_core.settings import LearnerSettings
from deepcontrol_models.loading import text_tower
from learner.linear import speed_up_training


class Ranks:
    """Sharding and offload need `torch.distributed` set up. Every rank must make the same calls."""

    def __init__(self, device: str = "cpu", dtype: str = "float32") -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def place[Network: nn.Module](self, network: Network, settings: LearnerSettings) -> Network:
        """LoRA's networks share their base, which FSDP cannot shard, so each rank has all of it."""
        speed_up_training(network, self.device, self.dtype)
        if settings.lora or (self.count == 1 and not settings.offload):
            return _with_master_weights(network.to(self.device))
        from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

        mesh = dist.init_device_mesh(self.device.type, (self.count,))
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(self.device.type == "cuda") if settings.offload else OffloadPolicy()
        for module in [*transformer_layers(network), network]:
            fully_shard(
                _with_master_weights(module),
                mesh=mesh,
                mp_policy=precision,
                offload_policy=offload,
                reshard_after_forward=True,
            )
        return network

    def average(self, gradients: Iterable[Tensor]) -> None:
        """In place, for those that FSDP has not averaged already."""
        for gradient in gradients if self.count > 1 else ():
            if not isinstance(gradient, DTensor):
                dist.all_reduce(gradient.div_(self.count))

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def total(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(values, dist.ReduceOp.SUM)

    def least(self, value: float) -> float:
        return float(self._reduce(np.array(value), dist.ReduceOp.MIN))

    def _reduce(self, values: np.ndarray, operation: Any) -> np.ndarray:
        if self.count == 1:
            return values
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.cpu().numpy()


def _with_master_weights[Network: nn.Module](network: Network) -> Network:
    """Turns the trained weights to float32, in place."""
    for parameter in network.parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            parameter.data = parameter.data.float()
    return network


def transformer_layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]


def text_layers(network: nn.Module) -> list[Any]:
    """Returns the layers that run, which leaves out those of a vision or audio tower."""
    model = next(module for module in network.modules() if isinstance(module, PreTrainedModel))
    return transformer_layers(text_tower(model))


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shaped_like(target: Tensor, value: Tensor) -> Tensor:
    """A copy of a whole tensor, on the device of `target` and sharded as it is."""
    value = value.to(target.device, target.dtype, copy=True)
    if isinstance(target, DTensor):
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    return value.to(target.device)  # an offloaded shard is not on its mesh's device


@torch.no_grad()
def assign(parameter: Tensor, value: Tensor) -> None:
    parameter.copy_(shaped_like(parameter, value))
