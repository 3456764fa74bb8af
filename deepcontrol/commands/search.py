"""`search` and `tree`, which show what an index holds."""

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
from deepcontrol.shipped import find_config
from deepcontrol_core.errors import UserError
from deepcontrol_core.evidence import Retriever

app = typer.Typer()


@app.command()
def search(
    where: Annotated[str, Argument(metavar="DIR_OR_URL", help="An index, or a running service.")],
    query: str,
    k: Annotated[
        int | None, Option("-k", min=1, help="How many sources; by default 5, or as many as the agent gets.")
    ] = None,
    as_agent: Annotated[bool, Option(help="Print exactly what an agent's search would show.")] = False,
    model: Annotated[
        str | None, Option(help="With --as-agent, the run or model whose protocol and tokenizer apply.")
    ] = None,
    memory_gb: MemoryGb = None,
    as_json: AsJson = False,
) -> None:
    """Look something up."""
    from deepcontrol_core.config import load_settings
    from retrieval_service.client import connect, open_local

    is_address = ":" in where and not Path(where).exists()
    retriever = connect(where, retries=2) if is_address else open_local(Path(where), memory_gb=memory_gb)
    if as_agent or model:
        name = model or load_settings(find_config("granite-350m")).model
        source = f"retrieval.{'address' if is_address else 'index'}={json.dumps(where)}"
        text = _as_agent(name, [source, *[f"protocol.top_k={k}"] * bool(k)], retriever, query)
        print(json.dumps(text) if as_json else printable(text))
        return
    hits = asyncio.run(retriever.search(query, k or 5))
    if as_json:
        print(json.dumps([asdict(hit) for hit in hits]))
    elif not hits:
        say("Nothing matches.")
    else:
        for rank, hit in enumerate(hits, 1):
            best = hit.passages[0]
            lines = f"{rank}. {best.place} ({hit.score:.3f})", f"   [{best.corpus_id}] {best.text}"
            print(*(printable(line).replace("\n", " ") for line in lines), sep="\n")


@app.command()
def tree(
    index: Annotated[Path, Argument(help="An index.")],
    document: Annotated[str, Argument(help="A document's title, or words that find it.")],
) -> None:
    """Print a document's sections, and the start of each passage."""
    from retrieval_service.client import open_local
    from retrieval_service.index.outline import outline

    if not (hits := asyncio.run(open_local(index).search(document, 50))):
        raise UserError(f"No document of {index} matches {document!r}.")
    hit = next((hit for hit in hits if hit.title.casefold() == document.casefold()), hits[0])
    print(*map(printable, outline(index, hit.id)), sep="\n")


def _as_agent(name: str, overrides: list[str], retriever: Retriever, query: str) -> str:
    from actors.chat import Chat, load_tokenizer
    from actors.view import EvidenceView
    from deepcontrol.agent.source import agent_settings

    settings = agent_settings(name, overrides)
    chat = Chat(load_tokenizer(settings.model), settings.protocol)
    return asyncio.run(EvidenceView(retriever, chat).search(query, chat.protocol.observation_tokens)).text
