"""Judges each machine's software and hardware, and whether a config's model fits them."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from actors.engines.interface import EngineOptions
from deepcontrol.cluster.hosts import Host
from deepcontrol.doctor.findings import Finding, verdict
from deepcontrol.training.check import describe_layout, layout_and_memory
from deepcontrol_core.settings import Settings

LEAST_DISK = 2e9  # for Ray's logs and compiled kernels


def judge_host(host: Host, first: Host, settings: Settings) -> Iterator[Finding]:
    """`first` is the machine whose versions the others should have."""
    on_gpu, at = host.offers_gpus and settings.device != "cpu", f"{host.address}: "
    versions = at + ", ".join(f"{name} {number}" for name, number in host.versions.items())
    if on_gpu and settings.rollout.engine != "transformers" and "vllm" not in host.versions:
        yield verdict("versions", versions, "Install deepcontrol[gpu], or set rollout.engine=transformers.")
    else:
        unlike = [
            name for name, number in host.versions.items() if first.versions.get(name, number) != number
        ]
        fix = f"Install the same {', '.join(unlike)} as on {first.address}." if unlike else None
        yield verdict("versions", versions, fix, "warn")

    fix = "Make room there, or set TMPDIR to a larger place." if host.free_disk < LEAST_DISK else None
    yield verdict("disk", f"{at}{host.free_disk / 1e9:,.0f} GB free in the temporary directory", fix)
    if not on_gpu:
        yield Finding("driver, compiler", "skip", f"{at}no GPU is used")
        return
    driver = host.gpus[0].driver if host.gpus else "unknown"
    yield verdict("driver", f"{at}{driver}, for torch's CUDA {host.torch_cuda}", host.driver_problem)
    yield verdict("compiler", f"{at}{host.compiler or 'none'}", host.compiler_problem)
    share = settings.rollout.gpu_memory or EngineOptions.gpu_memory
    for number, gpu in enumerate(host.gpus):
        name = f"{at}GPU {number}, {gpu.name}"
        if gpu.memory is None or gpu.free is None:
            yield Finding("GPU memory", "skip", f"{name}, does not report its memory")
            continue
        fix = f"vLLM takes {share:.0%}. End what `nvidia-smi` lists, or lower rollout.gpu_memory."
        detail = f"{name}, {gpu.free / 1e9:.0f} of {gpu.memory / 1e9:.0f} GB free"
        yield verdict("GPU memory", detail, fix if gpu.free < share * gpu.memory else None, "warn")


def judge_plan(settings: Settings) -> Iterator[Finding]:
    """Reads the model's config, and none of its weights."""
    layout, memory = layout_and_memory(settings)
    plan, _, warning = describe_layout(layout, memory).partition("\nWARNING: ")
    yield verdict("memory plan", plan, warning or None)

    train = settings.train
    if "://" not in (train.storage or ""):
        place = Path(train.storage or ".").resolve()
        free = shutil.disk_usage(next(folder for folder in (place, *place.parents) if folder.exists())).free
        needed = memory.checkpoint * min(train.steps, train.keep + 2)  # with the best, and one being written
        detail = f"Checkpoints take up to {needed / 1e9:,.1f} GB, and {place} has {free / 1e9:,.0f} GB free"
        fix = "Lower train.keep, or put --out or train.storage on a larger disk."
        yield verdict("checkpoint disk", detail, fix if needed > free else None, "warn")
