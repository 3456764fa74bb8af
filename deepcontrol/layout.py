"""Which actors to start, and on what, from the cluster's resources unless the settings say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from actors.engine import EngineOptions, longest_context
from deepcontrol import machines
from deepcontrol.console import say, warn
from deepcontrol.machines import ROLE, ROLES, Machine
from deepcontrol_core.errors import UserError
from deepcontrol_core.settings import Settings

CPU = 0.01  # for each actor: enough to keep it off a machine that offers none, such as a head
NO_ROLE = {ROLE: f"!in({','.join(ROLES)})"}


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
                "Lower rollout.workers or learner.ranks, add GPUs (or max_workers), or set device=cpu."
            )
    settings = replace(settings, device="cuda" if on_gpu else "cpu", dtype=dtype)
    memory = rollout.gpu_memory or (0.3 if shares_gpu else 0.85)
    engine = EngineOptions(
        kind, settings.model, longest_context(settings), settings.device, dtype, memory, rollout.deterministic
    )

    def options(peers: int) -> dict[str, Any]:
        if on_gpu:
            return {"num_cpus": CPU, "num_gpus": 0.5 if shares_gpu else 1}
        # Rollout and learning take turns, so each may use every core, unless they overlap.
        threads = max(1, cores // (workers + ranks if settings.train.max_staleness else max(peers, 1)))
        variables = {"OMP_NUM_THREADS": str(settings.threads or threads)}
        return {"num_cpus": CPU, "runtime_env": {"env_vars": variables}}

    return Layout(settings, engine, workers, ranks, options(workers), options(ranks))


def place(settings: Settings, cluster: Sequence[Machine], training: bool = True) -> Layout:
    """A role runs on the machines labelled with it or, if there are none, on those with no role."""
    rollout = _pool(cluster, "rollout")
    learner = _pool(cluster, "learner") if training else rollout
    if settings.device == "auto":  # GPUs that are busy or yet to start must not mean training on a CPU
        settings = replace(settings, device="cuda" if any(m.gpus for m in rollout + learner) else "cpu")
    workers, ranks = settings.rollout.workers, settings.learner.ranks
    if settings.device == "cpu":
        gpus = 0
    elif rollout == learner:
        gpus = _gpus(rollout, (workers or 1) + ((ranks or 1) if training else 0))
    else:
        workers = _pinned(rollout, "rollout", "rollout.workers", workers)
        ranks = _pinned(learner, "learner", "learner.ranks", ranks)
        gpus = workers + ranks
    sized = replace(
        settings,
        rollout=replace(settings.rollout, workers=workers),
        learner=replace(settings.learner, ranks=ranks),
    )
    layout = plan_layout(sized, gpus, min(machine.cores for machine in rollout + learner), training)
    if not any(machine.role for machine in cluster):
        return layout
    return replace(
        layout,
        worker_options=layout.worker_options | _selectors(rollout),
        learner_options=layout.learner_options | _selectors(learner),
    )


def _pool(cluster: Sequence[Machine], role: str) -> list[Machine]:
    for label in (role, None):
        if pool := [machine for machine in cluster if machine.cores and machine.role == label]:
            return pool
    raise UserError(
        f"No machine can run the {role}: each offers no CPU, or has another {ROLE} label. "
        "Add a worker machine; `ray status` lists those that have joined."
    )


def _gpus(pool: Sequence[Machine], least: int) -> int:
    """Those that are free, and no more new machines than it takes to have `least`, since they cost money."""
    gpus = sum(machine.free_gpus for machine in pool if machine.running)
    for machine in pool:
        if gpus < least and not machine.running:
            gpus += machine.gpus
    return gpus


def _pinned(pool: Sequence[Machine], role: str, setting: str, wanted: int | None) -> int:
    if (gpus := _gpus(pool, wanted or 1)) < (wanted or 1):
        raise UserError(
            f"The {role} needs {wanted or 1} GPU(s), but {gpus} are free on its machines. "
            f"Lower {setting}, give more machines the label {ROLE}={role}, or set device=cpu."
        )
    return wanted or gpus


def _selectors(pool: Sequence[Machine]) -> dict[str, Any]:
    if not (role := pool[0].role):
        return {"label_selector": NO_ROLE}
    # If its machines are lost, an actor moves to one with no role, unless the autoscaler can add its own.
    fallback = [{"label_selector": NO_ROLE}] if all(machine.running for machine in pool) else None
    return {"label_selector": {ROLE: role}, "fallback_strategy": fallback}


def cluster_layout(settings: Settings, training: bool = True) -> Layout:
    running, config = machines.running_machines(), machines.launch_config()
    if absent := machines.absent_machines(config, running):
        problem = f"{absent} of the cluster's {absent + len(running)} machines have not joined"
        if settings.device == "auto" and not any(machine.gpus for machine in running):
            raise UserError(f"{problem}, and the rest have no GPU. Wait (`ray status`), or set device=cpu.")
        warn(f"{problem}, so this job is sized without them.")
    layout = place(settings, running + machines.spare_machines(config, running), training)
    needed = sum(
        count * options.get("num_gpus", 0)
        for count, options in (
            (layout.workers, layout.worker_options),
            (layout.ranks, layout.learner_options),
        )
    )
    if needed > sum(machine.free_gpus for machine in running if machine.role != "retrieval"):
        say(f"The autoscaler has to start machines for {needed:g} GPU(s); `ray status` shows how far it is.")
    return layout
