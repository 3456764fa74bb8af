"""The commands' jobs, for Python. Overrides are the command line's `key=value` strings."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from deepcontrol.agent.source import standalone_settings
from deepcontrol.cluster import connection
from deepcontrol.runs.folder import RunFolder
from deepcontrol.shipped import find_config
from deepcontrol.training import run as training
from deepcontrol_core.config import load_settings

if TYPE_CHECKING:
    from deepcontrol.agent.local import Agent


def train(config: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> RunFolder:
    """Trains from a YAML file or a shipped config's name. The same call again resumes."""
    return training.train(load_settings(find_config(str(config)), overrides), Path(out))


def load_agent(model: str | Path, overrides: Sequence[str] = (), config: str | None = None) -> Agent:
    """A run's or a model's agent, in this process and without Ray."""
    connection.prepare_environment()  # transformers and vLLM read it on import
    settings = standalone_settings(str(model), overrides, config)
    from deepcontrol.agent.local import Agent

    return Agent(settings)
