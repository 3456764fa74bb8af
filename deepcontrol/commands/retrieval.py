"""Build an index and serve it."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from deepcontrol.cluster import connection
from deepcontrol.commands.data import AsJson
from deepcontrol.commands.serving import announce, check_address, stop_application
from deepcontrol.console import progress, say
from deepcontrol_core.errors import UserError

app = typer.Typer()

CorpusField = Annotated[
    str | None, Option(metavar="PATH", help="A table's field, as a dotted path such as a.b.0.")
]
MemoryGb = Annotated[
    float | None, Option(min=0, help="The memory that the index may use. By default, the machine's.")
]


@app.command()
def index(
    corpus: Annotated[list[Path], Argument(help="Corpus files, documents, or folders of them.")],
    out: Annotated[Path, Option(help="The index's folder. An index there is replaced at the very end.")],
    text_field: CorpusField = None,
    title_field: CorpusField = None,
    id_field: CorpusField = None,
    retriever: Annotated[
        str | None, Option(help="bm25 (the default), dense, hybrid or pyserini. A prebuilt index implies it.")
    ] = None,
    encoder: Annotated[
        str | None, Option(help="A sentence encoder's name or folder, or `words`. By default, E5-small.")
    ] = None,
    query_prefix: Annotated[str | None, Option(help="In place of the encoder's own.")] = None,
    passage_prefix: Annotated[str | None, Option(help="In place of the encoder's own.")] = None,
    pooling: Annotated[str | None, Option(help="mean, cls or lasttoken, in place of the encoder's.")] = None,
    vector_index: Annotated[str | None, Option(help="flat (exact; the default), hnsw or compressed.")] = None,
    effort: Annotated[int | None, Option(help="More raises an approximate index's recall (64).")] = None,
    language: Annotated[str | None, Option(help="BM25's stemmer (english), or `none`.")] = None,
    k1: Annotated[float | None, Option(help="BM25's term saturation (0.9).")] = None,
    b: Annotated[float | None, Option(help="BM25's length normalisation (0.4).")] = None,
    summary_words: Annotated[int | None, Option(help="The least words in a summary (20).")] = None,
    summary_characters: Annotated[int | None, Option(help="The most characters in one (220).")] = None,
    faiss_index: Annotated[
        list[Path] | None, Option(help="A prebuilt FAISS index of the corpus. Repeat it for parts, in order.")
    ] = None,
    lucene_index: Annotated[Path | None, Option(help="A prebuilt Lucene index of the corpus.")] = None,
    distribute: Annotated[
        bool | None, Option(help="Encode on all free GPUs or cores of Ray. On if RAY_ADDRESS is set.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Turn files or folders into trees and an index. After an interruption, run it again."""
    from retrieval_service.index.build import build_index
    from retrieval_service.rankers.hardware import share_cores
    from retrieval_service.readers.rows import CorpusFields

    share_cores()
    if faiss_index and not encoder:
        raise UserError(
            "Name the model that made the FAISS index: --encoder intfloat/e5-base-v2 for wiki-18."
        )
    if retriever is None and (faiss_index or lucene_index):
        retriever = "hybrid" if faiss_index and lucene_index else "dense" if faiss_index else "pyserini"
    options: dict = {
        "retriever": retriever,
        "encoder": encoder,
        "query_prefix": query_prefix,
        "passage_prefix": passage_prefix,
        "pooling": pooling,
        "vector_index": vector_index,
        "effort": effort,
        "language": language,
        "k1": k1,
        "b": b,
        "summary_words": summary_words,
        "summary_characters": summary_characters,
    }
    encodes = retriever in ("dense", "hybrid") and not faiss_index
    distribute = encodes and (not connection.is_private() if distribute is None else distribute)
    with connection.connect() if distribute else nullcontext():
        manifest = build_index(
            corpus,
            out,
            faiss_index=faiss_index or (),
            lucene_index=lucene_index,
            fields=CorpusFields(text_field, title_field, id_field),
            distribute=distribute,
            progress=progress,
            **{name: value for name, value in options.items() if value is not None},
        )
    say(f"Indexed {manifest.passages:,} passages of {manifest.documents:,} documents in {out}.")
    if (used := manifest.options).dense and used.pooling:
        say(f"Encoder: {used.pooling} pooling, prefixes {used.query_prefix!r} and {used.passage_prefix!r}.")
    if manifest.recall is not None:
        hint = " A larger --effort finds more." * (manifest.recall < 1)
        say(f"It finds {manifest.recall:.1%} of an exact search's top 10.{hint}")
    if as_json:
        print(manifest.model_dump_json())


@app.command("serve-retrieval")
def serve_retrieval(
    index: Annotated[Path | None, Argument(metavar="DIR", help="An index.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[str, Option(help="Any but loopback needs DEEPCONTROL_RETRIEVAL_TOKEN.")] = "127.0.0.1",
    name: Annotated[str, Option(help="Jobs on the same cluster can use it as the address.")] = "retrieval",
    replicas: Annotated[int, Option(min=1, help="How many always run.")] = 1,
    max_replicas: Annotated[int | None, Option(min=1, help="How many may run under load.")] = None,
    gpus: Annotated[int, Option(min=0, help="GPUs that each replica spreads the vectors over.")] = 0,
    gpu_search: Annotated[Literal["faiss", "torch"], Option(help="What runs a flat search there.")] = "faiss",
    threads: Annotated[int | None, Option(min=1, help="CPU threads for each replica.")] = None,
    memory_gb: MemoryGb = None,
    stop: Annotated[bool, Option("--stop", help="Remove the service from the cluster instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Deploy the retrieval service: on the cluster at RAY_ADDRESS to stay, else here until Ctrl-C."""
    from retrieval_service.calls import TOKEN_VARIABLE
    from retrieval_service.index.manifest import read_manifest

    if stop:
        return stop_application(name)
    # What can be refused before Ray's slow start.
    if index is None:
        raise UserError("Name the folder of the index to serve.")
    read_manifest(index)
    check_address(host, port, TOKEN_VARIABLE)
    with connection.connect():
        from retrieval_service.server.app import deploy

        url = deploy(
            index,
            name=name,
            port=port,
            host=host,
            replicas=replicas,
            max_replicas=max_replicas,
            gpus=gpus,
            gpu_search=gpu_search,
            threads=threads,
            memory_gb=memory_gb,
        )
        announce(url, name, "serve-retrieval", as_json, f"The API is described at {url}/docs.")
