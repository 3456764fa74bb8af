"""The episodes and the model that the speed benchmarks share: an estimate of the paper's set-up."""

import argparse
import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from actors.engines.interface import Engine, EngineOptions, Sampling, start_engine
from deepcontrol.demo.tiny_model import write_tiny_model
from deepcontrol_core.records import Question, Request, Trajectory, Turn
from deepcontrol_core.settings import LearnerSettings, Settings

PROMPT, QUESTION, RESULTS, EXPANSION = 650, 25, 350, 160
SEARCHES = {1: 0.35, 2: 0.37, 3: 0.17, 4: 0.08, 6: 0.03}
EXPANDED = 0.7
ON_GPU = torch.cuda.is_available()
# For a CPU, with Qwen2.5-3B's shares of the work in the MLP, attention and the head; for a GPU, Qwen2.5-1.5B.
SHAPES = {
    "hidden_size": (384, 1536),
    "intermediate_size": (2048, 8960),
    "num_hidden_layers": (2, 28),
    "num_attention_heads": (2, 12),
    "num_key_value_heads": (1, 2),
    "head_dim": (32, 128),
    "vocab_size": (1408, 151936),
}


@dataclass(frozen=True)
class Script:
    prompt: list[int]
    turns: list[tuple[int, list[int]]]  # how many tokens are sampled, and the reply to them
    group: int

    @classmethod
    def of(cls, episode: Trajectory) -> Script:
        tokens, turns = episode.tokens.tolist(), episode.turns
        ends = [turn.start for turn in turns[1:]] + [turns[-1].end]
        parts = [
            (turn.end - turn.start, tokens[turn.end : end]) for turn, end in zip(turns, ends, strict=True)
        ]
        return cls(tokens[: turns[0].start], parts, episode.request.group)


def search_counts(episodes: int, rng: np.random.Generator) -> list[int]:
    """At even quantiles, so that a small batch has the mix of a large one."""
    kinds = np.searchsorted(np.cumsum(list(SEARCHES.values())), (np.arange(episodes) + 0.5) / episodes)
    return rng.permutation(np.array(list(SEARCHES))[kinds]).tolist()


def scripts(episodes: int, seed: int, samples: int = 1) -> list[Script]:
    rng, made = np.random.default_rng(seed), []
    questions = rng.integers(1000, size=(episodes, QUESTION)).tolist()
    for index, searches in enumerate(search_counts(episodes, rng)):
        replies = [n for _ in range(searches) for n in [RESULTS, EXPANSION][: 1 + (rng.random() < EXPANDED)]]
        turns = [(int(rng.integers(30, 91)), rng.integers(1000, size=n).tolist()) for n in [*replies, 0]]
        made.append(Script([*range(PROMPT), *questions[index // samples]], turns, index // samples))
    return made


async def roll_out(
    engine: Engine | None, batch: Sequence[Script], lock_step: bool = False
) -> list[Trajectory]:
    """Every other episode is rewarded. With no engine, the sampled tokens are made up."""
    contexts, calls = [list(script.prompt) for script in batch], count()
    logprobs: list[list[float]] = [[0.0] * len(context) for context in contexts]
    turns: list[list[Turn]] = [[] for _ in batch]

    async def play(index: int, part: slice) -> None:
        context = contexts[index]
        for length, reply in batch[index].turns[part]:
            turns[index].append(Turn(len(context), len(context) + length, "", "search"))
            if engine:
                # With other first tokens for each call, no cached prefix ever matches.
                start = divmod(next(calls), 1000)[::-1] if lock_step else context[:2]
                said = await engine.generate(
                    [*start, *context[2:]], Sampling(length, seed=index + len(context))
                )
            context += (said.tokens if engine else list(range(index, index + length))) + reply
            logprobs[index] += (said.logprobs if engine else [-7.0] * length) + [0.0] * len(reply)

    longest = max(len(script.turns) for script in batch)
    for part in [slice(turn, turn + 1) for turn in range(longest)] if lock_step else [slice(None)]:
        await asyncio.gather(*(play(index, part) for index in range(len(batch))))
    episodes = []
    for index, script in enumerate(batch):
        tokens, sampled = np.array(contexts[index], np.int32), np.zeros(len(contexts[index]), bool)
        for turn in turns[index]:
            sampled[turn.start : turn.end] = True
        turns[index][-1].reward = reward = index % 2
        request, scores = (
            Request(Question("", "", ()), group=script.group),
            np.array(logprobs[index], np.float32),
        )
        episodes.append(Trajectory(request, tokens, sampled, scores, turns[index], [], "answered", reward))
    return episodes


def random_model(folder: str, phrases: Sequence[str] = (), family: str = "qwen2", **changes: Any) -> str:
    shape: dict[str, Any] = {name: sizes[ON_GPU] for name, sizes in SHAPES.items()}
    with torch.device("cuda" if ON_GPU else "cpu"):
        write_tiny_model(Path(folder), [], 0, family, phrases, initializer_range=0.02, **shape | changes)
    torch.cuda.empty_cache()
    return folder


def settings_for(model: str, **learner: Any) -> Settings:
    if ON_GPU:
        return Settings(model, device="cuda", dtype="bfloat16", learner=LearnerSettings(**learner))
    return Settings(model, device="cpu", dtype="float32", learner=LearnerSettings(**learner))


def engine_for(settings: Settings, kind: Any) -> Engine:
    return start_engine(EngineOptions(kind, settings.model, 6400, settings.device, settings.dtype, 0.2))


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--engine", choices=["transformers", "vllm"], default="vllm" if ON_GPU else "transformers"
    )
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def episode_count(arguments: argparse.Namespace) -> int:
    return arguments.episodes or (
        (64 if arguments.quick else 512) if ON_GPU else (24 if arguments.quick else 96)
    )


def show(result: dict[str, Any], arguments: argparse.Namespace) -> None:
    print(json.dumps(result, indent=None if arguments.json else 2))
