"""Exact search in batches of 512, against a plain top-k in torch, and against faiss-gpu if it is installed.

On a GPU it runs at wiki-18's size, which takes 32 GB of host memory, and 65 GB more with faiss-gpu. Without
one it runs at a small size, which checks the code and says nothing about speed.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from statistics import median

import numpy as np
import torch

from retrieval_service.rankers.torch_search import BLOCK, TorchSearch

BATCH, DEPTH, DIMENSIONS, WIKI_18 = 512, 32, 768, 21_015_324
ROUNDS = 7

Search = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def unit_vectors(count: int, device: str) -> np.ndarray:
    vectors = torch.empty(count, DIMENSIONS, dtype=torch.float16)
    for part in vectors.split(BLOCK):
        part.copy_(torch.nn.functional.normalize(torch.randn(part.shape, device=device)).half())
    return vectors.numpy()


def plain_search(vectors: torch.Tensor, queries: np.ndarray, depth: int) -> tuple[np.ndarray, np.ndarray]:
    half = torch.from_numpy(queries).to(vectors)
    tops = [(half @ block.T).topk(depth, sorted=False) for block in vectors.split(BLOCK)]
    rows = torch.cat([top.indices + index * BLOCK for index, top in enumerate(tops)], dim=1)
    scores, places = torch.cat([top.values for top in tops], dim=1).topk(depth)
    return scores.cpu().numpy(), rows.gather(1, places).cpu().numpy()


def sides(vectors: np.ndarray, device: str) -> Iterator[tuple[str, Search]]:
    ours = TorchSearch(vectors, [device])
    yield "ours", ours
    yield "plain", partial(plain_search, ours.shards[0][1])
    if device == "cuda" and find_spec("faiss"):
        from retrieval_service.rankers import gpu
        from retrieval_service.rankers.hardware import Hardware

        if gpu.has_faiss_gpu():
            yield "faiss", gpu.exact(vectors.astype(np.float32), Hardware(1, "faiss"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    passages = (WIKI_18 // 10 if arguments.quick else WIKI_18) if device == "cuda" else 1000
    queries = unit_vectors(BATCH, device).astype(np.float32)
    searches = dict(sides(unit_vectors(passages, device), device))
    tops = {name: search(queries, DEPTH)[1] for name, search in searches.items()}
    rates: dict[str, list[float]] = {name: [] for name in searches}
    for name, search in [*searches.items()] * ROUNDS:
        started = time.perf_counter()
        search(queries, DEPTH)
        rates[name].append(BATCH / (time.perf_counter() - started))
    rivals = [name for name in searches if name != "ours"]
    result = {
        "ratios": {name: median(rates["ours"]) / median(rates[name]) for name in rivals},
        "queries_per_second": {name: [min(own), median(own), max(own)] for name, own in rates.items()},
        "same_hits": {name: float(np.mean([*map(np.isin, tops["ours"], tops[name])])) for name in rivals},
        "passages": passages,
    }
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
