"""Keys and values for the transformers engine: one buffer a sequence, and a prefix cache of them."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from deepcontrol_core.kernels import plain_attention, wants_plain_attention

CACHED = "deepcontrol_cached"  # the name under which transformers knows `cached_attention`
Tokens = str  # a character for each token id: strings slice, hash and compare at the speed of memory


def as_tokens(ids: Sequence[int]) -> Tokens:
    return "".join(map(chr, ids))


def empty_buffer(model: Any, capacity: int) -> torch.Tensor:
    """Returns room for the keys and values of one sequence. Every layer gets as much as the widest needs."""
    config = model.config.get_text_config()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    heads = max(getattr(each, "num_key_value_heads", each.num_attention_heads) for each in layers)
    size = max(
        getattr(each, "head_dim", 0) or each.hidden_size // each.num_attention_heads for each in layers
    )
    shape = (config.num_hidden_layers, 2, 1, heads, capacity, size)
    return torch.empty(shape, dtype=model.dtype, device=model.device)


class Context:
    """The keys and values of the tokens that one sequence has read."""

    def __init__(self, buffer: torch.Tensor, length: int = 0) -> None:
        self.buffer = buffer  # [layers, 2, 1, key heads, capacity, head size]
        self.length = length

    def attend(
        self, layer: int, query: torch.Tensor, new: torch.Tensor, scale: float, window: int, sinks: Any
    ) -> torch.Tensor:
        """Stores the `new` keys and values, and attends to all so far. Each is [1, heads, T, size]."""
        start, end = self.length, self.length + query.shape[2]
        heads, size = new.shape[2], new.shape[4]
        self.buffer[layer, :, :, :heads, start:end, :size] = new
        first = max(0, start + 1 - window) if window else 0
        keys, values = self.buffer[layer, :, :, :heads, first:end, :size].unbind()
        if sinks is not None or wants_plain_attention(query, keys):
            return plain_attention(query, keys, values, scale, window, sinks)
        if end - start == 1:
            # The heads that share a key head act as so many queries, which reads each key once.
            grouped = query.reshape(1, keys.shape[1], -1, query.shape[3])
            return scaled_dot_product_attention(grouped, keys, values, scale=scale).reshape(query.shape)
        mask = torch.ones(end - start, end - first, dtype=torch.bool, device=query.device).tril_(
            start - first
        )
        if window:
            mask.triu_(start - first - window + 1)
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
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Attention for a row that holds the next `counts[i]` tokens of each `contexts[i]`, end to end."""
    pieces = zip(
        contexts, *(t.split(counts, dim=-2) for t in (query, torch.stack([key, value]))), strict=True
    )
    outputs = [
        c.attend(module.layer_idx, q, new, scaling, sliding_window or 0, s_aux) for c, q, new in pieces
    ]
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


AttentionInterface.register(CACHED, cached_attention)


def common_length(first: Tokens, second: Tokens) -> int:
    return bisect_left(
        range(min(len(first), len(second))), True, key=lambda last: first[: last + 1] != second[: last + 1]
    )


class PrefixCache:
    """Sequences that have been read, within a budget of bytes. None is a prefix of another."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.size = 0
        self.buffers: dict[Tokens, torch.Tensor] = {}  # least recently used first
        self.order: list[Tokens] = []  # sorted, so that a sequence's closest match is next to its place

    def longest(self, tokens: Tokens) -> torch.Tensor | None:
        """The keys and values of as much of `tokens` as any entry starts with."""
        if not self.order:
            return None
        length, best = self._closest(tokens)
        self.buffers[best] = self.buffers.pop(best)
        return self.buffers[best][..., :length, :]

    def add(self, tokens: Sequence[int], context: Context) -> None:
        new = as_tokens(tokens[: context.length])
        if self.order:
            length, closest = self._closest(new)
            if length == len(new):
                return
            if length == len(closest):
                self._remove(closest)
        insort(self.order, new)
        self.buffers[new] = context.buffer
        self.size += context.buffer.nbytes
        while self.size > self.budget:
            self._remove(next(iter(self.buffers)))

    def _closest(self, tokens: Tokens) -> tuple[int, Tokens]:
        place = bisect_left(self.order, tokens)
        return max(
            (common_length(tokens, known), known) for known in self.order[max(place - 1, 0) : place + 1]
        )

    def _remove(self, tokens: Tokens) -> None:
        del self.order[bisect_left(self.order, tokens)]
        self.size -= self.buffers.pop(tokens).nbytes
