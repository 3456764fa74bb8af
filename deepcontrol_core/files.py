"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from deepcontrol_core.errors import UserError


@contextmanager
def writing(place: Path) -> Iterator[None]:
    """Names `place` if the operating system refuses a write in the block, as it does on a full disk."""
    try:
        yield
    except Exception as error:
        # The Rust of tokenizers and safetensors raises no OSError, but quotes the one that it met.
        if not (getattr(error, "errno", None) or "(os error " in str(error)):
            raise
        raise UserError(
            f"Cannot write {place}: {getattr(error, 'strerror', error)}. "
            "Make room or allow writing there, and run the same command again."
        ) from None


@contextmanager
def replacing_folder(folder: Path, keep: Callable[[str], bool] = lambda name: False) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` only when the block has finished.

    The old folder's entries whose names pass `keep` move to the new one, unless it has its own.
    """
    draft, old = (folder.with_name(f".{folder.name}.{state}") for state in ("partial", "removed"))
    shutil.rmtree(draft, ignore_errors=True)
    try:
        with writing(folder):
            draft.mkdir(parents=True)
            yield draft
            for file in draft.iterdir():
                flush(file)
            if folder.exists():
                shutil.rmtree(old, ignore_errors=True)
                folder.rename(old)
            flush(draft.rename(folder).parent)
            for entry in list(old.glob("*")):
                if keep(entry.name) and not (folder / entry.name).exists():
                    entry.rename(folder / entry.name)
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that half a folder never stands under its name."""
    doomed = folder.with_name(f".{folder.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(doomed))


def replace_text(file: Path, text: str) -> None:
    """Leaves the file with either its old text or all of the new."""
    draft = file.with_name(f".{file.name}.partial")
    with writing(file):
        try:
            draft.write_text(text, encoding="utf-8")
            flush(draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def append_line(file: Path, line: str) -> None:
    """Adds the whole line or none of it."""
    with writing(file):
        size = file.stat().st_size if file.exists() else 0
        try:
            with file.open("a", encoding="utf-8") as opened:
                opened.write(line + "\n")
        except OSError:
            with suppress(OSError):
                os.truncate(file, size)
            raise


def flush(path: Path) -> None:
    """Returns when a file's bytes, or a folder's names, would outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
