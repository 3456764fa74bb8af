"""Each family's fast paths against its safe ones, in the learner and in the transformers engine.

The models have four layers and random weights, and the episodes are those of `benchmarks.step`.
"""

import asyncio
import math
import tempfile
import time
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks.speed import workload
from deepcontrol_core.settings import Settings
from learner.learner import Learner
from learner.ranks import Ranks

ROUNDS = 3
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 128}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
    },
    "qwen3_moe": EXPERTS,
    "gpt_oss": WINDOWED | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 256},
    "gemma3_text": WINDOWED,
    "gemma4_text": WINDOWED
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 1408},
}


def start(settings: Settings) -> tuple[Any, Learner]:
    return workload.engine_for(settings, "transformers"), Learner(
        settings, Ranks(settings.device, settings.dtype)
    )


async def measure(settings: Settings, scripts: list[workload.Script]) -> dict[str, Any]:
    """Returns the least, median and greatest ratio of the safe path's time to the fast path's."""
    sides = {"fast": start(settings)}
    with (
        patch("learner.memory.why_not_packed", return_value="it is the baseline"),
        patch("actors.engines.transformers_engine.why_not_batched", return_value="it is the baseline"),
    ):
        sides["safe"] = start(settings)
    batch, ratios = await workload.roll_out(None, scripts), dict[str, list[float]](engine=[], learner=[])
    for _, learner in sides.values():
        learner.describe(0, batch[0].tokens.tolist())
    for _ in range(ROUNDS):
        results = []
        for engine, learner in sides.values():
            await engine.sleep()  # This empties its cache.
            started = time.perf_counter()
            await workload.roll_out(engine, scripts)
            rolled = time.perf_counter()
            norm = learner.step(batch)["grad_norm"]
            results.append((rolled - started, time.perf_counter() - rolled, norm))
        fast, safe = results
        if not math.isclose(fast[2], safe[2], rel_tol=0.1 if workload.ON_GPU else 1e-2):
            raise SystemExit(f"The two paths have the gradient norms {fast[2]} and {safe[2]}.")
        ratios["engine"].append(safe[0] / fast[0])
        ratios["learner"].append(safe[1] / fast[1])
    if not sides["fast"][0].is_batched:
        del ratios["engine"]
    return {phase: [min(own), median(own), max(own)] for phase, own in ratios.items()}


def main() -> None:
    arguments, ranges = workload.parser_for(__doc__).parse_args(), dict[str, list[float]]()
    episodes = arguments.episodes or (4 if arguments.quick else 32)
    scripts = workload.scripts(episodes, arguments.seed, samples=4)
    for family, shape in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            workload.random_model(folder, (), family, num_hidden_layers=4, **shape)
            settings = workload.settings_for(folder, algorithm="grpo", kl=0)
            found = asyncio.run(measure(settings, scripts))
        ranges |= {f"{family}_{phase}": values for phase, values in found.items()}
    workload.show(
        {"ratios": {name: values[1] for name, values in ranges.items()}, "ranges": ranges}, arguments
    )


if __name__ == "__main__":
    main()
