"""Loads the code that a setting names as `module:name`, and calls it without letting it hang the run."""

import asyncio
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from deepcontrol_core.errors import UserError


def load_function(name: str, setting: str) -> Callable[..., Any]:
    """Returns the named function or class. Its module may be in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"{setting}: cannot load {name} ({error}). Write module:name.") from None
    if not callable(function):
        raise UserError(f"{setting}: {name} is not a function. Write module:name.")
    return function


async def call_with_deadline(call: Callable[[], Any], seconds: float) -> Any:
    """Returns the result of a plain or an async call, and raises `TimeoutError` if it takes too long.

    Each call has its own daemon thread, so one that never returns blocks neither later calls nor the exit.
    """
    outcome: Future = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)
        except SystemExit as error:
            outcome.set_exception(RuntimeError(f"It called exit({error.code})."))

    threading.Thread(target=run, daemon=True).start()
    async with asyncio.timeout(seconds):
        result = await asyncio.wrap_future(outcome)
        return await result if inspect.isawaitable(result) else result
