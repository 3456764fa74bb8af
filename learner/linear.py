"""Linear layers that train through oneDNN, where `deepcontrol_core.kernels` says that they gain."""

from typing import Any

import torch
from torch import Tensor, nn

from deepcontrol_core.kernels import has_enough_rows, layers_that_gain


def speed_up_training(network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for layer in layers_that_gain(network, device, dtype):
        layer.__class__ = OneDnnLinear


class OneDnnLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if not has_enough_rows(inputs):
            return super().forward(inputs)
        return _Product.apply(inputs, self.weight, self.bias)


class _Product(torch.autograd.Function):
    """Keeps what a plain layer keeps for the backward pass, so the memory plan holds."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return nn.functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed = context.saved_tensors, context.needs_input_grad
        of_inputs = of_weight = of_bias = None
        laid_out, shape = gradient.to_mkldnn(), (*gradient.shape[:-1], weight.shape[1])
        if needed[0]:
            of_inputs = torch.ops.aten.mkldnn_linear_backward_input(shape, laid_out, weight).to_dense()
        if needed[1]:
            of_weight, _ = torch.mkldnn_linear_backward_weights(laid_out, inputs.to_mkldnn(), weight, False)
        if needed[2]:
            of_bias = gradient.flatten(0, -2).sum(0)
        return of_inputs, of_weight, of_bias
