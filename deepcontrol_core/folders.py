"""Output folders have one writer at a time, and never take over a folder that holds something else."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from deepcontrol_core.errors import UserError


@contextmanager
def writing_to(folder: Path, kind: str, is_ours: bool) -> Iterator[None]:
    """`kind` is what it is to hold, as in "an index". `is_ours` is whether its record says so."""
    require_durable(folder)
    try:
        # Hidden files may stay, such as .git, but taking the lock would empty another program's.
        held = [*folder.glob("[!.]*"), *(file for file in folder.glob(".lock") if file.stat().st_size)]
        if folder.is_file() or (held and not is_ours):
            raise UserError(
                f"{folder} holds something other than {kind}, or one whose record is damaged. "
                "Give --out a new or empty folder."
            )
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


def require_durable(place: Path | str | None) -> None:
    if place and "://" not in str(place) and "working_dir_files" in Path(place).resolve().parts:
        raise UserError(
            f"{place} is inside the job's uploaded working directory, which Ray deletes. "
            f"Give a lasting place, such as {Path.home() / 'runs' / Path(place).name}."
        )
