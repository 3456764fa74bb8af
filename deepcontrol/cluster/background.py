"""Runs Serve's blocking calls in threads that may outlive their cluster."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, wraps
from typing import Any

import ray


class _Background(threading.Thread):
    """A thread that must never start Ray."""


def in_background(work: Callable[[], object]) -> asyncio.Future[object]:
    """Works as `asyncio.to_thread`, but neither the event loop nor the interpreter waits for it to end.

    Serve's calls block, cannot be cancelled, and may never return once their cluster is gone.
    """
    outcome: Future[object] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    _guard_ray_init()
    _Background(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


@cache
def _guard_ray_init() -> None:
    """Serve starts a plain Ray if it finds none, and that one asks the cloud metadata address where it is."""
    start = ray.init

    @wraps(start)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if isinstance(threading.current_thread(), _Background):
            raise RuntimeError("The cluster that this call was meant for has ended.")
        return start(*arguments, **options)

    ray.init = guarded
