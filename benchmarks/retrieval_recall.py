"""Supporting-passage recall for each back end, on any corpus whose questions have `supporting_ids`."""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from deepcontrol.console import progress, say
from deepcontrol_core.questions import read_questions
from retrieval_service.calls import Search
from retrieval_service.client import open_local
from retrieval_service.index.build import build_index
from retrieval_service.index.manifest import DEFAULT_ENCODER

BACK_ENDS: dict[str, dict[str, Any]] = {
    "bm25": {"retriever": "bm25"},
    "pyserini": {"retriever": "pyserini"},
    "hnsw": {"retriever": "dense", "vector_index": "hnsw"},
    "compressed": {"retriever": "dense", "vector_index": "compressed"},
    "hybrid": {"retriever": "hybrid"},
    "dense": {"retriever": "dense"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("-k", type=int, default=5)
    parser.add_argument("--back-ends", nargs="+", choices=BACK_ENDS, default=list(BACK_ENDS))
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--out", type=Path, help="build the dense indexes here, so that the vectors are kept")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    questions = [question for question in read_questions(arguments.questions) if question.supporting_ids]
    if not questions:
        parser.error(f"no question in {arguments.questions} has supporting_ids")
    searches = [Search(question.question, arguments.k) for question in questions]
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.back_ends:
            # Dense indexes replace one another in one folder, so the corpus is encoded once.
            dense = name not in ("bm25", "pyserini")
            out = (arguments.out or Path(scratch, "dense")) if dense else Path(scratch, name)
            options = {"encoder": arguments.encoder, "progress": progress, **BACK_ENDS[name]}
            manifest = build_index([arguments.corpus], out, **options)
            retriever, started = open_local(out), time.perf_counter()
            rankings = asyncio.run(retriever.call("retrieve", searches))
            rate = len(searches) / (time.perf_counter() - started)
            shares = [
                np.isin(question.supporting_ids, [found[0] for found in ranking]).mean()
                for question, ranking in zip(questions, rankings, strict=True)
            ]
            recall = float(np.mean(shares))
            results[name] = {"recall": recall, "queries_per_second": rate, "of_exact_top_10": manifest.recall}
            say(f"{name}: recall at {arguments.k} is {recall:.3f}, at {rate:,.0f} queries/s")
    if arguments.json:
        print(json.dumps({"questions": len(questions), "back_ends": results}))


if __name__ == "__main__":
    main()
