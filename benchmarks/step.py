"""One PPO step with control off, against two baselines, on random weights. Needs no Ray.

`padded`: turns in lock-step with no prefix cache, and rows padded to the longest. `packed`: a coroutine an
episode with the prefix cache, and no padding. All three sample from the same engine.
"""

import argparse
import asyncio
import gc
import json
import math
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actors.engine import Engine, EngineOptions, Sampling, start_engine
from benchmarks.step_baselines import BaselineLearner
from deepcontrol.tiny_model import write_tiny_model
from deepcontrol_core.records import Question, Request, Trajectory, Turn
from deepcontrol_core.settings import LearnerSettings, Settings
from learner.learner import Learner
from learner.ranks import Ranks

PROMPT, QUESTION, RESULTS, EXPANSION = 650, 25, 350, 160
SEARCHES = {1: 0.35, 2: 0.37, 3: 0.17, 4: 0.08, 6: 0.03}
SHAPE_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {  # and the vocabulary. The small one keeps Qwen2.5-3B's ratios of MLP to width and of head to body.
    "small": (512, 2752, 2, 8, 1, 2048),
    "1.5b": (1536, 8960, 28, 12, 2, 151936),
}
Script = list[tuple[int, int]]  # each turn's sampled tokens, and those of the reply to it


def workload(episodes: int, seed: int) -> list[Script]:
    rng, scripts = np.random.default_rng(seed), []
    for searches in rng.choice(list(SEARCHES), episodes, p=list(SEARCHES.values())):
        replies = [n for _ in range(searches) for n in [RESULTS, EXPANSION][: 1 + (rng.random() < 0.7)]]
        scripts.append([(int(rng.integers(30, 91)), reply) for reply in [*replies, 0]])
    return scripts


async def roll_out(engine: Engine, scripts: list[Script], lock_step: bool) -> list[Trajectory]:
    rngs, calls = [np.random.default_rng(index) for index in range(len(scripts))], count()
    contexts = [[*range(PROMPT), *rng.integers(1000, size=QUESTION).tolist()] for rng in rngs]
    logprobs: list[list[float]] = [[0.0] * len(context) for context in contexts]
    turns: list[list[Turn]] = [[] for _ in scripts]

    async def play(index: int, script: Script) -> None:
        context = contexts[index]
        for length, reply in script:
            # With other first tokens for each call, no cached prefix ever matches.
            start = divmod(next(calls), 1000)[::-1] if lock_step else context[:2]
            said = await engine.generate([*start, *context[2:]], Sampling(length, seed=index + len(context)))
            turns[index].append(
                Turn(len(context), len(context) + length, "", "search", reward=(not reply) * (index % 2))
            )
            context += said.tokens + rngs[index].integers(1000, size=reply).tolist()
            logprobs[index] += said.logprobs + [0.0] * reply

    for part in [slice(t, t + 1) for t in range(max(map(len, scripts)))] if lock_step else [slice(None)]:
        await asyncio.gather(*(play(index, script[part]) for index, script in enumerate(scripts)))
    request = Request(Question("", "", ()))
    return [
        Trajectory(
            request, np.array(c, np.int32), np.array(p) != 0, np.array(p, np.float32), t, [], "answered"
        )
        for c, p, t in zip(contexts, logprobs, turns, strict=True)
    ]


def matmul_peak(ranks: Ranks) -> float:
    """The FLOP/s of a large product on this device: the limit that utilisation is measured against."""
    size = 8192 if ranks.device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=ranks.device, dtype=ranks.dtype), []
    for _ in range(6):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


async def measure(settings: Settings, engine: Engine, scripts: list[Script], folder: Path) -> dict[str, Any]:
    ranks, sides = Ranks(settings.device, settings.dtype), dict[str, dict[str, float]]()
    await roll_out(engine, [[(2, 0)]], lock_step=True)  # warms the engine up
    batch: list[Trajectory] = []
    for name in ("ours", "packed", "padded"):
        learner: Any = (
            Learner(settings, ranks) if name == "ours" else BaselineLearner(settings, ranks, name == "padded")
        )
        start = time.perf_counter()
        await engine.load([folder / "model.safetensors"])
        synced = time.perf_counter()
        trajectories = await roll_out(engine, scripts, lock_step=name == "padded")
        batch = batch or trajectories  # every learner gets the same episodes, so that gradients compare
        rolled = time.perf_counter()
        metrics = learner.step(batch)
        end = time.perf_counter()
        sides[name] = {
            "sync": synced - start,
            "rollout": rolled - synced,
            "learn": end - rolled,
            "step": end - start,
        }
        print(name, {phase: round(seconds, 1) for phase, seconds in sides[name].items()}, file=sys.stderr)
        for norm in ("grad_norm", "critic_grad_norm"):
            sides[name][norm] = metrics[norm]
            if not math.isclose(
                metrics[norm], sides["ours"][norm], rel_tol=1e-3 if ranks.dtype.itemsize == 4 else 0.1
            ):
                raise SystemExit(f"{name} has {norm} {metrics[norm]}, but ours is {sides['ours'][norm]}.")
        body = learner.model.num_parameters(exclude_embeddings=True)
        del learner
        gc.collect()
    # Seven forward passes' worth is the least that this PPO needs, on the tokens that are not shared.
    useful = 7 * 2 * body * (PROMPT + sum(len(trajectory.tokens) - PROMPT for trajectory in batch))
    ratios = {
        phase: {b: sides[b][phase] / sides["ours"][phase] for b in ("padded", "packed")}
        for phase in ("step", "learn")
    }
    return {
        "ratios": ratios["step"],
        "learner_ratios": ratios["learn"],
        "learner_utilisation": useful / sides["ours"]["learn"] / matmul_peak(ranks),
        "tokens_an_episode": float(np.mean([len(trajectory.tokens) for trajectory in batch])),
        "sides": sides,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--engine", choices=["transformers", "vllm"], default="transformers")
    parser.add_argument("--pack-tokens", type=int, default=LearnerSettings.pack_tokens)
    parser.add_argument("--seed", type=int, default=0)
    arguments, on_gpu = parser.parse_args(), torch.cuda.is_available()
    device, dtype, shape = ("cuda", "bfloat16", "1.5b") if on_gpu else ("cpu", "float32", "small")
    episodes = (64 if arguments.quick else 512) if on_gpu else (12 if arguments.quick else 48)
    with tempfile.TemporaryDirectory() as folder:
        *sizes, vocabulary = SHAPES[shape]
        config: dict[str, Any] = dict(
            zip(SHAPE_KEYS, sizes, strict=True), vocab_size=vocabulary, initializer_range=0.02
        )
        write_tiny_model(Path(folder), [], family="qwen2", head_dim=sizes[0] // sizes[3], **config)
        learner = LearnerSettings(mini_batch=episodes // 2, pack_tokens=arguments.pack_tokens)
        settings = Settings(folder, device=device, dtype=dtype, learner=learner)  # type: ignore[arg-type]
        engine = start_engine(EngineOptions(arguments.engine, folder, 6144, device, dtype, gpu_memory=0.2))
        result = asyncio.run(measure(settings, engine, workload(episodes, arguments.seed), Path(folder)))
        engine.close()
    print(json.dumps(result | {"episodes": episodes}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
