"""The learner's estimate of its memory, which `deepcontrol check` prints, against its real peak."""

import asyncio
import multiprocessing
import os
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import psutil
import torch

from benchmarks.speed import workload
from deepcontrol_core.settings import ProtocolSettings
from learner.learner import Learner
from learner.ranks import Ranks

VARIANTS: dict[str, dict[str, Any]] = {
    "ppo": {"recompute": False},
    "recompute": {"recompute": True},
    "lora": {"lora": 16, "recompute": False},
    "value_head": {"critic": "shared", "recompute": False},
}


def measure(model: str, options: dict[str, Any]) -> dict[str, float]:
    """In GB. Two updates on one episode each, so that the optimiser's state is there for the second."""
    import peft  # noqa: F401  # its code is no part of the peak

    script = workload.scripts(1, seed=0)[0]
    (episode,) = asyncio.run(workload.roll_out(None, [script]))
    settings = workload.settings_for(model, pack_tokens=len(episode.tokens), mini_batch=1, **options)
    settings = replace(settings, protocol=ProtocolSettings(episode_tokens=len(episode.tokens)))
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    try:
        learner = Learner(settings, Ranks(settings.device, settings.dtype))
        learner.step([episode, episode])
    finally:
        done.set()
    peak = torch.cuda.max_memory_allocated() if workload.ON_GPU else max(sizes) - sizes[0]
    return {"estimate": learner.memory.total / 1e9, "peak": peak / 1e9}


def main() -> None:
    arguments, result = workload.parser_for(__doc__).parse_args(), {}
    # So that a process's size follows its live tensors, and not what the allocator holds on to.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "THP_MEM_ALLOC_ENABLE": "0"}
    with tempfile.TemporaryDirectory() as folder:
        model = workload.random_model(
            folder, (), "qwen2", **{} if workload.ON_GPU else {"num_hidden_layers": 8}
        )
        for name, options in VARIANTS.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                result[name] = fresh.submit(measure, model, options).result()
    workload.show(result, arguments)


if __name__ == "__main__":
    main()
