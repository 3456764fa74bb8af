"""Opening a file that may be compressed, and saying what is wrong when it cannot be read."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from deepcontrol_core.errors import UserError


def inner_name(path: Path) -> Path:
    """`wiki-18.jsonl.gz` holds `wiki-18.jsonl`."""
    while path.suffix.lower() in (".gz", ".tgz", ".tar"):
        path = path.with_suffix("")
    return path


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into a message."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30].decode(errors="replace")
        raise UserError(
            f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8 (in a spreadsheet: CSV UTF-8)."
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """The bytes inside gzip and tar. Names are not trusted: `wiki-18.jsonl.gz` is a gzipped tar."""
    with reading(path), ExitStack() as stack:
        if path.is_fifo():  # Opening one waits for a writer, and its start cannot be read twice.
            raise UserError(f"{path} is a pipe. Save its contents as a file, and give that file.")
        stream: Any = stack.enter_context(path.open("rb"))
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = stack.enter_context(gzip.open(stream))
        head = stream.read(tarfile.BLOCKSIZE)
        stream.seek(0)
        if head[257:263] not in (b"ustar\0", b"ustar ") or b"\0" not in head[:257]:
            yield stream
            return
        archive = stack.enter_context(tarfile.open(fileobj=stream, mode="r:"))
        # macOS adds a hidden twin for each file.
        members = (archive.extractfile(m) for m in archive if m.isfile() and Path(m.name).name[0] != ".")
        if (member := next(members, None)) is not None:
            yield member
        if member is None or next(members, None):
            raise UserError(f"{path} is an archive that does not hold exactly one file. Unpack it first.")
        while stream.read(1 << 20):  # gzip's checksum comes last
            pass
