"""`train`, `check`, `demo`, `export` and `settings`."""

from pathlib import Path
from typing import Annotated

import typer

from deepcontrol.console import say
from deepcontrol.shipped import find_config
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import Settings

app = typer.Typer()

Config = Annotated[str, typer.Argument(help="A YAML file, or a shipped config's name, such as smoke.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
Out = Annotated[Path, typer.Option(help="The run's folder.")]


def _load(config: str, overrides: list[str] | None) -> Settings:
    from deepcontrol_core.config import load_settings

    settings = load_settings(find_config(config), overrides or ())
    if "retrieval.retriever=bm25" in (overrides or ()):
        from deepcontrol.training.indexes import check_index

        check_index(settings.retrieval, ["retriever"])  # Later checks cannot tell `bm25` from the default.
    return settings


@app.command()
def train(config: Config, out: Out, overrides: Overrides = None) -> None:
    """Train an agent. The same command again resumes."""
    settings = _load(config, overrides)
    if out.parts and out.parts[0].endswith(":"):
        raise UserError(
            "--out is a local folder. To keep the checkpoints in an object store, set train.storage."
        )
    from deepcontrol.evaluation.gains import describe_gains, training_gains
    from deepcontrol.training import run as training

    run = training.train(settings, out)
    say(describe_gains(training_gains(run)))
    say(f"The trained model is in {run.model}")


@app.command()
def check(config: Config, overrides: Overrides = None) -> None:
    """Check the files, model, resources and retriever, without training."""
    settings = _load(config, overrides)
    from deepcontrol.training.check import check

    print("\n".join(check(settings)))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run's folder.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    step: Annotated[int | None, typer.Option(help="By default, the best checkpoint's.")] = None,
) -> None:
    """Write a checkpoint's policy as a Hugging Face model."""
    from deepcontrol.runs.folder import RunFolder
    from deepcontrol_core.folders import require_durable

    require_durable(out)
    RunFolder(run).settings()  # refused before torch's slow import
    from deepcontrol.runs.export import export_checkpoint

    say(f"The model of step {export_checkpoint(run, out, step)} is in {out}")


@app.command()
def demo(overrides: Overrides = None, out: Out = Path("runs/demo")) -> None:
    """Run the whole pipeline on a generated encyclopedia."""
    settings = _load("demo", overrides)
    from deepcontrol.demo.run import run_demo

    for paragraph in run_demo(settings, out):
        print(f"\n{paragraph}")


@app.command()
def settings(
    config: Annotated[str | None, typer.Argument(help="A YAML file, or a shipped config's name.")] = None,
    overrides: Overrides = None,
) -> None:
    """List every setting; or print a config in full, to check it or to copy it."""
    from deepcontrol_core.config import reference, to_yaml

    print(to_yaml(_load(config, overrides), for_editing=True) if config else reference(), end="")
