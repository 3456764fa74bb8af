"""Builds any causal model of transformers, in the same way for the learner, the engine and the export.

A checkpoint with a vision or audio tower is built whole, so that its weights keep their names. Only its text
tower ever runs.
"""

from typing import Any

import torch
import transformers
from transformers.utils.logging import disable_progress_bar


def has_towers(config: Any) -> bool:
    return config.get_text_config() is not config


def auto_class(config: Any) -> Any:
    if has_towers(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build_empty(config: Any) -> Any:
    """Returns the model with its parameters' names and shapes, and no memory for their values."""
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=False)


def load_model(name: str, dtype: Any, attention: str | None = None) -> Any:
    """Loads a model with a registered attention function, or else with its own."""
    disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # Newer transformers would otherwise download kernels from the hub, and run them.
    return auto_class(config).from_pretrained(
        name, dtype=dtype, attn_implementation=attention or own_attention(config), use_kernels=False
    )


def own_attention(config: Any) -> str | None:
    """Leaves the choice to transformers, unless its default, SDPA, would drop the model's soft cap."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def text_tower(model: Any) -> Any:
    return model.get_decoder() if has_towers(model.config) else model


def layer_config(config: Any) -> Any:
    """Returns the text tower's config. Where layers differ in shape, as in Gemma 4, it is the last one's."""
    text = config.get_text_config()
    return text.per_layer_config[-1] if getattr(text, "is_heterogeneous", False) else text
