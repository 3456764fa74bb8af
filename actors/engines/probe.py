"""Decides how the transformers engine may run a model, by comparing each way with a plain forward pass."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from actors.engines.kv_cache import CACHED, Context, empty_buffer
from actors.engines.own_cache import Reader, State
from deepcontrol_models.miniature import objection, once_per_config, own_logprobs, probe_tokens

# How many tokens of each of two sequences have been read after each pass.
PASSES = ((0, 0), (13, 4), (14, 9), (30, 10))


@once_per_config
def why_not_batched(config: Any) -> str | None:
    """Returns None if requests may share a row, with the engine's attention and prefix cache."""
    return objection(config, _alone_and_batched)


@once_per_config
def cache_abilities(config: Any) -> tuple[bool, bool]:
    """Returns whether the model's own cache can go on by one token, and whether it can by several.

    Decoding is what every cache is made for, so only a probe that ran can speak against it.
    """
    if not objection(config, partial(_whole_and_in_parts, (13, 14, 15, 22))):
        return True, True
    problem = objection(config, partial(_whole_and_in_parts, (13, 14, 15)))
    return problem is None or problem.startswith("no small copy"), False


@torch.no_grad()
def _alone_and_batched(model: Any) -> tuple[Tensor, Tensor]:
    sequences = [probe_tokens(length, seed) for seed, length in enumerate(PASSES[-1])]
    own = [own_logprobs(model, tokens) for tokens in sequences]
    model.set_attn_implementation(CACHED)
    if model.config.get_text_config()._attn_implementation != CACHED:
        raise TypeError("the model has attention code of its own")
    contexts = [Context(empty_buffer(model, len(tokens))) for tokens in sequences]
    alone, batched = [], []
    for starts, ends in pairwise(PASSES):
        places = [(i, place) for i in range(len(sequences)) for place in range(starts[i], ends[i])]
        logits = model(
            input_ids=torch.tensor([[sequences[i][place] for i, place in places]]),
            position_ids=torch.tensor([[place for _, place in places]]),
            logits_to_keep=torch.arange(1, len(places)),
            use_cache=False,
            contexts=contexts,
            counts=[end - start for start, end in zip(starts, ends, strict=True)],
        ).logits[0]
        for context, end in zip(contexts, ends, strict=True):
            context.length = end
        alone += [own[i][place] for i, place in places[1:]]
        batched.append(logits.log_softmax(-1))
    return torch.stack(alone), torch.cat(batched)


@torch.no_grad()
def _whole_and_in_parts(ends: tuple[int, ...], model: Any) -> tuple[Tensor, Tensor]:
    tokens, reader, state = probe_tokens(ends[-1], 0), Reader(model), State()
    parts = [reader.read(tokens[:end], state, end - start) for start, end in pairwise((0, *ends))]
    return own_logprobs(model, tokens), torch.cat(parts).log_softmax(-1)
