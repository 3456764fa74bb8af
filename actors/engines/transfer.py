"""The ways that new weights reach an engine. Each is a small record that the engine's own process opens.

`Files` works anywhere, and for a worker that joins late. The other two never leave the GPUs, so they need
the learner to take part: its ranks call `Shared.of` or `Broadcast.send`.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any, Protocol

import torch
import torch.distributed as dist
from safetensors.torch import load_file

Tensors = Iterator[tuple[str, torch.Tensor]]
JOINING, TIMEOUT = timedelta(minutes=1), timedelta(minutes=5)


class Parcel(Protocol):
    def open(self, device: torch.device, rank: int) -> Tensors:
        """`rank` is the process's within a tensor-parallel engine."""


@dataclass(frozen=True)
class Files:
    paths: list[str]  # of safetensors files

    def open(self, device: torch.device, rank: int) -> Tensors:
        for path in self.paths:
            # vLLM's CPU build may keep what it is given, and the file is about to be deleted.
            yield from ((name, tensor.clone()) for name, tensor in load_file(path).items())


@dataclass(frozen=True)
class Shared:
    """CUDA IPC handles, for an engine on the same GPU as a learner rank."""

    handles: bytes

    @classmethod
    def of(cls, tensors: Tensors, device: torch.device, rank: int) -> Shared:
        copies = {name: tensor.to(device, copy=True) for name, tensor in tensors}
        return cls(bytes(ForkingPickler.dumps(copies)))  # torch frees each copy when the engine drops it

    def open(self, device: torch.device, rank: int) -> Tensors:
        yield from pickle.loads(self.handles).items()


@dataclass(frozen=True)
class Broadcast:
    """NCCL, or gloo on the CPU, from learner rank 0 to every engine at once.

    Each broadcast makes its own group, so a worker that was replaced needs no special care.
    """

    meeting: tuple[str, int]  # the learner's store
    key: str
    members: int
    shapes: dict[str, tuple[int, ...]]
    dtype: str
    first_rank: int = 0  # of the engine's processes in the group

    def send(self, tensors: Tensors, device: torch.device, rank: int) -> None:
        if rank == 0:
            with self._group(device, 0) as group:
                for _, tensor in tensors:
                    group.broadcast(tensor.to(device).contiguous(), 0).wait()

    def open(self, device: torch.device, rank: int) -> Tensors:
        with self._group(device, self.first_rank + rank) as group:
            for name, shape in self.shapes.items():
                tensor = torch.empty(shape, dtype=getattr(torch, self.dtype), device=device)
                group.broadcast(tensor, 0).wait()
                yield name, tensor

    @contextmanager
    def _group(self, device: torch.device, rank: int) -> Iterator[Any]:
        """Not the default group: FSDP and vLLM each have one already."""
        store = dist.PrefixStore(self.key, dist.TCPStore(*self.meeting, timeout=TIMEOUT))
        store.set(f"joined-{rank}", "")
        everyone = [f"joined-{member}" for member in range(self.members)]
        store.wait(everyone, JOINING)  # NCCL would wait for ever
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        group = backend(store, rank, self.members, TIMEOUT)
        try:
            yield group
        finally:
            group.shutdown()
