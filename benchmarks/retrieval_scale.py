"""What generated corpora of growing size cost to index and to serve. Linux only.

Memory is private memory: mapped files are shared between replicas, and the kernel can drop them.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.retrieval.data import corpus_queries, write_corpus, write_faiss
from deepcontrol.cluster import connection
from deepcontrol.console import say
from retrieval_service.client import connect
from retrieval_service.index.manifest import DEFAULT_ENCODER

KINDS = "bm25", "pyserini", "flat", "hnsw", "compressed"


def private_mb(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def measure_build(corpus: Path, out: Path, options: list[str]) -> dict[str, float]:
    started, peak = time.perf_counter(), 0.0
    build = subprocess.Popen([sys.executable, "-m", "deepcontrol", "index", corpus, "--out", out, *options])
    while build.poll() is None:
        peak = max(peak, private_mb(psutil.Process(build.pid)))
        time.sleep(0.02)
    if build.returncode:
        raise SystemExit(build.returncode)
    seconds = time.perf_counter() - started
    disk = sum(file.stat().st_size for file in out.rglob("*")) / 1e6
    return {"index_seconds": seconds, "index_peak_mb": peak, "disk_mb": disk}


def measure_service(index: Path) -> dict[str, float]:
    from retrieval_service.server.app import deploy
    from retrieval_service.server.deployment import remove

    async def search(queries: list[str]) -> None:
        await asyncio.gather(*(retriever.search(query, 5) for query in queries))

    first, *rest = corpus_queries(257)
    started = time.perf_counter()
    retriever = connect(deploy(index, name=index.name))
    asyncio.run(search([first]))
    ready = time.perf_counter()
    asyncio.run(search(rest))
    rate = len(rest) / (time.perf_counter() - ready)
    title = f"ServeReplica:{index.name}:"
    processes = (p for p in psutil.Process().children(recursive=True) if p.status() != psutil.STATUS_ZOMBIE)
    (memory,) = (private_mb(process) for process in processes if title in "".join(process.cmdline()))
    remove(index.name)
    return {"start_seconds": ready - started, "replica_mb": memory, "queries_per_second": rate}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--passages", type=int, nargs="+", help="in place of 200,000 and 2,000,000")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["bm25", "flat"])
    arguments = parser.parse_args()
    results: list[dict[str, Any]] = []
    for passages in arguments.passages or ([200_000] if arguments.quick else [200_000, 2_000_000]):
        with tempfile.TemporaryDirectory() as scratch:
            corpus, vectors = Path(scratch, "corpus.jsonl"), Path(scratch, "flat.faiss")
            write_corpus(corpus, passages)
            builds = {}
            for kind in arguments.kinds:
                options = ["--retriever", kind]
                if kind not in ("bm25", "pyserini"):
                    if not vectors.exists():
                        write_faiss(vectors, corpus, passages)
                    options = [
                        "--faiss-index",
                        str(vectors),
                        "--encoder",
                        DEFAULT_ENCODER,
                        "--vector-index",
                        kind,
                    ]
                builds[kind] = measure_build(corpus, Path(scratch, kind), options)
            with connection.connect():  # the first start-up includes Serve's own
                for kind, build in builds.items():
                    figures = build | measure_service(Path(scratch, kind))
                    say(
                        f"{passages:,} passages, {kind}: "
                        + ", ".join(f"{k} {v:.1f}" for k, v in figures.items())
                    )
                    results.append({"passages": passages, "kind": kind, **figures})
    if arguments.json:
        print(json.dumps({"results": results}))


if __name__ == "__main__":
    main()
