"""Checks a Hugging Face model before any actor loads it."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actors.chat import Chat, load_tokenizer
from actors.engines.interface import longest_context
from actors.episode import ANSWER_TOKENS
from deepcontrol.console import warn
from deepcontrol.runs.model_folder import check_model
from deepcontrol_core.architectures import require_plain_attention, require_supported
from deepcontrol_core.errors import UserError
from deepcontrol_core.protocol import ACTIONS
from deepcontrol_core.settings import Settings


def with_checked_model(settings: Settings) -> Settings:
    """Returns the settings with the format decided, and a model name that every process can load."""
    name = settings.model
    if Path(name).is_dir():
        check_model(Path(name))
        name = str(Path(name).resolve())
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)  # or it would ask, and wait
        tokenizer = load_tokenizer(name)
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Cannot load the model {name}. Name a model's folder, or one on the hub. {cause}"
        ) from None
    require_supported(config)
    protocol = settings.protocol
    chat = Chat(tokenizer, protocol)  # first, since no setting mends a missing template
    try:
        with torch.device("meta"):
            require_plain_attention(AutoModelForCausalLM.from_config(config, trust_remote_code=False))
    except ValueError:
        raise UserError(
            f"{name} ({config.model_type}) is no causal language model. Name a chat model."
        ) from None
    limit, needed = getattr(config, "max_position_embeddings", None), longest_context(settings)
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
