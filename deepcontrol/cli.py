"""The `deepcontrol` command."""

import errno
import sys
from typing import Annotated

import typer

from deepcontrol import stopping
from deepcontrol.commands import agent, data, doctor, evaluate, fit, mcp, retrieval, search, train
from deepcontrol.console import say
from deepcontrol_core.errors import RetrievalError, TrainingError, UserError

app = typer.Typer(
    help="Train search agents by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (fit, train, doctor, retrieval, search, data, evaluate, agent, mcp):  # the order of --help
    app.add_typer(module.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("deepcontrol"))
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    pass


def main() -> None:
    stopping.handle_signals()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="deepcontrol")
    except (UserError, RetrievalError, TrainingError) as error:
        # Ray wraps an actor's exception in a subclass whose text is a traceback.
        say(f"Error: {getattr(error, 'cause', error)}")
        sys.exit(2 if isinstance(error, UserError) else 1)
    except OSError as error:  # from a library that writes files of its own, such as a logger
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        say(f"Error: {error}. Make room, and run the same command again.")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(stopping.EXIT_CODE)
