"""Checks a Hugging Face model before any actor loads it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import longest_context
from actors.episode import ANSWER_TOKENS
from deepcontrol.console import warn
from deepcontrol.runs.model_folder import check_model
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import ACTIONS
from deepcontrol_core.settings import Settings
from deepcontrol_models.loading import build_empty
from deepcontrol_models.miniature import (
    TOLERANCE,
    NoMiniatureError,
    miniature,
    once_per_config,
    own_logprobs,
    probe_tokens,
)


def with_checked_model(settings: Settings) -> Settings:
    """Returns the settings with the format decided, and a model name that every process can load."""
    name = settings.model
    if Path(name).is_dir():
        check_model(Path(name))
        name = str(Path(name).resolve())
    try:
        _refuse_remote_code(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)  # or it would ask, and wait
        tokenizer = load_tokenizer(name)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Cannot load the model {name}. Name a model's folder, or one on the hub. {cause}"
        ) from None
    _require_causal(config)
    protocol = settings.protocol
    chat = Chat(tokenizer, protocol)  # first, since no setting mends a missing template
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    needed = longest_context(settings)
    if limit and needed > limit:
        raise UserError(
            f"{name} reads {limit} tokens, but an episode and its scoring may take {needed}. "
            f"Lower protocol.episode_tokens by {needed - limit}."
        )
    if (prompt := len(chat.prompt(""))) >= protocol.episode_tokens:
        raise UserError(f"The prompt alone takes {prompt} tokens. Raise protocol.episode_tokens.")
    # With less, the first reply already tells the agent that its budget has run out.
    least = prompt + protocol.turn_tokens + 2 * ANSWER_TOKENS
    if protocol.episode_tokens < least and "search" in ACTIONS[protocol.kind]:
        warn(
            "The agent will be told to answer after its first search, and get no guidance. "
            f"Lower protocol.turn_tokens, or raise protocol.episode_tokens well above {least}."
        )
    return replace(settings, model=name, protocol=chat.protocol)


def require_trainable(name: str) -> None:
    """Refuses quantised weights, which can be evaluated but not updated."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        if quantisation := getattr(each, "quantization_config", None):
            raise UserError(
                f"{name} is quantised ({quantisation.get('quant_method', 'by an unknown method')}), and such "
                "weights cannot be updated. Name its bfloat16 release, or dequantise it: see docs/models.md."
            )


def _refuse_remote_code(name: str) -> None:
    fields, _ = PreTrainedConfig.get_config_dict(name)
    if fields.get("auto_map") and fields.get("model_type", "") not in CONFIG_MAPPING:
        raise UserError(
            f"{name} needs custom code from its repository, which DeepControl never runs. "
            "Upgrade transformers, or name a model that it has built in."
        )


def _require_causal(config: Any) -> None:
    if config.is_encoder_decoder:
        problem = "it has an encoder and a decoder"
    elif _looks_ahead(config):
        problem = "it is an encoder, whose tokens see those after them"
    else:
        try:
            build_empty(config)
            return
        except ValueError:
            problem = "transformers cannot build it with a head that predicts the next token"
    raise UserError(
        f"{config.name_or_path} ({config.model_type}) is no causal language model: {problem}. "
        "Name a chat model."
    )


@once_per_config
def _looks_ahead(config: Any) -> bool:
    try:
        model = miniature(config)
    except NoMiniatureError:
        return False
    first, second = (own_logprobs(model, probe_tokens(2, 0) + probe_tokens(6, seed))[:2] for seed in (1, 2))
    return bool((first - second).abs().max() > TOLERANCE)
