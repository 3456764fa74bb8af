"""Exact search alone, FAISS against torch, in batches of 512.

With GPUs, at wiki-18's size, which takes 65 GB of memory for the random vectors. Without, it runs both on
the CPU at a small size, which checks the code and says nothing about speed.
"""

import argparse
import json
import time

import numpy as np
import torch

from benchmarks.retrieval.data import unit_vectors
from deepcontrol.console import say
from retrieval_service.calls import DEPTHS
from retrieval_service.rankers import gpu, nearest
from retrieval_service.rankers.hardware import Hardware

BATCH, DIMENSIONS, WIKI_18 = 512, 768, 21_015_324


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--gpus", type=int, default=min(torch.cuda.device_count(), 1))
    arguments = parser.parse_args()
    gpus = arguments.gpus
    if gpus and not gpu.has_faiss_gpu():
        parser.error("this FAISS has no GPU support; install faiss-gpu")
    passages = (WIKI_18 // 10 if arguments.quick else WIKI_18) if gpus else 1000
    vectors, queries = unit_vectors(passages, DIMENSIONS, 0), unit_vectors(BATCH, DIMENSIONS, 1)
    rounds, rates, tops = 10 if gpus else 1, {}, {}
    for engine in "faiss", "torch":
        if gpus:
            search = gpu.exact(vectors, Hardware(gpus, engine))
        else:
            search = nearest.exact(vectors) if engine == "faiss" else gpu.TorchSearch(vectors, ["cpu"])
        tops[engine] = search(queries, DEPTHS[0])[1]
        started = time.perf_counter()
        for _ in range(rounds):
            search(queries, DEPTHS[0])
        rates[engine] = rounds * BATCH / (time.perf_counter() - started)
        say(f"{engine}: {rates[engine]:,.0f} queries/s over {passages:,} vectors, on {gpus} GPUs")
        del search
    same = float(np.mean([np.isin(a, b) for a, b in zip(*tops.values(), strict=True)]))
    say(f"They agree on {same:.2%} of the hits.")
    if arguments.json:
        ratios = {"faiss": rates["torch"] / rates["faiss"]}
        print(json.dumps({"ratios": ratios, "queries_per_second": rates, "same_hits": same, "gpus": gpus}))


if __name__ == "__main__":
    main()
