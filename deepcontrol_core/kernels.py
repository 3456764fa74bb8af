"""Chooses the fastest matrix products that this processor has.

In float32 on AMD processors with AVX-512, oneDNN is twice as fast as torch's default, MKL.
torch hands a linear layer to oneDNN when its input has oneDNN's layout.
"""

import math
from functools import cache
from pathlib import Path
from typing import Any

# Below these, changing the layout costs more than it gains.
LEAST_WEIGHTS, LEAST_ROWS = 2**17, 4
PLAIN_ATTENTION_QUERIES, PLAIN_ATTENTION_KEYS = 64, 1536
PLAIN_LINEAR = "<class 'torch.nn.modules.linear.Linear'>"  # by name, as the core imports no torch


@cache
def _cpu_features() -> frozenset[str]:
    file = Path("/proc/cpuinfo")
    return frozenset(file.read_text().split() if file.exists() else ())


def cpu_has_bfloat16() -> bool:
    return not _cpu_features().isdisjoint({"avx512_bf16", "amx_bf16"})


def onednn_is_faster() -> bool:
    return {"AuthenticAMD", "avx512f"} <= _cpu_features()


def layers_that_gain(model: Any, device: object, dtype: object) -> list[Any]:
    """Of a torch module that will compute on this device, in this precision."""
    if not (str(device) == "cpu" and str(dtype).endswith("float32") and onednn_is_faster()):
        return []
    plain = (layer for layer in model.modules() if repr(type(layer)) == PLAIN_LINEAR)
    return [layer for layer in plain if layer.weight.numel() >= LEAST_WEIGHTS]


def has_enough_rows(inputs: Any) -> bool:
    return inputs.shape[:-1].numel() >= LEAST_ROWS


def wants_plain_attention(query: Any, keys: Any) -> bool:
    """In bfloat16 on a CPU, two matrix products are over twice as fast as torch's fused attention.

    They keep the attention weights for the backward pass, so long contexts still use the fused kernel. So
    does decoding, where oneDNN would compile a kernel for each new length.
    """
    is_bfloat16 = str(keys.dtype).endswith("bfloat16")
    fits = query.shape[-2] >= PLAIN_ATTENTION_QUERIES and keys.shape[-2] <= PLAIN_ATTENTION_KEYS
    return is_bfloat16 and keys.device.type == "cpu" and fits


def plain_attention(
    query: Any, keys: Any, values: Any, scale: float, window: int | None, sinks: Any = None
) -> Any:
    """Causal attention for the last tokens of a sequence. Tensors are [1, heads, tokens, size].

    `sinks` has a logit for each head, which takes its share of the softmax and has no value.
    """
    new, (heads, total, size) = query.shape[2], keys.shape[1:]
    # The query heads that share a key head become so many rows, which reads each key once.
    scores = (query * scale).reshape(heads, -1, size) @ keys[0].mT
    hidden = scores.new_full((new, total), -math.inf)
    bias = hidden.triu(total - new + 1) + (hidden.tril(total - new - window) if window else 0)
    scores = (scores.view(-1, new, total) + bias).view(scores.shape)
    output = (scores.softmax(-1) @ values[0]).view(*query.shape[:-1], -1)
    if sinks is None:
        return output
    share = (scores.float().logsumexp(-1).view(-1, new) - sinks[:, None]).sigmoid()
    return (output * share[..., None]).to(output.dtype)


def with_low_rank(output: Any, inputs: Any, down: Any, up: Any) -> Any:
    """Adds a LoRA adapter's product to a linear layer's output, in one pass over it."""
    return output.flatten(0, -2).addmm(inputs.flatten(0, -2) @ down.T, up.T).view(output.shape)


def speed_up_inference(model: Any) -> None:
    """Not for training: autograd would keep each activation in both layouts."""
    for layer in layers_that_gain(model, model.device, model.dtype):
        layer.register_forward_pre_hook(_into_layout)
        layer.register_forward_hook(lambda _, __, output: output.to_dense())


def _into_layout(layer: Any, inputs: tuple) -> Any:
    return inputs[0].to_mkldnn() if has_enough_rows(inputs[0]) else None
