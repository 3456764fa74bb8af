"""Says which tensors a safetensors file holds, and whether it is whole."""

import json
from typing import BinaryIO

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def tensor_names(file: BinaryIO, size: int) -> set[str] | None:
    """Returns None unless the file is as long as its header says.

    It reads only the header, also from an object store, where the safetensors library cannot.
    """
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, size, MAX_HEADER_BYTES)))
        ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
    except ValueError, LookupError, TypeError, AttributeError:
        return None
    return set(ends) if 8 + length + max(ends.values(), default=0) == size else None
