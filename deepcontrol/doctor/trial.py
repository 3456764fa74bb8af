"""Runs each path of training once, on a tiny random model, and measures it."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from deepcontrol.console import say
from deepcontrol.demo.tiny_model import write_tiny_model
from deepcontrol.doctor.findings import Finding, failure, verdict
from deepcontrol.training.answerable import finds_answer
from deepcontrol.training.loop import Trainer
from deepcontrol.training.run import train
from deepcontrol_core.config import load_settings
from deepcontrol_core.records import Request, Trajectory
from deepcontrol_core.settings import Settings

HEAD_SIZE = 64  # one that all of vLLM's attention kernels take
MAX_GAP = {"float32": 0.01, "bfloat16": 0.1}  # the mean log-probability gap that rounding can explain
TINY = (
    *("data.world=20", "data.hops=1", "data.validation_limit=2", "retrieval.encoder=words"),
    *("protocol.kind=rag", "protocol.top_k=2", "protocol.max_turns=1", "protocol.turn_tokens=32"),
    *("protocol.observation_tokens=128", "protocol.episode_tokens=640"),
    "learner.lr=1e-2",  # so large that an engine which kept old weights is far off
    *("train.steps=2", "train.questions=16", "train.patience=10", "train.deadline=600"),
)
ENGINE_FIX = "Lower rollout.gpu_memory if memory ran out. If vLLM failed, set rollout.engine=transformers."
SYNC_FIX = "Set rollout.sync=store. For CUDA IPC or NCCL in Docker, pass --ipc=host."
GAP_FIX = "Set rollout.sync=store or rollout.engine=transformers, and report this with `doctor --json`."
RETRIEVAL_FIX = "Check that Ray Serve can start here (`serve status`), and report this with `doctor --json`."
RESTORE_FIX = "Set TMPDIR to another disk. If it fails there too, report this with `doctor --json`."


def tiny_settings(settings: Settings, model: Path) -> Settings:
    """Writes a tiny model, and returns settings that train it with the device and layout of `settings`."""
    heads, tiny = 2 * settings.rollout.tensor_parallel, load_settings(None, TINY)
    width = heads * HEAD_SIZE
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": heads}
    write_tiny_model(model, [], 0, "llama", (), head_dim=HEAD_SIZE, **shape)
    kept = {
        key: getattr(settings.learner, key) for key in ("ranks", "lora", "critic", "recompute", "offload")
    }
    return replace(
        tiny,
        model=str(model),
        device=settings.device,
        dtype=settings.dtype,
        threads=settings.threads,
        rollout=settings.rollout,
        learner=replace(tiny.learner, **kept),
        train=replace(tiny.train, max_staleness=settings.train.max_staleness),
    )


def run_trial(settings: Settings, out: Path) -> list[Finding]:
    """Returns a finding for each path. After an error, the paths that would follow it are skipped."""
    findings: list[Finding] = []
    check, fix, start = "start", ENGINE_FIX, time.perf_counter()

    async def script(trainer: Trainer) -> None:
        nonlocal check, fix
        layout, seconds = trainer.layout, time.perf_counter() - start
        actors = f"{layout.workers} {layout.engine.kind} engine(s) and {layout.ranks} learner rank(s)"
        detail = f"{actors} on {layout.settings.device}, {layout.settings.dtype}, in {seconds:.0f} s"
        findings.append(Finding("start", "pass", detail))
        for name, (path, remedy) in PATHS.items():
            check, fix = name, remedy
            say(f"Checking: {check}")
            passed, detail = await path(trainer)
            findings.append(verdict(check, detail, None if passed else fix))
        check, fix = "stop", "Report this with `doctor --json`."

    try:
        train(settings, out, script)
    except Exception as error:
        findings.append(failure(check, error, fix))
    done = {finding.check for finding in findings}
    return findings + [Finding(name, "skip", f"{check} failed") for name in PATHS if name not in done]


async def _retrieval(trainer: Trainer) -> tuple[bool, str]:
    questions, start = trainer.inputs.train, time.perf_counter()
    hits = await asyncio.gather(*(finds_answer(q.question, q, trainer.job.retriever, 5) for q in questions))
    rate = len(hits) / (time.perf_counter() - start)
    return any(hits), f"{rate:,.0f} searches/s; {sum(hits)} of {len(hits)} found their answer"


async def _engine(trainer: Trainer) -> tuple[bool, str]:
    await _episodes(trainer)  # The first batch compiles kernels.
    start = time.perf_counter()
    logprobs = np.concatenate([episode.logprobs[episode.sampled] for episode in await _episodes(trainer)])
    rate = len(logprobs) / (time.perf_counter() - start)
    return bool(len(logprobs) and np.isfinite(logprobs).all()), f"{rate:,.0f} sampled tokens/s"


async def _weight_sync(trainer: Trainer) -> tuple[bool, str]:
    start = time.perf_counter()
    await trainer.sync.publish(1)
    way = "directly" if trainer.sync.direct else "through the object store"
    return _syncs_as_planned(trainer), f"The first weights went {way}, in {time.perf_counter() - start:.2f} s"


async def _learner(trainer: Trainer) -> tuple[bool, str]:
    await trainer.fit()
    last = trainer.journal.rows[-1]
    rate, norm = last["tokens"] * last["episodes"] / last["seconds_learn"], last.get("grad_norm") or 0
    return norm > 0, f"{rate:,.0f} tokens/s in step {last['step']}, with a gradient norm of {norm:.2g}"


async def _log_probabilities(trainer: Trainer) -> tuple[bool, str]:
    """Gives the learner new episodes, since those of a step may have been sampled from older weights."""
    episodes = await trainer.rewarded(await _episodes(trainer))
    metrics = await trainer.job.call("The learner: step", trainer.learner.call("step", episodes))
    gap, limit = metrics["logprob_gap"], MAX_GAP[trainer.settings.dtype]
    detail = f"After training, engine and learner differ by {gap:.2g} a token; the limit is {limit:g}"
    if not _syncs_as_planned(trainer):
        return False, f"{detail}. The direct transfer failed."
    return gap <= limit, detail


async def _checkpoint(trainer: Trainer) -> tuple[bool, str]:
    """The learner has taken a step since the last checkpoint, so restoring it must undo that step."""

    async def state() -> list[np.ndarray]:
        return [shard async for shard in trainer.learner.state()]

    def joined(shards: Iterable[np.ndarray]) -> bytes:
        return b"".join(shard.tobytes() for shard in shards)

    before, start = joined(await trainer.job.call("The learner: its state", state())), time.perf_counter()
    shards = list(trainer.journal.checkpoints.shards(trainer.journal.progress.step))
    for shard in shards:
        await trainer.job.call("The learner: restore", trainer.learner.call("restore", shard))
    seconds, saved = time.perf_counter() - start, joined(shards)
    is_exact = before != saved == joined(await trainer.job.call("The learner: its state", state()))
    outcome = "exactly" if is_exact else "wrongly"
    return is_exact, f"{len(saved) / 1e6:.1f} MB were saved, and restored {outcome} in {seconds:.2f} s"


async def _episodes(trainer: Trainer) -> list[Trajectory]:
    version, questions = trainer.rollouts.version, trainer.inputs.train[: trainer.settings.train.questions]
    requests = [Request(q, version=version, group=index, seed=index) for index, q in enumerate(questions)]
    return await trainer.rollouts.run_patiently(requests, trainer.settings.train.patience)


def _syncs_as_planned(trainer: Trainer) -> bool:
    """A run survives a failed direct transfer, but is slower from then on."""
    return trainer.sync.direct == (trainer.settings.rollout.sync == "direct")


PATHS = {
    "retrieval": (_retrieval, RETRIEVAL_FIX),
    "engine": (_engine, ENGINE_FIX),
    "weight sync": (_weight_sync, SYNC_FIX),
    "learner": (_learner, "Try dtype=float32, or learner.ranks=1 if NCCL failed (NCCL_DEBUG=INFO says why)."),
    "log-probabilities": (_log_probabilities, GAP_FIX),
    "checkpoint": (_checkpoint, RESTORE_FIX),
}
