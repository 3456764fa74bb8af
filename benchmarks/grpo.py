"""One GRPO step against TRL's GRPOTrainer, on the multi-turn workload of `benchmarks.step`. Needs `trl`.

TRL samples through its `rollout_func`, from our engine with its prefix cache, so only the learners differ.
The batch is one update, which spares TRL a pass. `trl` has our linear layers and, like us, recomputes no
activations. `trl_default` has neither change.
"""

import asyncio
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

from actors.chat import load_tokenizer
from actors.engines.transfer import Files
from benchmarks.speed import workload
from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings
from learner.learner import Learner
from learner.linear import speed_up_training
from learner.ranks import Ranks

SAMPLES = 6
Collect = Callable[[], list[Trajectory]]


def ours(settings: Settings, collect: Collect, episodes: int) -> tuple[float, float]:
    """The step's seconds and its gradient's norm."""
    learner = Learner(settings, Ranks(settings.device, settings.dtype))
    start = time.perf_counter()
    norm = learner.step(collect())["grad_norm"]
    return time.perf_counter() - start, norm


def trl(settings: Settings, collect: Collect, episodes: int, at_its_best: bool = True) -> tuple[float, float]:
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    def rollout(prompts: list, trainer: Any) -> dict[str, list]:
        batch = [(episode, episode.turns[0].start) for episode in collect()]
        return {
            "prompt_ids": [episode.tokens[:start].tolist() for episode, start in batch],
            "completion_ids": [episode.tokens[start:].tolist() for episode, start in batch],
            "logprobs": [episode.logprobs[start:].tolist() for episode, start in batch],
            "env_mask": [episode.sampled[start:].astype(int).tolist() for episode, start in batch],
            "earned": [float(episode.reward) for episode, _ in batch],
        }

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.seconds = time.perf_counter() - self.start

    rows = 4 if workload.ON_GPU else 1  # in a micro-batch
    config = GRPOConfig(
        output_dir=f"{settings.model}/trl",
        max_steps=1,
        num_generations=SAMPLES,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=episodes // rows,
        max_completion_length=8192,
        beta=settings.learner.kl,
        learning_rate=settings.learner.lr,
        gradient_checkpointing=not at_its_best,
        bf16=workload.ON_GPU,
        use_cpu=not workload.ON_GPU,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = load_tokenizer(settings.model)
    tokenizer.pad_token = tokenizer.eos_token
    trainer = GRPOTrainer(
        settings.model,
        reward_funcs=lambda earned, **_: earned,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["question"] * (episodes // SAMPLES)}),
        processing_class=tokenizer,
        rollout_func=rollout,
        callbacks=[clock := Clock()],
    )
    ranks = Ranks(settings.device, settings.dtype)
    for network in filter(None, [trainer.model, trainer.ref_model]) if at_its_best else ():
        speed_up_training(network, ranks.device, ranks.dtype)
    with redirect_stdout(sys.stderr):
        trainer.train()
    # It divides advantages by the group's sample deviation, and we by the population's.
    return clock.seconds, trainer.state.log_history[0]["grad_norm"] * math.sqrt(SAMPLES / (SAMPLES - 1))


def main() -> None:
    arguments = workload.parser_for(__doc__).parse_args()
    episodes = max(workload.episode_count(arguments) // SAMPLES, 1) * SAMPLES
    scripts, sides = workload.scripts(episodes, arguments.seed, SAMPLES), dict[str, dict[str, float]]()
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        model = workload.random_model(folder)
        settings = workload.settings_for(model, algorithm="grpo", mini_batch=episodes, entropy=0)
        engine, batches = workload.engine_for(settings, arguments.engine), list[list[Trajectory]]()

        def collect() -> list[Trajectory]:
            start = time.perf_counter()
            runner.run(engine.load(Files([f"{model}/model.safetensors"])))
            batches.append(runner.run(workload.roll_out(engine, scripts)))
            side["rollout"] = time.perf_counter() - start
            return batches[0]  # every learner gets the same episodes, so that gradients compare

        short = [replace(script, turns=script.turns[:1]) for script in scripts[:2]]
        ours(settings, lambda: runner.run(workload.roll_out(engine, short)), 2)  # warms up
        steps: dict[str, Any] = {
            "ours": ours,
            "trl": trl,
            "trl_default": partial(trl, at_its_best=False),
        }
        for name, step in steps.items():
            side = sides[name] = {}
            side["step"], side["grad_norm"] = step(settings, collect, episodes)
            side["learn"] = side["step"] - side["rollout"]
            print(name, side, file=sys.stderr)
            if not math.isclose(
                side["grad_norm"], sides["ours"]["grad_norm"], rel_tol=0.1 if workload.ON_GPU else 1e-2
            ):
                raise SystemExit(f"{name} has another gradient than ours.")
        engine.close()
    ratios = {
        key: {name: side[phase] / sides["ours"][phase] for name, side in sides.items() if name != "ours"}
        for key, phase in (("ratios", "step"), ("learner_ratios", "learn"))
    }
    workload.show({**ratios, "episodes": episodes, "sides": sides}, arguments)


if __name__ == "__main__":
    main()
