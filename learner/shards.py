"""Tensors as the bytes of safetensors files: how they cross to workers and to disk. Nothing is pickled."""

from collections.abc import Iterable, Iterator

import numpy as np
import safetensors.torch
from torch import Tensor

SHARD_BYTES = 1 << 30


def to_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[np.ndarray]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and size + tensor.nbytes > SHARD_BYTES:
            yield _serialise(batch)
            batch, size = {}, 0
        batch[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield _serialise(batch)


def from_shard(shard: np.ndarray) -> dict[str, Tensor]:
    return safetensors.torch.load(shard.tobytes())


def _serialise(tensors: dict[str, Tensor]) -> np.ndarray:
    return np.frombuffer(safetensors.torch.save(tensors, {"format": "pt"}), np.uint8)
