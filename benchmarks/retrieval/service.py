"""The service against `simple`: 256 clients, each sending one new query at a time to `/retrieve`.

Both sides encode with E5-small in float32 and search the same vectors exactly. A batch shares one pass over
the vectors, so the ratio grows with the corpus; it is measured at two sizes, and the larger is the headline.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np

from benchmarks.retrieval.data import plain_queries, write_corpus, write_faiss
from deepcontrol.cluster import connection
from deepcontrol.console import say
from retrieval_service.calls import TOKEN_VARIABLE
from retrieval_service.index.build import build_index

CLIENTS, TOPK, WARM_UP = 256, 3, 16


async def load(url: str, queries: list[str]) -> tuple[dict[str, float], dict[str, list[str]]]:
    hits: dict[str, list[str]] = {}
    waits: list[float] = []
    patient = aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=patient) as session:

        async def client(todo: Iterator[str]) -> None:
            for query in todo:
                sent = time.perf_counter()
                body = {"queries": [query], "topk": TOPK, "return_scores": True}
                async with session.post(f"{url}/retrieve", json=body, raise_for_status=True) as response:
                    (ranking,) = (await response.json())["result"]
                waits.append(time.perf_counter() - sent)
                hits[query] = [entry["document"]["id"] for entry in ranking]

        await client(iter(queries[:WARM_UP]))
        waits.clear()
        shared, started = iter(queries[WARM_UP:]), time.perf_counter()
        await asyncio.gather(*(client(shared) for _ in range(CLIENTS)))
        rate = len(waits) / (time.perf_counter() - started)
    p50, p99 = np.percentile(waits, [50, 99]).tolist()
    return {"queries_per_second": rate, "p50_seconds": p50, "p99_seconds": p99}, hits


@contextmanager
def simple(corpus: Path, vectors: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", "benchmarks.retrieval.simple", corpus, vectors, listener.fileno()]
        server = subprocess.Popen(list(map(str, command)), pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        yield url
    finally:
        server.kill()
        server.wait()


def compare(passages: int, queries: list[str], folder: Path) -> dict[str, Any]:
    corpus, vectors, index = folder / "corpus.jsonl", folder / "flat.faiss", folder / "index"
    write_corpus(corpus, passages)
    write_faiss(vectors, corpus, passages)
    build_index([corpus], index, retriever="dense", faiss_index=[vectors])
    with simple(corpus, vectors) as url:  # alone on the machine: Ray is not running
        baseline, their_hits = asyncio.run(load(url, queries))
    with connection.connect():
        from retrieval_service.server.app import deploy

        ours, our_hits = asyncio.run(load(deploy(index, port=0), queries))
    same = float(np.mean([our_hits[query] == their_hits[query] for query in queries]))
    if same < 0.995:  # two scores can differ by less than a batch's rounding
        raise SystemExit(f"Only {same:.1%} of the queries got the same hits.")
    ratio = ours["queries_per_second"] / baseline["queries_per_second"]
    for name, side in ("simple", baseline), ("ours", ours):
        say(
            "{:,} passages, {}: {:.1f} queries/s, p50 {:.2f} s, p99 {:.2f} s".format(
                passages, name, *side.values()
            )
        )
    say(f"{ratio:.1f}x, with the same hits for {same:.1%} of the queries")
    return {"passages": passages, "ratio": ratio, "same_hits": same, "ours": ours, "simple": baseline}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--passages", type=int, nargs="+", help="corpus sizes, in place of the usual two")
    arguments = parser.parse_args()
    os.environ.pop(TOKEN_VARIABLE, None)
    queries = plain_queries(WARM_UP + CLIENTS * (4 if arguments.quick else 8))
    sizes = []
    for passages in arguments.passages or [10_000, 200_000 if arguments.quick else 2_000_000]:
        with tempfile.TemporaryDirectory() as folder:
            sizes.append(compare(passages, queries, Path(folder)))
    if arguments.json:
        print(json.dumps({"ratios": {"simple": sizes[-1]["ratio"]}, "sizes": sizes}))
