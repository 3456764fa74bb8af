"""One PPO step with control off, against two baselines. Needs no Ray.

`padded`: turns in lock-step with no prefix cache, and rows padded to the longest. `packed`: a coroutine an
episode with the prefix cache, and no padding. All sides sample from the same engine. The weights are random,
unless --model and --questions are given: then that agent's own episodes set the lengths and the replies.
"""

import argparse
import asyncio
import gc
import math
import sys
import tempfile
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from actors.engines.interface import Engine
from actors.engines.transfer import Files
from benchmarks.speed import workload
from benchmarks.speed.baselines import BaselineLearner
from benchmarks.speed.workload import Script, roll_out
from deepcontrol_core.kernels import onednn_is_faster
from deepcontrol_core.records import Request, Trajectory
from deepcontrol_core.settings import Settings
from learner.learner import Learner
from learner.packing import shared_length
from learner.ranks import Ranks
from learner.samples import Sample

BASELINES = ("packed", "padded")
STOCK = ("packed_stock", "padded_stock")  # their learners keep torch's own kernels where ours takes oneDNN
OTHER_ALGORITHMS: dict[str, dict[str, Any]] = {"value_head": {"critic": "shared"}, "lora": {"lora": 16}}


def matmul_peak(ranks: Ranks) -> float:
    """The FLOP/s of a large product on this device: the limit that utilisation is measured against."""
    size = 8192 if ranks.device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=ranks.device, dtype=ranks.dtype), []
    on_onednn = ranks.device.type == "cpu" and onednn_is_faster()
    inputs = matrix.to_mkldnn() if on_onednn else matrix
    for _ in range(6):
        start = time.perf_counter()
        product = torch.nn.functional.linear(inputs, matrix)
        if not on_onednn:
            float(product[0, 0])  # waits for a GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def useful_flops(model: Any, batch: list[Trajectory]) -> float:
    """Eight forward passes' worth is the least that this PPO needs in two mini-batches."""
    samples, config = [Sample.of(trajectory) for trajectory in batch], model.config
    shared = shared_length(samples)
    tokens = shared + sum(len(sample.tokens) - shared for sample in samples)
    pairs = sum(len(sample.tokens) ** 2 - shared**2 for sample in samples) / 2
    width = model.base_model.layers[0].self_attn.q_proj.out_features
    body = 2 * model.num_parameters(exclude_embeddings=True) * tokens
    head = 2 * config.hidden_size * config.vocab_size * sum(len(sample.positions) for sample in samples)
    return 8 * (body + 4 * width * config.num_hidden_layers * pairs) + 4.5 * head


def make_learner(name: str, settings: Settings, ranks: Ranks) -> Any:
    if name in BASELINES + STOCK:
        return BaselineLearner(settings, ranks, name.startswith("padded"), name in STOCK)
    return Learner(
        replace(settings, learner=replace(settings.learner, **OTHER_ALGORITHMS.get(name, {}))), ranks
    )


async def measure(
    settings: Settings, engine: Engine | None, scripts: list[Script], names: list[str]
) -> dict[str, Any]:
    ranks, sides = Ranks(settings.device, settings.dtype), dict[str, dict[str, float]]()
    warm_up = await roll_out(engine, [replace(script, turns=script.turns[:1]) for script in scripts[:2]])
    batch: list[Trajectory] = []
    for name in names:
        if workload.ON_GPU:  # Every kind of pass must have been compiled.
            warm_up = await roll_out(None, scripts)
        make_learner(name, settings, ranks).step(warm_up)
        gc.collect()
        learner = make_learner(name, settings, ranks)
        start = time.perf_counter()
        if engine:
            await engine.load(Files([f"{settings.model}/model.safetensors"]))
        synced = time.perf_counter()
        trajectories = await roll_out(engine, scripts, lock_step=name.startswith("padded"))
        batch = batch or trajectories  # every learner gets the same episodes, so that gradients compare
        rolled = time.perf_counter()
        metrics = learner.step(batch)
        end = time.perf_counter()
        side = {
            "sync": synced - start,
            "rollout": rolled - synced,
            "learn": end - rolled,
            "step": end - start,
        }
        print(name, {phase: round(seconds, 1) for phase, seconds in side.items()}, file=sys.stderr)
        sides[name] = side
        if name == "ours":
            flops = useful_flops(learner.model, batch)
        for norm in ("grad_norm", "critic_grad_norm") if name not in OTHER_ALGORITHMS else ():
            side[norm] = metrics[norm]
            if not math.isclose(side[norm], sides["ours"][norm], rel_tol=0.1 if workload.ON_GPU else 1e-3):
                raise SystemExit(f"{name} has {norm} {side[norm]}, but ours is {sides['ours'][norm]}.")
        del learner
        gc.collect()

    def ratios(side: str, phase: str) -> dict[str, float]:
        return {name: sides[name][phase] / sides[side][phase] for name in names if name in BASELINES + STOCK}

    return {
        "ratios": ratios("ours", "step"),
        "learner_ratios": ratios("ours", "learn"),
        "other_algorithms": {name: ratios(name, "step") for name in names if name in OTHER_ALGORITHMS},
        "learner_utilisation": flops / sides["ours"]["learn"] / matmul_peak(ranks),
        "episodes": len(batch),
        "tokens_an_episode": float(np.mean([len(trajectory.tokens) for trajectory in batch])),
        "sides": sides,
    }


async def real_scripts(arguments: argparse.Namespace, engine: Engine, episodes: int) -> list[Script]:
    from actors.chat import Chat, load_tokenizer
    from actors.worker import RolloutWorker
    from deepcontrol.agent.source import open_retriever, standalone_settings
    from deepcontrol_core.questions import read_questions

    settings = standalone_settings(arguments.model, arguments.overrides)
    chat, retriever = (
        Chat(load_tokenizer(settings.model), settings.protocol),
        open_retriever(settings.retrieval),
    )
    worker = RolloutWorker(settings, engine, chat, retriever, None)
    questions = read_questions(arguments.questions)
    requests = [
        Request(question, greedy=True) for question in questions[:: len(questions) // episodes][:episodes]
    ]
    return [Script.of(episode) for episode in await asyncio.gather(*map(worker.run, requests))]


async def run(arguments: argparse.Namespace, folder: str) -> dict[str, Any]:
    episodes = workload.episode_count(arguments)
    settings = workload.settings_for(
        arguments.model or workload.random_model(folder), mini_batch=episodes // 2
    )
    engine = None if arguments.learner_only else workload.engine_for(settings, arguments.engine)
    scripts = workload.scripts(episodes, arguments.seed)
    if engine and arguments.questions:
        scripts = await real_scripts(arguments, engine, episodes)
    result = await measure(settings, engine, scripts, ["ours", *BASELINES, *arguments.also])
    if engine:
        engine.close()
    return result


def main() -> None:
    parser = workload.parser_for(__doc__)
    parser.add_argument("--learner-only", action="store_true", help="Needs no engine.")
    parser.add_argument("--also", nargs="+", choices=[*OTHER_ALGORITHMS, *STOCK], default=[])
    parser.add_argument("--model", help="A folder with one model.safetensors.")
    parser.add_argument("--questions")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Such as retrieval.index=DIR.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workload.show(asyncio.run(run(arguments, folder)), arguments)


if __name__ == "__main__":
    main()
