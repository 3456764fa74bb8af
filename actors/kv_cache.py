"""Keys and values for the transformers engine: one buffer a sequence, and a prefix cache of finished ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention


class Context:
    """The keys and values of the tokens that one sequence has read."""

    def __init__(self, buffer: torch.Tensor, length: int = 0) -> None:
        self.buffer = buffer  # [layers, 2, 1, key heads, capacity, head size]
        self.layers = [tuple(layer) for layer in buffer]
        self.length = length

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int,
    ) -> torch.Tensor:
        """Stores the new keys and values, and attends to all so far. Each tensor is [1, heads, new, size]."""
        keys, values = self.layers[layer]
        start, end = self.length, self.length + query.shape[2]
        keys[:, :, start:end], values[:, :, start:end] = key, value
        first = max(0, start + 1 - window) if window else 0
        keys, values = keys[:, :, first:end], values[:, :, first:end]
        if end - start == 1:
            # The heads that share a key head act as so many queries, which reads each key once.
            grouped = query.reshape(1, keys.shape[1], -1, query.shape[3])
            return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(query.shape)
        behind = torch.arange(start, end, device=key.device)[:, None] - torch.arange(
            first, end, device=key.device
        )
        mask = (behind >= 0) & (behind < (window or end))
        return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)


def cached_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    contexts: list[Context],
    counts: list[int],
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for a row that holds the next `counts[i]` tokens of each `contexts[i]`, end to end."""
    pieces = zip(contexts, *(tensor.split(counts, dim=2) for tensor in (query, key, value)), strict=True)
    outputs = [c.attend(module.layer_idx, q, k, v, scaling, sliding_window or 0) for c, q, k, v in pieces]
    return torch.cat(outputs, dim=2).transpose(1, 2), None


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class PrefixCache:
    """Finished sequences, least recently used first, within a budget of bytes."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.entries: list[tuple[np.ndarray, torch.Tensor]] = []

    def longest(self, tokens: np.ndarray) -> torch.Tensor | None:
        """The keys and values of as much of `tokens` as any entry starts with."""
        if not self.entries:
            return None
        lengths = [common_length(tokens, known) for known, _ in self.entries]
        best = int(np.argmax(lengths))
        self.entries.append(self.entries.pop(best))
        return self.entries[-1][1][..., : lengths[best], :]

    def add(self, tokens: Sequence[int], context: Context) -> None:
        new = np.array(tokens[: context.length])
        self.entries = [entry for entry in self.entries if common_length(new, entry[0]) < len(entry[0])]
        self.entries.append((new, context.buffer))
        excess = sum(buffer.nbytes for _, buffer in self.entries) - self.budget
        while excess > 0:
            excess -= self.entries.pop(0)[1].nbytes
