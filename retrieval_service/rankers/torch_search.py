"""Exact search in half precision, with torch alone."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

GROUP = 128
BLOCK = 4096 * GROUP  # vectors scored at once: 0.5 GB of scores for 512 queries
RESCORED = 2**17  # vectors gathered at once


class TorchSearch:
    """A top-k over all scores would cost more than the products, so it runs over groups' maxima first."""

    def __init__(self, vectors: np.ndarray, devices: Sequence[str]) -> None:
        self.shards = []
        bounds = np.linspace(0, len(vectors), len(devices) + 1).astype(int).tolist()
        for device, (first, stop) in zip(devices, pairwise(bounds), strict=True):
            shard = torch.empty((stop - first, vectors.shape[1]), dtype=torch.float16, device=device)
            for start in range(0, stop - first, RESCORED):
                part = vectors[first:stop][start : start + RESCORED]
                shard[start : start + len(part)] = torch.tensor(part, device=device)
            if len(shard):
                self.shards.append((first, shard))

    @torch.inference_mode()
    def __call__(self, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
        # Everything is sent, and every GPU is at work, before the first answer is waited for.
        copies = [torch.tensor(queries, device=shard.device) for _, shard in self.shards]
        found = [
            _search(shard, first, copy, depth)
            for (first, shard), copy in zip(self.shards, copies, strict=True)
        ]
        scores, rows = (
            torch.cat([part.cpu() for part in parts], dim=1) for parts in zip(*found, strict=True)
        )
        scores, places = scores.topk(min(depth, scores.shape[1]))
        return scores.numpy(), rows.gather(1, places).numpy()


def _search(
    shard: torch.Tensor, first: int, queries: torch.Tensor, depth: int
) -> tuple[torch.Tensor, torch.Tensor]:
    # Half-precision scores are coarse, so spare candidates are kept, and scored again in float32.
    keep, half, within = 2 * depth, queries.half(), torch.arange(GROUP, device=shard.device)
    kept_scores, kept_rows = [], []
    for start in range(0, len(shard), BLOCK):
        scores = half @ shard[start : start + BLOCK].T
        count = min(keep, scores.shape[1])
        if short := -scores.shape[1] % GROUP:
            scores = torch.nn.functional.pad(scores, (0, short), value=-torch.inf)
        maxima = scores.unflatten(1, (-1, GROUP)).amax(dim=2)
        groups = maxima.topk(min(keep, maxima.shape[1]), sorted=False).indices
        rows = (groups[..., None] * GROUP + within).flatten(1)
        scores, places = scores.gather(1, rows).topk(count, sorted=False)
        kept_scores.append(scores)
        kept_rows.append(start + rows.gather(1, places))
    scores, rows = torch.cat(kept_scores, dim=1), torch.cat(kept_rows, dim=1)
    rows = rows.gather(1, scores.topk(min(keep, scores.shape[1]), sorted=False).indices)
    step = max(RESCORED // keep, 1)
    parts = zip(rows.split(step), queries.split(step), strict=True)
    return torch.cat([(shard[some].float() @ ours[..., None])[..., 0] for some, ours in parts]), first + rows
