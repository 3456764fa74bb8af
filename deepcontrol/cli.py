"""The `deepcontrol` command."""

import signal
import sys
from importlib import import_module
from pkgutil import iter_modules

import typer

from deepcontrol import commands
from deepcontrol.console import say
from deepcontrol_core.errors import RetrievalError, TrainingError, UserError

app = typer.Typer(
    help="Train search agents by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in iter_modules(commands.__path__):
    app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)


def main() -> None:
    # `ray job stop` sends SIGTERM; unwinding lets a command clean up as it does on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="deepcontrol")
    except (UserError, RetrievalError, TrainingError) as error:
        # Ray wraps an actor's exception in a subclass whose text is a traceback.
        say(f"Error: {getattr(error, 'cause', error)}")
        sys.exit(2 if isinstance(error, UserError) else 1)
