"""Which models packed rows are valid for."""

from typing import Any

from deepcontrol_core.errors import UserError

# Config fields that announce something other than softmax attention over earlier tokens.
UNSUPPORTED = {
    "attn_logit_softcapping": "soft-capped attention",
    "alibi": "ALiBi positions",
    "state_size": "recurrent layers",
    "mamba_d_state": "recurrent layers",
    "vision_config": "a vision tower",
}
ATTENTION = {"attention", "full_attention", "sliding_attention"}


def require_supported(config: Any) -> None:
    """Refuses, by name, a transformers config whose episodes would leak into each other or be mis-scored."""
    features = [feature for name, feature in UNSUPPORTED.items() if getattr(config, name, None)]
    layers = set(getattr(config, "layer_types", None) or ())
    if (
        layers and layers <= ATTENTION
    ):  # A hybrid family's config has recurrent fields even with no such layer.
        features = [feature for feature in features if feature != "recurrent layers"]
    features += [f"{layer} layers" for layer in sorted(layers - ATTENTION)]
    # Its layers drop the argument that says where each episode of a row ends.
    features += ["layers that cannot take packed rows"] * (config.model_type == "nemotron")
    _refuse(config, features)


def require_plain_attention(model: Any) -> None:
    """What only the built model shows. It may be on the meta device."""
    features = ["attention code of its own"] * (not model.is_backend_compatible())
    features += ["attention sinks"] * any(name.endswith(".sinks") for name, _ in model.named_parameters())
    _refuse(model.config, features)


def _refuse(config: Any, features: list[str]) -> None:
    if features:
        raise UserError(
            f"{config.name_or_path} ({config.model_type}) has {' and '.join(features)}, which DeepControl "
            "cannot train. Use a text model with ordinary attention, such as Qwen2.5, Qwen3 or Llama."
        )
