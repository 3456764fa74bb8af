"""Episodes end to end in one row, with no padding, and the prompt that they share only once."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from deepcontrol_core.kernels import plain_attention, wants_plain_attention
from learner.samples import Sample

QUERY_BLOCK = 256
WORTH_SHARING = 8  # tokens; with none shared, attention needs no mask


def shared_length(samples: Sequence[Sample]) -> int:
    """Leading tokens that all have in common. Each keeps the token that predicts its first sampled one."""
    if len(samples) < 2:
        return 0
    limit = min(sample.positions[0] for sample in samples) - 1
    heads = np.stack([sample.tokens[:limit] for sample in samples])
    length = int(np.append((heads == heads[0]).all(axis=0), False).argmin())
    return length if length >= WORTH_SHARING else 0


class Pack:
    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        self.samples = samples
        self.device = device
        shared = shared_length(samples)
        # A rank with nothing to do still runs a pass, because the others need its shard of each layer.
        tokens = [samples[0].tokens[:shared] if samples else np.zeros(1)]
        positions, predictors, offset = [np.arange(len(tokens[0]))], [], 0
        for sample in samples:
            tokens.append(sample.tokens[shared:-1])  # the last token predicts nothing
            positions.append(np.arange(shared, len(sample.tokens) - 1))
            predictors.append(sample.positions - 1 + offset)
            offset += len(tokens[-1])
        self.lengths = [len(part) for part in tokens]  # the shared prompt's, then each episode's own
        self.tokens = self._join(tokens).long()[None]
        self.positions = self._join(positions).long()[None]
        self.predictors = self._join(predictors).long()  # [S]: where each sampled token is predicted
        self.targets = self.gather(lambda sample: sample.tokens[sample.positions]).long()

    def gather(self, values: Callable[[Sample], np.ndarray]) -> torch.Tensor:
        """One array for each sample, as one tensor [S]."""
        return self._join([values(sample) for sample in self.samples])

    def scatter(self, values: torch.Tensor) -> dict[Sample, np.ndarray]:
        """The inverse of `gather`."""
        ends = np.cumsum([len(sample.positions) for sample in self.samples], dtype=int)
        return dict(zip(self.samples, np.split(values.detach().cpu().numpy(), ends), strict=False))

    def _join(self, arrays: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays or [np.zeros(0, np.float32)])).to(self.device)


def plan_packs(samples: Sequence[Sample], pack_tokens: int, ranks: int = 1) -> list[list[Sample]]:
    """Packs of about equal size, as many for each rank. An episode over the limit gets its own."""
    shared = shared_length(samples)
    longest_first = sorted(samples, key=lambda sample: -len(sample.tokens))
    capacity = max(pack_tokens - shared, 1)
    tokens = sum(min(len(sample.tokens) - shared, capacity) for sample in samples)
    count = ranks * max(1, math.ceil(tokens / capacity / ranks))
    while True:
        packs: list[list[Sample]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for sample in longest_first:
            load, index = heapq.heappop(loads)
            packs[index].append(sample)
            heapq.heappush(loads, (load + len(sample.tokens) - shared, index))
        if all(load <= capacity or len(packs[index]) == 1 for load, index in loads):
            return packs
        count += ranks * math.ceil(count / ranks / 16)


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    lengths: list[int],
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Each episode of a pack attends to the shared prompt and to itself. Tensors are [1, heads, T, size]."""
    queries = query.to(value.dtype).split(lengths, dim=2)
    keys, values = (t.to(value.dtype).split(lengths, dim=2) for t in (key, value))
    outputs = []
    for index, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        if index and lengths[0]:
            k, v = torch.cat([keys[0], k], dim=2), torch.cat([values[0], v], dim=2)
        if not (is_plain := wants_plain_attention(q, k)):
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
        # With a mask, the CPU's kernel computes every pair. Blocks of queries spare it most of the future.
        end = k.shape[2] - q.shape[2]
        blocks = q.split(QUERY_BLOCK, dim=2) if (end or is_plain) and q.device.type == "cpu" else [q]
        for block in blocks if q.shape[2] else []:
            end += block.shape[2]
            seen = k[:, :, :end], v[:, :, :end]
            if is_plain:
                outputs.append(plain_attention(block, *seen, scaling, sliding_window))
            else:
                mask = _mask(block.shape[2], end, sliding_window, q.device)
                outputs.append(scaled_dot_product_attention(block, *seen, mask, scale=scaling))
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


def _mask(new: int, total: int, window: int | None, device: torch.device) -> torch.Tensor:
    """What the last `new` of `total` tokens may see."""
    if not window or total <= window:
        return causal_lower_right(new, total)
    everything = torch.ones(new, total, dtype=torch.bool, device=device)
    return everything.tril(total - new).triu(total - new - window + 1)
