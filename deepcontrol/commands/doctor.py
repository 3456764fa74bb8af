"""`doctor`."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from deepcontrol.commands.data import AsJson
from deepcontrol.commands.train import Overrides
from deepcontrol.shipped import find_config

app = typer.Typer()


@app.command()
def doctor(
    config: Annotated[str | None, typer.Argument(help="A YAML file, or a shipped config's name.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check that this machine or cluster can train, by running each path at a tiny size."""
    from deepcontrol.doctor.run import examine
    from deepcontrol_core.config import load_settings
    from deepcontrol_core.settings import Settings

    if config and "=" in config and not Path(config).is_file():
        overrides = [config, *(overrides or ())]
        config = None
    settings = load_settings(find_config(config) if config else None, overrides or ())
    with redirect_stdout(sys.stderr):  # Ray prints what the actors print.
        hosts, findings = examine(settings, plans_memory=bool(config) or settings.model != Settings.model)
    failed = list(dict.fromkeys(finding.check for finding in findings if finding.status == "fail"))
    if as_json:
        record = {
            "ok": not failed,
            "machines": list(map(asdict, hosts)),
            "checks": list(map(asdict, findings)),
        }
        print(json.dumps(record, indent=2))
    else:
        print(*findings, f"\nFailed: {', '.join(failed)}." if failed else "\nNo check failed.", sep="\n")
    raise typer.Exit(1 if failed else 0)
