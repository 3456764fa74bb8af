"""Episodes end to end in one row, with no padding, and the prompt that they share only once."""

import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from learner.attention import Segments
from learner.samples import Sample

WORTH_SHARING = 8  # tokens; with none shared, attention needs no mask


def shared_length(samples: Sequence[Sample]) -> int:
    """Leading tokens that all have in common. Each keeps the token that predicts its first sampled one."""
    if len(samples) < 2:
        return 0
    limit = min(sample.positions[0] for sample in samples) - 1
    heads = np.stack([sample.tokens[:limit] for sample in samples])
    length = int(np.append((heads == heads[0]).all(axis=0), False).argmin())
    return length if length >= WORTH_SHARING else 0


class Pack:
    def __init__(self, samples: Sequence[Sample], device: torch.device) -> None:
        self.samples = samples
        self.device = device
        shared = shared_length(samples)
        # A rank with nothing to do still runs a pass, because the others need its shard of each layer.
        tokens = [samples[0].tokens[:shared] if samples else np.zeros(1)]
        positions, predictors, offset = [np.arange(len(tokens[0]))], [], 0
        for sample in samples:
            tokens.append(sample.tokens[shared:-1])  # the last token predicts nothing
            positions.append(np.arange(shared, len(sample.tokens) - 1))
            predictors.append(sample.positions - 1 + offset)
            offset += len(tokens[-1])
        self.segments = Segments([len(part) for part in tokens], device)
        self.tokens = self._join(tokens).long()[None]
        self.positions = self._join(positions).long()[None]
        self.predictors = self._join(predictors).long()  # [S]: where each sampled token is predicted
        self.targets = self.gather(lambda sample: sample.tokens[sample.positions]).long()

    def gather(self, values: Callable[[Sample], np.ndarray]) -> torch.Tensor:
        """One array for each sample, as one tensor [S]."""
        return self._join([values(sample) for sample in self.samples])

    def scatter(self, values: torch.Tensor) -> dict[Sample, np.ndarray]:
        """The inverse of `gather`."""
        ends = np.cumsum([len(sample.positions) for sample in self.samples], dtype=int)
        return dict(zip(self.samples, np.split(values.detach().cpu().numpy(), ends), strict=False))

    def _join(self, arrays: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays or [np.zeros(0, np.float32)])).to(self.device)


def plan_packs(samples: Sequence[Sample], pack_tokens: int, ranks: int = 1) -> list[list[Sample]]:
    """Packs of about equal size, as many for each rank. An episode over the limit gets its own."""
    shared = shared_length(samples)
    longest_first = sorted(samples, key=lambda sample: -len(sample.tokens))
    capacity = max(pack_tokens - shared, 1)
    tokens = sum(min(len(sample.tokens) - shared, capacity) for sample in samples)
    count = ranks * max(1, math.ceil(tokens / capacity / ranks))
    while True:
        packs: list[list[Sample]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for sample in longest_first:
            load, index = heapq.heappop(loads)
            packs[index].append(sample)
            heapq.heappush(loads, (load + len(sample.tokens) - shared, index))
        if all(load <= capacity or len(packs[index]) == 1 for load, index in loads):
            return packs
        count += ranks * math.ceil(count / ranks / 16)
