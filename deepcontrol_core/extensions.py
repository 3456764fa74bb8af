"""Loads the code that a setting names as `module:name`, and calls it without letting it hang the run."""

import asyncio
import inspect
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deepcontrol_core.errors import ExtensionError, UserError


def load_function(name: str, setting: str) -> Callable[..., Any]:
    """Returns the named function or class. Its module may be in the working directory."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        function = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:  # Importing a module runs it, so anything may be raised.
        raise UserError(f"{setting}: cannot load {name} ({error}). Write module:name.") from None
    if not callable(function):
        raise UserError(f"{setting}: {name} is not a function. Write module:name.")
    return function


@dataclass(frozen=True)
class Extension[Result]:
    """A built-in or a user's function, whose failures name the setting that chose it."""

    setting: str
    name: str
    function: Callable[..., Result]

    @classmethod
    def load(
        cls, setting: str, name: str, built_in: Mapping[str, Callable[..., Result]]
    ) -> Extension[Result]:
        if name not in built_in and ":" not in name:
            raise UserError(f"{setting} is {name!r}. Write one of {', '.join(built_in)}, or module:name.")
        return cls(setting, name, built_in.get(name) or load_function(name, setting))

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.name

    def __call__(self, *arguments: Any) -> Result:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            if self.is_built_in:
                raise
            frames = traceback.extract_tb(error.__traceback__)[1:]
            place = f" at {frames[0].filename}:{frames[0].lineno}" if frames else ""
            raise self.error(f"raised {type(error).__name__}{place} ({error}).") from None

    def error(self, problem: str) -> ExtensionError:
        return ExtensionError(f"{self.setting}: {self.name} {problem}")

    def numbers(self, result: Any, count: int, unit: str) -> np.ndarray:
        """Returns a result as an array, if it has `count` finite numbers, one for each `unit`."""
        wanted = f"Return one finite number for each {unit}."
        try:
            array = np.asarray(result, np.float64)
        except TypeError, ValueError, RuntimeError:
            raise self.error(f"returned a {type(result).__name__} that is not numbers. {wanted}") from None
        if array.shape != (count,):
            raise self.error(f"returned the shape {array.shape} instead of ({count},). {wanted}")
        if not np.isfinite(array).all():
            raise self.error(f"returned NaN or infinity. {wanted}")
        return array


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
