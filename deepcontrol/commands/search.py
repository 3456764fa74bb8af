"""Search an index or a running service."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from deepcontrol.commands.data import AsJson
from deepcontrol.commands.retrieval import MemoryGb
from deepcontrol.console import printable, say

app = typer.Typer()


@app.command()
def search(
    where: Annotated[str, Argument(metavar="DIR_OR_URL", help="An index, or a running service.")],
    query: str,
    k: Annotated[int, Option("-k", min=1, help="How many sources.")] = 5,
    memory_gb: MemoryGb = None,
    as_json: AsJson = False,
) -> None:
    """Look something up."""
    from retrieval_service.client import connect, open_local

    is_address = ":" in where and not Path(where).exists()
    retriever = connect(where, retries=2) if is_address else open_local(Path(where), memory_gb=memory_gb)
    hits = asyncio.run(retriever.search(query, k))
    if as_json:
        print(json.dumps([asdict(hit) for hit in hits]))
    elif not hits:
        say("Nothing matches.")
    else:
        for rank, hit in enumerate(hits, 1):
            best = hit.passages[0]
            lines = f"{rank}. {hit.title} ({hit.score:.3f})", f"   [{best.corpus_id}] {best.text}"
            print(*(printable(line).replace("\n", " ") for line in lines), sep="\n")
