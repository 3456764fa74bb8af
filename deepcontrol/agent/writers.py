"""Starts the model that a user named as a judge or as a writer of questions."""

import gc
import sys
from dataclasses import replace
from typing import Literal

from actors.chat import load_tokenizer
from actors.engines.interface import start_engine
from actors.writers import PLAIN_CHAT, EndpointWriter, LocalWriter, Writer
from deepcontrol_core.settings import Settings

type Device = Literal["auto", "cpu", "cuda"]


def start_writer(model: str, endpoint: str | None, key_variable: str, device: Device) -> Writer:
    """Without an endpoint, the model runs in this process, and no text leaves it."""
    if endpoint:
        from actors.endpoint_client import EndpointClient

        return EndpointWriter(EndpointClient(endpoint, model, key_variable))
    from deepcontrol.agent.local import engine_here

    settings = writer_settings(model, device)
    engine = start_engine(engine_here(settings))
    return LocalWriter(engine, load_tokenizer(settings.model), settings.protocol.episode_tokens)


def release_gpu() -> None:
    """Gives back the memory of models that this process has finished with, for the actors that follow."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def writer_settings(model: str, device: Device = "cpu") -> Settings:
    """Returns the settings of a local model that only replies, and refuses one that cannot."""
    from deepcontrol.models import with_checked_model

    protocol = replace(PLAIN_CHAT, episode_tokens=1792, observation_tokens=32)
    return with_checked_model(Settings(model=model, protocol=protocol, device=device))
