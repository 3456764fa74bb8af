"""A narrow random copy of a model, on which a faster way to run it must match the model's own.

The real weights would make a poor probe. In bfloat16 their rounding hides a small leak between episodes, and
a short text never reaches their sliding window or soft cap. The miniature has the same code and all the same
layers, but it is in float32, no weight of it is zero, and its limits are low enough to matter.
"""

import json
import math
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from deepcontrol_models.loading import auto_class, build_empty

VOCABULARY = 128
LARGEST = 200_000_000  # parameters; a config with unknown names for its widths may stay too large
TOLERANCE = 3e-4  # on every log-probability; rounding in float32 stays far below it
# Each pattern matches whole names of config fields, and its number is the most that they may be.
CEILINGS = {
    r"num_(attention|key_value|kv|global_key_value)_heads|linear_num_(key|value)_heads": 2,
    r"depth": 1,  # of a vision tower
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner)\w*|hidden_size_per_layer_input": 16,
    r"vocab_size\w*": VOCABULARY,
    r"(pad|bos|eos)_token_id": 0,
    r"\w*window(_size)?|attention_chunk_size|index_topk": 7,
    r"mamba_(d_state|chunk_size|dt_rank)": 8,
    r"attn_logit_softcapping": 0.1,
}
LONG_CONTEXT = 24  # tokens, beyond which a miniature's LongRoPE changes its frequencies


class NoMiniatureError(Exception):
    """The model cannot be made small, or does not run on a CPU when it is."""


def miniature(config: Any, seed: int = 0) -> Any:
    """Returns the miniature, with the model's own eager attention."""
    try:
        small = type(config).from_dict(_narrowed(config.to_dict(), config))
        if build_empty(small).num_parameters() > LARGEST:
            raise ValueError("its config names its widths in an unknown way")
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            model = auto_class(small).from_config(small, dtype=torch.float32, attn_implementation="eager")
            for name, weight in model.named_parameters():
                if weight.dim() > 1:
                    weight.normal_(0, 0.5 * max(weight.shape[1:]) ** -0.5)
                elif re.search(
                    r"\b[qk]_norm\b", name
                ):  # Sharp attention would magnify rounding in each layer.
                    weight.uniform_(0.2, 0.4)
                else:
                    weight.add_(torch.randn_like(weight), alpha=0.1)
        own_logprobs(model.eval(), [1, 2])
    except Exception as error:  # Each family checks its config in its own way.
        raise NoMiniatureError(_first_line(error)) from error
    return model


def own_logprobs(model: Any, tokens: list[int]) -> Any:
    """Returns [T, vocabulary] for one sequence that is alone in its pass."""
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def probe_tokens(count: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(1, VOCABULARY, count).tolist()


def objection(config: Any, compare: Callable[[Any], tuple[Any, Any]]) -> str | None:
    """Returns why a way of running the model is not to be trusted, or None if it is.

    `compare` takes a miniature, and returns log-probabilities from its own way and from the other.
    """
    # Rounding may tip a tie between two experts in one draw of the weights. A real difference shows in both.
    for seed in range(2):
        try:
            own, other = compare(miniature(config, seed))
            gap = float((own - other).abs().max())
        except NoMiniatureError as error:
            return f"no small copy of it could be probed ({error})"
        except Exception as error:  # Whatever goes wrong, the model's own way still works.
            return f"the probe failed ({_first_line(error)})"
        if math.isnan(gap):
            return "one episode of the probe leaked into another"
        if gap <= TOLERANCE:
            return None
    return f"the probe's log-probabilities were off by {gap:.2g}"


def once_per_config[Result](probe: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Caches a probe's result by the contents of the config, which is not hashable."""
    results: dict[str, Result] = {}

    @wraps(probe)
    def cached(config: Any) -> Result:
        key = json.dumps(config.to_dict() | {"_name_or_path": None}, default=str)
        if key not in results:
            results[key] = probe(config)
        return results[key]

    return cached


def _narrowed(fields: dict[Any, Any], config: Any = None) -> dict[Any, Any]:
    """Returns a config's fields with two heads of the same size, and everything else under its ceiling."""
    aliases = getattr(config, "attribute_map", {})
    usual = {own: name for name, own in aliases.items()}
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = _narrowed(value, getattr(config, str(name), None))
        for pattern, ceiling in CEILINGS.items():
            if any(re.fullmatch(pattern, str(each)) for each in (name, usual.get(name))):
                value = _at_most(value, ceiling)
        small[name] = value
    hidden, heads = (aliases.get(name, name) for name in ("hidden_size", "num_attention_heads"))
    if isinstance(fields.get(hidden), int) and isinstance(fields.get(heads), int):
        small[hidden] = 64 if fields.get("head_dim") else fields[hidden] // fields[heads] * small[heads]
    if "mamba_n_heads" in fields:  # Their widths must add up to the layer's, even where no layer uses them.
        width = fields.get("mamba_d_ssm") or fields["mamba_expand"] * small[hidden]
        small |= {"mamba_n_heads": 2, "mamba_d_head": width // 2, "mamba_n_groups": 1}
    if (rope := small.get("rope_parameters")) and rope.get("rope_type") == "longrope":
        small["original_max_position_embeddings"] = rope["original_max_position_embeddings"] = LONG_CONTEXT
    return small


def _at_most(value: Any, ceiling: float) -> Any:
    if isinstance(value, list):
        return [_at_most(each, ceiling) for each in value]
    return min(value, ceiling) if type(value) in (int, float) else value


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:120]}"
