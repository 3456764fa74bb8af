"""Recurrent layers inside a pack, such as Qwen3.5's linear attention.

The model's own layer runs once for each episode, on the shared prompt and that episode. So its state and its
convolution start afresh each time, while the rest of the model still computes the prompt once.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from learner.ranks import text_layers

MOST_KEPT = 1.5  # times a pack's tokens; if repeating the prompt makes more, their activations are not kept


def mixers(layer: nn.Module) -> list[nn.Module]:
    """Returns the parts of a layer that have a convolution over tokens, as recurrent layers do."""
    return [part for part in layer.children() if any(isinstance(each, nn.Conv1d) for each in part.modules())]


def restart_at_each_episode(model: Any) -> Any:
    for layer in text_layers(model):
        if parts := mixers(layer):
            layer.register_forward_pre_hook(_hand_on_lengths, with_kwargs=True)
        for part in parts:
            part.forward = partial(_episode_by_episode, part)
    return model


def _hand_on_lengths(layer: nn.Module, arguments: tuple, options: dict[str, Any]) -> None:
    """Not every family passes its layers' keyword arguments on to their parts."""
    for part in mixers(layer):
        part.episode_lengths = options["segments"].lengths


def _episode_by_episode(part: Any, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
    options.pop("segments", None)

    def run(*pieces: Tensor) -> Tensor:
        return type(part).forward(part, torch.cat(pieces, dim=1), *arguments, **options)

    prompt, *episodes = hidden_states.split(part.episode_lengths, dim=1)
    if not episodes:  # This is the empty pack of a rank that has nothing to do.
        return run(prompt)
    shared, total = prompt.shape[1], hidden_states.shape[1]
    is_large = total + shared * (len(episodes) - 1) > MOST_KEPT * total
    call = partial(checkpoint, run, use_reentrant=False) if is_large else run
    first, *others = (call(prompt, episode) for episode in episodes)
    return torch.cat([first, *(output[:, shared:] for output in others)], dim=1)
