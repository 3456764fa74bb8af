"""Decides what Ctrl-C and SIGTERM do.

The first signal asks the command to stop. Repeats are the same request, since `timeout`, Slurm and launchers
send one to the process and another to its group. Only a later Ctrl-C breaks off what stopping has to do.
"""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

SIGNALS = (signal.SIGINT, signal.SIGTERM)
REPEAT_SECONDS = 1  # a Ctrl-C so soon after the first signal is a copy of it
DEADLINE_SECONDS = 20  # for the command line to clean up, after which it is ended by force
EXIT_CODE = 130

_saving = threading.Event()


class _Handler:
    def __init__(self) -> None:
        self.asked_at: float | None = None
        self.cancel: Callable[[], object] | None = None  # while a coroutine runs

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.asked_at is None:
            self.asked_at = time.monotonic()
            if not self.cancel:
                raise KeyboardInterrupt
            self.cancel()
        elif number == signal.SIGINT and time.monotonic() - self.asked_at > REPEAT_SECONDS:
            _saving.clear()
            raise KeyboardInterrupt


def handle_signals() -> None:
    """Makes either signal end this process, by force if need be. It is for the command line only."""
    _install(_Handler())
    # Python runs a handler only once the main thread leaves native code, but writes to this pipe at once.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=_enforce_deadline, args=[reader], daemon=True).start()


def run[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Works as `asyncio.run`, but a signal cancels the coroutine, and KeyboardInterrupt follows its end."""
    if threading.current_thread() is not threading.main_thread():
        return asyncio.run(coroutine)
    current = signal.getsignal(signal.SIGTERM)
    handler = current if isinstance(current, _Handler) else _Handler()
    before = _install(handler)
    try:
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            task = loop.create_task(coroutine)
            handler.cancel = lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel)
            if handler.asked_at:  # some library has swallowed the KeyboardInterrupt
                task.cancel()
            with suppress(asyncio.CancelledError):
                result = loop.run_until_complete(task)
    finally:
        handler.cancel = None
        for number, earlier in before.items():
            signal.signal(number, earlier)
    if handler.asked_at or task.cancelled():
        raise KeyboardInterrupt
    return result


@contextmanager
def time_to_save() -> Iterator[None]:
    """Holds off the deadline, since a large model's update and checkpoint can take minutes."""
    _saving.set()
    try:
        yield
    finally:
        _saving.clear()


def _install(handler: _Handler) -> dict[signal.Signals, Any]:
    """A background job starts with Ctrl-C ignored, and stays so."""
    heeded = [n for n in SIGNALS if n == signal.SIGTERM or signal.getsignal(n) != signal.SIG_IGN]
    return {number: signal.signal(number, handler) or signal.SIG_DFL for number in heeded}


def _enforce_deadline(signals: int) -> None:
    while os.read(signals, 1)[0] not in SIGNALS:
        pass
    deadline = time.monotonic() + DEADLINE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.1)
        if _saving.is_set():
            deadline = time.monotonic() + DEADLINE_SECONDS
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    with suppress(OSError):  # not through the console, whose lock the main thread may hold
        os.write(2, f"Stopped by force, after {DEADLINE_SECONDS} s of cleaning up.\n".encode())
    os._exit(EXIT_CODE)
