"""The commands' jobs, for Python. Overrides are the command line's `key=value` strings."""

from collections.abc import Sequence
from pathlib import Path

from deepcontrol import training
from deepcontrol.agent.local import Agent
from deepcontrol.agent.source import standalone_settings
from deepcontrol.run_folder import RunFolder
from deepcontrol.shipped import find_config
from deepcontrol_core.config import load_settings


def train(config: str | Path, out: str | Path, overrides: Sequence[str] = ()) -> RunFolder:
    """Trains from a YAML file or a shipped config's name. The same call again resumes."""
    return training.train(load_settings(find_config(str(config)), overrides), Path(out))


def load_agent(model: str | Path, overrides: Sequence[str] = (), config: str | None = None) -> Agent:
    """A run's or a model's agent, in this process and without Ray."""
    return Agent(standalone_settings(str(model), overrides, config))
