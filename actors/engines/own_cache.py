"""Runs a model on one sequence at a time, with its own attention and its own cache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from actors.engines.kv_cache import Tokens, as_tokens

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by family and version of transformers
MOST_STATES = 1024  # Each request looks through all of them.


@dataclass
class State:
    """What a model remembers of the first `length` tokens of a sequence."""

    length: int = 0
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model gives it


class Reader:
    def __init__(self, model: Any, uses_cache: bool = True) -> None:
        self.model, self.uses_cache = model, uses_cache
        self._accepted = signature(model.forward).parameters

    def read(self, tokens: Sequence[int], state: State, wanted: int) -> Tensor:
        """Advances `state` to the end of `tokens`, and returns the logits of the last `wanted` of them."""
        device = self.model.device
        optional = {
            "position_ids": torch.arange(state.length, len(tokens), device=device)[None],
            "logits_to_keep": wanted,
        }
        output = self.model(
            input_ids=torch.tensor([tokens[state.length :]], device=device),
            use_cache=self.uses_cache,
            **{name: value for name, value in optional.items() if name in self._accepted},
            **state.cache,
        )
        name = next((name for name in CACHE_NAMES if name in output), None)
        if name and self.uses_cache:  # Without a cache, the next call reads the whole sequence again.
            state.length, state.cache = len(tokens), {name: output[name]}
        return output.logits[0, -wanted:]


class States:
    """The states in which earlier turns ended, within a budget of bytes.

    A recurrent state cannot be cut back, so one serves only a sequence that starts with all of its tokens.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._kept: dict[Tokens, tuple[State, int]] = {}  # with its size, oldest first

    def longest(self, tokens: Tokens) -> State:
        known = max(filter(tokens.startswith, self._kept), key=len, default=None)
        return State() if known is None else copy.deepcopy(self._kept[known][0])

    def add(self, tokens: Sequence[int], state: State) -> None:
        self._kept[as_tokens(tokens[: state.length])] = state, _bytes(state.cache, set())
        size = sum(size for _, size in self._kept.values())
        while size > self.budget or len(self._kept) > MOST_STATES:
            size -= self._kept.pop(next(iter(self._kept)))[1]


def _bytes(value: Any, seen: set[int]) -> int:
    """Returns the size of all the tensors in a cache, whatever its class."""
    if id(value) in seen or isinstance(value, type):
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes()
    if not isinstance(value, list | tuple):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return sum(_bytes(each, seen) for each in value)
