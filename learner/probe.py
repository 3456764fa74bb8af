"""Decides whether a model's episodes may share a row, and with it their prompt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepcontrol_models.miniature import objection, once_per_config, own_logprobs, probe_tokens
from learner.attention import Segments
from learner.networks import PACKED
from learner.recurrent import restart_at_each_episode

PROMPT, EPISODES = 11, (19, 5, 3, 12)  # tokens
POISONED = slice(PROMPT + EPISODES[0], PROMPT + sum(EPISODES[:2]))  # the second episode's place in the row


@once_per_config
def why_not_packed(config: Any) -> str | None:
    """Returns None if the model gives the same log-probabilities in a pack as for each episode alone."""
    return objection(config, _alone_and_packed)


@torch.no_grad()
def _alone_and_packed(model: Any) -> tuple[Tensor, Tensor]:
    prompt, *episodes = parts = [probe_tokens(n, seed) for seed, n in enumerate([PROMPT, *EPISODES])]
    del episodes[1]
    alone = [own_logprobs(model, prompt + episode)[PROMPT:] for episode in episodes]
    model.set_attn_implementation(PACKED)
    if model.config.get_text_config()._attn_implementation != PACKED:
        raise TypeError("the model has attention code of its own")
    restart_at_each_episode(model)
    model.get_input_embeddings().register_forward_hook(_poison)
    positions = np.concatenate([np.arange(PROMPT), *(PROMPT + np.arange(n) for n in EPISODES)])
    compared = np.r_[PROMPT : POISONED.start, POISONED.stop : len(positions)]
    logits = model(
        input_ids=torch.from_numpy(np.concatenate(parts))[None],
        position_ids=torch.from_numpy(positions)[None],
        segments=Segments([PROMPT, *EPISODES], torch.device("cpu")),
        logits_to_keep=torch.from_numpy(compared),
        use_cache=False,
    ).logits[0]
    return torch.cat(alone), logits.log_softmax(-1)


def _poison(module: Any, inputs: Any, embeddings: Tensor) -> None:
    """A NaN survives any weight, so even the faintest leak from this episode shows in the others."""
    embeddings[:, POISONED] = torch.nan
