"""What can be known about a run before a GPU is spent on it."""

import asyncio
import random
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from deepcontrol.cluster import connection
from deepcontrol.cluster.hosts import smallest_gpu
from deepcontrol.cluster.layout import Layout, cluster_layout
from deepcontrol.runs.model_folder import model_config
from deepcontrol.training.answerable import explain_misses, finds_answer
from deepcontrol.training.inputs import Inputs, prepare_inputs
from deepcontrol_core.errors import RetrievalError, UserError
from deepcontrol_core.evidence import Retriever
from deepcontrol_core.protocol import ACTIONS
from deepcontrol_core.scores import normalize
from deepcontrol_core.settings import Settings

if TYPE_CHECKING:
    from learner.memory import Memory

SAMPLE, QUICK_SAMPLE = 500, 64  # questions searched for by `check`, and at the start of `train`
REACH_SECONDS = 30


def check(settings: Settings) -> list[str]:
    """The findings. Anything that would stop the run is raised instead."""
    connection.prepare_environment()
    from retrieval_service.client import connect, open_local

    async def findings(inputs: Inputs) -> list[str]:
        retrieval, (layout, memory) = inputs.settings.retrieval, layout_and_memory(inputs.settings)
        await require_reachable(inputs.settings)
        address = retrieval.address or "none"
        retriever = open_local(Path(retrieval.index)) if retrieval.index else connect(address)
        try:
            await require_encoder(inputs, retriever)
            return [describe_layout(layout, memory), *await describe_data(inputs, retriever, SAMPLE)]
        finally:
            await retriever.close()

    with TemporaryDirectory(prefix="deepcontrol-check-") as folder:
        inputs = prepare_inputs(settings, Path(folder))
        with nullcontext() if connection.is_absent() else connection.connect():
            return asyncio.run(findings(inputs))


async def require_reachable(settings: Settings) -> None:
    """The retriever's address, from every machine that may run an actor."""
    from retrieval_service.client import connect

    if not (address := settings.retrieval.address):
        return
    retriever = connect(address, deadline=REACH_SECONDS)
    if connection.is_absent():
        if problem := await asyncio.to_thread(_problem_here, retriever):
            raise UserError(problem)
        return
    import ray

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    look = ray.remote(num_cpus=0)(_problem_here)
    tasks = [look.options(label_selector={"ray.io/node-id": n["NodeID"]}).remote(retriever) for n in nodes]
    for node, problem in zip(nodes, await asyncio.gather(*tasks), strict=True):
        if problem:
            is_loopback = urlsplit(address).hostname in ("127.0.0.1", "localhost", "::1")
            hint = " A loopback URL reaches one machine only: use the service's name." * (len(nodes) > 1)
            raise UserError(f"On {node['NodeManagerAddress']}, {problem}{hint if is_loopback else ''}")


def _problem_here(retriever: Retriever) -> str | None:
    async def search() -> None:
        try:
            await retriever.search("ready", 1)
        finally:
            await retriever.close()

    try:
        asyncio.run(search())
    except (RetrievalError, UserError) as error:
        return f"retrieval.address does not answer. {error}"
    return None


async def require_encoder(inputs: Inputs, retriever: Retriever) -> None:
    """Embeds one passage. Novelty would otherwise first load the encoder long after the run has begun."""
    control = inputs.settings.control
    if "search" in ACTIONS[inputs.settings.protocol.kind] and (any(control.schedule) or control.monitor):
        for hit in await retriever.search(inputs.train[0].question, 1):
            await retriever.vectors([hit.passages[0].id])


def layout_and_memory(settings: Settings) -> tuple[Layout, Memory]:
    from learner.memory import plan_memory, room_here

    layout = cluster_layout(settings)
    gpu = smallest_gpu() if layout.settings.device == "cuda" else None
    room = room_here(layout.settings, layout.ranks, gpu)
    memory = plan_memory(layout.settings, layout.ranks, room)
    if layout.engine.sleeps and not memory.leaves_engine_room and settings.rollout.sync == "auto":
        slower = replace(layout.settings, rollout=replace(layout.settings.rollout, sync="store"))
        layout, memory = replace(layout, settings=slower), plan_memory(slower, layout.ranks, room)
    least = max(memory.state, (memory.resident + memory.engine) * layout.engine.sleeps)
    if gpu and least > gpu:
        raise UserError(
            f"{settings.model} needs at least {least / 1e9:.0f} GB on each GPU, but the smallest has "
            f"{gpu / 1e9:.0f}. {_ways_to_fit(settings)}"
        )
    if layout.engine.sleeps and not settings.rollout.gpu_memory:
        layout = replace(layout, engine=replace(layout.engine, reserved=memory.resident))
    return layout, memory


def describe_layout(layout: Layout, memory: Memory) -> str:
    settings = layout.settings
    text = (
        f"{layout.workers} rollout worker(s) on {layout.engine.kind} and {layout.ranks} learner rank(s), "
        f"{settings.device}{', colocated' * bool(settings.rollout.colocate)}, {settings.dtype}. "
        f"A rank needs about {memory.total / 1e9:.1f} GB: {memory.state / 1e9:.1f} of weights and optimiser, "
        f"{memory.activations / 1e9:.1f} of activations for {memory.pack_tokens:,} tokens with "
        f"{memory.recomputed} layer(s) recomputed. A checkpoint takes {memory.checkpoint / 1e9:.1f} GB."
    )
    text += f"\n{describe_paths(layout, memory)}"
    if memory.total > memory.room or (layout.engine.sleeps and not memory.leaves_engine_room):
        text += f"\nWARNING: a rank can count on only {memory.room / 1e9:.0f} GB. {_ways_to_fit(settings)}"
    return text


def describe_paths(layout: Layout, memory: Memory) -> str:
    """Says how the probes decided that the learner and the transformers engine will run the model."""
    text = "The learner packs episodes and shares their prompt."
    if memory.why_not_packed:
        text = f"The learner runs each episode alone, which is slower. In a pack, {memory.why_not_packed}."
    if layout.engine.kind != "transformers":
        return text
    from actors.engines.probe import why_not_batched

    if reason := why_not_batched(model_config(layout.settings.model)):
        return f"{text} The engine runs one request at a time. In a batch, {reason}."
    return f"{text} The engine batches requests."


def _ways_to_fit(settings: Settings) -> str:
    if settings.learner.lora:  # Every rank holds the whole model, so more GPUs alone would not help.
        return "Set rollout.colocate=false on two GPUs or more, or take a smaller model."
    return "Set learner.lora=16, learner.critic=shared or, on GPUs, learner.offload=true; or add GPUs."


async def describe_data(inputs: Inputs, retriever: Retriever, sample: int) -> list[str]:
    train, validation, protocol = inputs.train, inputs.validation, inputs.settings.protocol
    findings = [f"{len(train):,} training questions and {len(validation):,} for validation."]
    known = {normalize(question.question) for question in train} if validation else set()
    if both := [question.question for question in validation if normalize(question.question) in known]:
        examples = ", ".join(map(repr, both[:5]))
        findings.append(
            f"WARNING: {len(both):,} validation questions are also trained on, such as {examples}."
        )
    if protocol.kind != "direct":
        questions = random.Random(0).sample(train, min(sample, len(train)))
        hits = await asyncio.gather(
            *(finds_answer(q.question, q, retriever, protocol.top_k) for q in questions)
        )
        missed = [question for question, hit in zip(questions, hits, strict=True) if not hit]
        findings.append(
            f"{'' if any(hits) else 'WARNING: '}Searching for the question itself puts the answer in the top "
            f"{protocol.top_k} for {sum(hits) / len(questions):.0%} of {len(questions)} training questions."
            + (f" {await explain_misses(missed, retriever, protocol.top_k)}" if missed else "")
        )
    return findings
