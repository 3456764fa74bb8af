"""Which actors to start, and on what, from the cluster's resources unless the settings say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from actors.engines.interface import EngineOptions, longest_context
from deepcontrol.cluster import machines
from deepcontrol.cluster.connection import HUGE_PAGES
from deepcontrol.cluster.machines import ROLE, ROLES, Machine
from deepcontrol.console import say, warn
from deepcontrol_core.errors import UserError
from deepcontrol_core.kernels import cpu_has_bfloat16
from deepcontrol_core.settings import Settings

CPU = 0.01  # for each actor: enough to keep it off a machine that offers none, such as a head
ACTORS_A_CORE = 4  # of each kind, on CPUs; each holds a copy of the model
AWAKE_SHARE = 0.3  # of a GPU, for an engine that runs while the learner on it does
MORE_GPUS = (
    "Lower rollout.workers or learner.ranks, add GPUs (on a cluster, raise max_workers), or set device=cpu."
)
NO_ROLE = {ROLE: f"!in({','.join(ROLES)})"}


@dataclass(frozen=True)
class Layout:
    settings: Settings  # with its device, dtype, colocation and way of syncing decided
    engine: EngineOptions
    workers: int
    ranks: int  # of the learner
    worker_options: dict[str, Any]  # for Ray
    learner_options: dict[str, Any]


def plan_layout(settings: Settings, gpus: int, cores: int, training: bool = True) -> Layout:
    """`gpus` are those that the job can get; `cores`, one machine's."""
    rollout = settings.rollout
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    dtype = (
        settings.dtype
        if settings.dtype != "auto"
        else "bfloat16"
        if on_gpu or cpu_has_bfloat16()
        else "float32"
    )
    kind = rollout.engine if rollout.engine != "auto" else "vllm" if on_gpu else "transformers"
    if kind == "vllm" and rollout.deterministic:
        raise UserError("rollout.deterministic needs rollout.engine=transformers.")
    if kind == "vllm" and not on_gpu and not find_spec("vllm"):
        raise UserError("vLLM is not installed. On a CPU, set rollout.engine=transformers.")
    if rollout.tensor_parallel > 1 and kind != "vllm":
        raise UserError("rollout.tensor_parallel needs rollout.engine=vllm.")
    colocate = on_gpu and training and _colocates(settings, gpus)
    workers, ranks = rollout.workers or 1, (settings.learner.ranks or 1) if training else 0
    if on_gpu:
        workers, ranks = _pairs(settings, gpus) if colocate else _split(settings, gpus, training)
    sleeps = colocate and not settings.train.max_staleness
    rollout = replace(
        rollout,
        colocate=colocate,
        sync=rollout.sync if rollout.sync != "auto" else "direct" if on_gpu else "store",
        gpu_memory=rollout.gpu_memory or (AWAKE_SHARE if colocate and not sleeps else None),
    )
    settings = replace(settings, device="cuda" if on_gpu else "cpu", dtype=dtype, rollout=rollout)
    engine = EngineOptions(
        kind,
        settings.model,
        longest_context(settings),
        settings.device,
        dtype,
        rollout.gpu_memory or EngineOptions.gpu_memory,
        rollout.deterministic,
        rollout.tensor_parallel,
        sleeps,
    )

    def options(peers: int, size: int) -> dict[str, Any]:
        if on_gpu:
            return {"num_cpus": CPU, "num_gpus": 0.5 if colocate else size}
        # Rollout and learning take turns, so each may use every core, unless they overlap.
        threads = max(1, cores // (workers + ranks if settings.train.max_staleness else max(peers, 1)))
        variables = {"OMP_NUM_THREADS": str(settings.threads or threads), **HUGE_PAGES}
        return {"num_cpus": CPU, "runtime_env": {"env_vars": variables}}

    return Layout(
        settings, engine, workers, ranks, options(workers, rollout.tensor_parallel), options(ranks, 1)
    )


def _colocates(settings: Settings, gpus: int) -> bool:
    """Without overlap, rollout and learning take turns, so GPUs of their own would idle half the time."""
    rollout = settings.rollout
    if rollout.colocate is not None or rollout.tensor_parallel > 1:
        return bool(rollout.colocate)
    if gpus == 1:
        return (rollout.workers or 1) == (settings.learner.ranks or 1) == 1
    return not (rollout.workers or settings.learner.ranks or settings.train.max_staleness)


def _pairs(settings: Settings, gpus: int) -> tuple[int, int]:
    asked = {settings.rollout.workers, settings.learner.ranks} - {None}
    if len(asked) > 1:
        raise UserError("With rollout.colocate, rollout.workers and learner.ranks must be equal. Set one.")
    if (count := next(iter(asked), None) or max(gpus, 1)) > gpus:
        raise UserError(f"The job needs {count} GPU(s), but {gpus} are free. {MORE_GPUS}")
    return count, count


def _split(settings: Settings, gpus: int, training: bool) -> tuple[int, int]:
    size, ranks = settings.rollout.tensor_parallel, settings.learner.ranks if training else 0
    workers = settings.rollout.workers or max(1, (gpus // 4 if ranks is None else gpus - ranks) // size)
    ranks = max(1, gpus - workers * size) if ranks is None else ranks
    if workers * size + ranks > gpus:
        raise UserError(
            f"{workers} rollout workers and {ranks} learner ranks need {workers * size + ranks} GPUs, "
            f"but {gpus} are free. {MORE_GPUS}"
        )
    return workers, ranks


def place(settings: Settings, cluster: Sequence[Machine], training: bool = True) -> Layout:
    """A role runs on the machines labelled with it or, if there are none, on those with no role."""
    rollout = _pool(cluster, "rollout")
    learner = _pool(cluster, "learner") if training else rollout
    if settings.device == "auto":  # GPUs that are busy or yet to start must not mean training on a CPU
        settings = replace(settings, device="cuda" if any(m.gpus for m in rollout + learner) else "cpu")
    workers, ranks = settings.rollout.workers, settings.learner.ranks
    size, colocate = settings.rollout.tensor_parallel, settings.rollout.colocate
    if settings.device == "cuda" and size > max(1, *(machine.gpus for machine in rollout)):
        raise UserError(f"rollout.tensor_parallel is {size}, but no rollout machine has so many GPUs.")
    if settings.device == "cpu":
        gpus, cores = 0, sum(machine.cores for machine in cluster)
        if max(workers or 1, ranks or 1) > ACTORS_A_CORE * cores:
            raise UserError(
                f"There are {cores} cores, for at most {ACTORS_A_CORE * cores} rollout.workers or "
                "learner.ranks. One worker runs many episodes at once."
            )
    elif rollout == learner:
        apart = (workers or 1) * size + ((ranks or 1) if training else 0)
        gpus = _gpus(rollout, (workers or ranks or 1) if colocate else apart)
    elif colocate:
        raise UserError(f"The {ROLE} labels keep rollout and learner apart. Set rollout.colocate=false.")
    else:
        workers = _pinned(rollout, "rollout", "rollout.workers", workers, size)
        ranks = _pinned(learner, "learner", "learner.ranks", ranks, 1)
        gpus = workers * size + ranks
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


def _pinned(pool: Sequence[Machine], role: str, setting: str, wanted: int | None, size: int) -> int:
    least = (wanted or 1) * size
    if (gpus := _gpus(pool, least)) < least:
        raise UserError(
            f"The {role} needs {least} GPU(s), but {gpus} are free on its machines. "
            f"Lower {setting}, give more machines the label {ROLE}={role}, or set device=cpu."
        )
    return wanted or gpus // size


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
