"""Output folders have one writer at a time, and never take over a folder that holds something else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from deepcontrol_core.errors import UserError


@contextmanager
def writing_to(folder: Path, kind: str, is_ours: bool) -> Iterator[None]:
    """`kind` is what it is to hold, as in "an index". `is_ours` is whether it has been marked as one."""
    try:
        if folder.is_file() or (not is_ours and any(folder.glob("[!.]*"))):
            raise UserError(f"{folder} holds something other than {kind}. Give --out a new or empty folder.")
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(
            f"Another process is writing to {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        yield
