"""Attention inside a pack, where each episode sees the shared prompt and itself."""

from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from deepcontrol_core.kernels import plain_attention, wants_plain_attention

QUERY_BLOCK = 256
LARGEST_FLASH_HEAD = 256
# torch 2.11 groups query heads without being asked to.
GROUPED = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


class Segments:
    """The parts of a packed row: the shared prompt, which may be empty, and then each episode's own."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        prompt, *own = np.split(np.arange(sum(lengths)), np.cumsum(lengths[:-1], dtype=int))
        keys = [rows for rows in [prompt, *(np.concatenate([prompt, rows]) for rows in own)] if len(rows)]
        self.key_rows = torch.from_numpy(np.concatenate(keys)).to(device)  # what each part sees, end to end
        self.query_starts, self.key_starts = (
            torch.tensor([0, *np.cumsum(sizes)], dtype=torch.int32, device=device)
            for sizes in ([length for length in lengths if length], list(map(len, keys)))
        )
        self.longest = max(*map(len, keys), 2)  # torch.compile would treat 1 as a case of its own


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    segments: Segments,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, T, size] and returns [1, T, heads, size]. `s_aux` holds any attention sinks."""
    if s_aux is None and _has_flash_kernel(value):
        return in_one_call(query, key, value, segments, scaling, sliding_window), None
    return part_by_part(query, key, value, segments, scaling, sliding_window, s_aux), None


def _has_flash_kernel(value: Tensor) -> bool:
    size = value.shape[-1]
    return value.is_cuda and value.dtype == torch.bfloat16 and size % 8 == 0 and size <= LARGEST_FLASH_HEAD


def in_one_call(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float, window: int | None
) -> Tensor:
    """FlashAttention aligns a part's last query with its last key, so the prompt's keys can go in front."""
    # The prompt's gradient is a sum over all episodes, which needs float32.
    keys, values = (
        tensor[0].transpose(0, 1).float().index_select(0, segments.key_rows).to(value.dtype)
        for tensor in (key, value)
    )
    output: Any = varlen_attn(
        query[0].transpose(0, 1).to(value.dtype).contiguous(),
        keys,
        values,
        segments.query_starts,
        segments.key_starts,
        segments.longest,
        segments.longest,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        **GROUPED,  # type: ignore[arg-type]
    )
    return output[None]


def part_by_part(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    sinks: Tensor | None = None,
) -> Tensor:
    lengths, outputs = segments.lengths, []
    queries, keys, values = (t.to(value.dtype).split(lengths, dim=2) for t in (query, key, value))
    for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        if index and lengths[0]:
            k, v = torch.cat([keys[0], k], dim=2), torch.cat([values[0], v], dim=2)
        if not (is_plain := sinks is not None or wants_plain_attention(q, k)):
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
        # With a mask, the CPU's kernel computes every pair. Blocks of queries spare it most of the future.
        end = k.shape[2] - q.shape[2]
        blocks = q.split(QUERY_BLOCK, dim=2) if is_plain or (end and q.device.type == "cpu") else [q]
        for block in blocks if q.shape[2] else []:
            end += block.shape[2]
            first = max(end - block.shape[2] - window + 1, 0) if window else 0
            seen = k[:, :, first:end], v[:, :, first:end]
            if sinks is not None:  # No fused kernel has sinks. Recomputing keeps the memory linear.
                outputs.append(
                    checkpoint(plain_attention, block, *seen, scale, window, sinks, use_reentrant=False)
                )
            elif is_plain:
                outputs.append(plain_attention(block, *seen, scale, window))
            else:
                mask = _mask(block.shape[2], end - first, window, q.device)
                outputs.append(scaled_dot_product_attention(block, *seen, mask, scale=scale))
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous()


def _mask(new: int, total: int, window: int | None, device: torch.device) -> Tensor:
    """What the last `new` of `total` tokens may see."""
    if not window or total <= window:
        return causal_lower_right(new, total)
    everything = torch.ones(new, total, dtype=torch.bool, device=device)
    return everything.tril(total - new).triu(total - new - window + 1)
