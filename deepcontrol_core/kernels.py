"""Float32 products on AMD processors with AVX-512, where oneDNN is twice as fast as torch's default, MKL.

torch hands a linear layer to oneDNN when its input has oneDNN's layout.
"""

from functools import cache
from pathlib import Path
from typing import Any

# Below these, changing the layout costs more than it gains.
LEAST_WEIGHTS, LEAST_ROWS = 2**17, 4
PLAIN_LINEAR = "<class 'torch.nn.modules.linear.Linear'>"  # by name, as the core imports no torch


@cache
def onednn_is_faster() -> bool:
    file = Path("/proc/cpuinfo")
    return file.exists() and {"AuthenticAMD", "avx512f"} <= set(file.read_text().split())


def layers_that_gain(model: Any, device: object, dtype: object) -> list[Any]:
    """Of a torch module that will compute on this device, in this precision."""
    if not (str(device) == "cpu" and str(dtype).endswith("float32") and onednn_is_faster()):
        return []
    plain = (layer for layer in model.modules() if repr(type(layer)) == PLAIN_LINEAR)
    return [layer for layer in plain if layer.weight.numel() >= LEAST_WEIGHTS]


def has_enough_rows(inputs: Any) -> bool:
    return inputs.shape[:-1].numel() >= LEAST_ROWS


def speed_up_inference(model: Any) -> None:
    """Not for training: autograd would keep each activation in both layouts."""
    for layer in layers_that_gain(model, model.device, model.dtype):
        layer.register_forward_pre_hook(_into_layout)
        layer.register_forward_hook(lambda _, __, output: output.to_dense())


def _into_layout(layer: Any, inputs: tuple) -> Any:
    return inputs[0].to_mkldnn() if has_enough_rows(inputs[0]) else None
