"""`train`, `demo` and `settings`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from deepcontrol.console import say
from deepcontrol.shipped import find_config

app = typer.Typer()

Config = Annotated[str, typer.Argument(help="A YAML file, or a shipped config's name, such as smoke.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Out = Annotated[Path, typer.Option(help="The run's folder.")]


@app.command()
def train(config: Config, out: Out, overrides: Overrides = None) -> None:
    """Train an agent. The same command again resumes."""
    from deepcontrol_core.config import load_settings

    settings = load_settings(find_config(config), overrides or ())
    sys.path.append(str(Path.cwd()))  # for reward.function, as `python -m deepcontrol` would find it
    from deepcontrol import training

    say(f"The trained model is in {training.train(settings, out).model}")


@app.command()
def demo(overrides: Overrides = None, out: Out = Path("runs/demo")) -> None:
    """Run the whole pipeline on a generated encyclopedia."""
    from deepcontrol.demo import run_demo
    from deepcontrol_core.config import load_settings

    for paragraph in run_demo(load_settings(find_config("demo"), overrides or ()), out):
        print(f"\n{paragraph}")


@app.command()
def settings(
    config: Annotated[str | None, typer.Argument(help="A YAML file, or a shipped config's name.")] = None,
    overrides: Overrides = None,
) -> None:
    """List every setting; or print a config in full, to check it or to copy it."""
    from deepcontrol_core.config import load_settings, reference, to_yaml

    print(to_yaml(load_settings(find_config(config), overrides or ())) if config else reference(), end="")
