"""Which actors to start, and on what, from the cluster's resources unless the settings say."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from actors.engine import EngineOptions, longest_context
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import Settings


@dataclass(frozen=True)
class Layout:
    settings: Settings  # with its device and dtype decided
    engine: EngineOptions
    workers: int
    ranks: int  # of the learner
    worker_options: dict[str, Any]  # for Ray
    learner_options: dict[str, Any]


def plan_layout(settings: Settings, gpus: int, cores: int, training: bool = True) -> Layout:
    """`gpus` are those that the job can get; `cores`, one machine's."""
    rollout = settings.rollout
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    dtype = settings.dtype if settings.dtype != "auto" else "bfloat16" if on_gpu else "float32"
    kind = rollout.engine if rollout.engine != "auto" else "vllm" if on_gpu else "transformers"
    if kind == "vllm" and rollout.deterministic:
        raise UserError("rollout.deterministic needs rollout.engine=transformers.")
    if kind == "vllm" and not on_gpu and not find_spec("vllm"):
        raise UserError("vLLM is not installed. Run `make test-setup`, or set rollout.engine=transformers.")
    workers, ranks = rollout.workers or 1, (settings.learner.ranks or 1) if training else 0
    shares_gpu = on_gpu and gpus == 1 and workers == ranks == 1
    if on_gpu and not shares_gpu:
        workers = rollout.workers or max(
            1, gpus - ranks if settings.learner.ranks or not training else gpus // 4
        )
        ranks = ranks and (settings.learner.ranks or max(1, gpus - workers))
        if workers + ranks > gpus:
            raise UserError(
                f"{workers} rollout workers and {ranks} learner ranks need a GPU each, but {gpus} are free. "
                "Lower rollout.workers or learner.ranks, add GPUs, or set device=cpu."
            )
    settings = replace(settings, device="cuda" if on_gpu else "cpu", dtype=dtype)
    memory = rollout.gpu_memory or (0.3 if shares_gpu else 0.85)
    engine = EngineOptions(
        kind, settings.model, longest_context(settings), settings.device, dtype, memory, rollout.deterministic
    )

    def options(peers: int) -> dict[str, Any]:
        if on_gpu:
            return {"num_gpus": 0.5 if shares_gpu else 1}
        # Rollout and learning take turns, so each may use every core, unless they overlap.
        threads = max(1, cores // (workers + ranks if settings.train.max_staleness else max(peers, 1)))
        return {"runtime_env": {"env_vars": {"OMP_NUM_THREADS": str(settings.threads or threads)}}}

    return Layout(settings, engine, workers, ranks, options(workers), options(ranks))


def cluster_layout(settings: Settings, training: bool = True) -> Layout:
    import ray

    machines: list[Mapping[str, float]] = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores = int(min((machine["CPU"] for machine in machines if machine.get("CPU")), default=1))
    return plan_layout(settings, int(ray.available_resources().get("GPU", 0)), cores, training)
