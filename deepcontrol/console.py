"""Messages and progress. Both go to standard error, which leaves standard output to results."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# No markup: messages quote users' text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

LOG_LINE_SECONDS = 30


def printable(text: str) -> str:
    """A document's control characters must not reach the terminal. Line ends stay."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]+", " ", text)


def say(message: str) -> None:
    console.print(printable(message))


def warn(message: str) -> None:
    console.print(f"WARNING: {printable(message)}", style="bold yellow")


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields `advance(n)`. A terminal gets a bar with the time remaining; a log, a line now and then."""
    columns = TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    bar.add_task(label, total=total)
    (task,) = bar.tasks
    logged = time.monotonic()

    def advance(count: int) -> None:
        nonlocal logged
        bar.advance(task.id, count)
        if bar.disable and time.monotonic() - logged > LOG_LINE_SECONDS:
            logged = time.monotonic()
            left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            say(f"{label}: {task.completed:,.0f}{f' of {total:,}' if total else ''}{left}")

    with bar:
        yield advance
