"""The training loop."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from controller.actor import ControllerClient, start_controllers
from controller.schedule import Schedule
from deepcontrol import warm_start
from deepcontrol.batches import evaluation_requests, step_requests
from deepcontrol.console import progress, say, warn
from deepcontrol.inputs import Inputs
from deepcontrol.layout import cluster_layout
from deepcontrol.metrics import answer_metrics, diagnose, step_metrics, usable
from deepcontrol.models import export_model
from deepcontrol.rollouts import Rollouts
from deepcontrol.run_folder import Progress, RunFolder, read_shards
from deepcontrol.services import Job, start_job
from deepcontrol_core.errors import TrainingError, UserError
from deepcontrol_core.records import Trajectory
from learner.actor import LearnerGroup
from learner.reward import assign_rewards

MAX_BAD_STEPS = 3  # in a row, with a skipped update
MAX_FAILED_SHARE = 0.5  # of a step's episodes, lost to the retriever
HEADLINE = (
    "reward",
    "em",
    "searches",
    "control_probability",
    "kl",
    "logprob_gap",
    "validation_em",
    "seconds",
)


class Trainer:
    def __init__(self, inputs: Inputs, folder: RunFolder, job: Job) -> None:
        self.inputs, self.folder, self.job = inputs, folder, job
        self.layout = cluster_layout(inputs.settings)
        self.settings = settings = self.layout.settings
        self.progress = folder.progress() or Progress(0, settings.train.steps, inputs.digest)
        if self.progress.questions != inputs.digest:
            raise UserError(f"data.train is not what {folder.path} was trained on. Choose another --out.")
        self.schedule = Schedule(settings.control, self.progress.horizon, settings.seed)
        names = [f"{job.name}/controller-{index}" for index in range(settings.control.replicas)]
        job.actors += start_controllers(settings.control, job.retriever, names)
        self.learner = LearnerGroup(self.layout.ranks, job.name, **self.layout.learner_options)
        job.actors += self.learner.actors
        self.rollouts = Rollouts(job, self.layout, ControllerClient(names))
        self._bad_steps = 0

    async def fit(self) -> None:
        """Trains from the last checkpoint, if any, to the last step, and exports the model."""
        await self._resume()
        train, ahead = self.settings.train, None
        steps = range(self.progress.step + 1, train.steps + 1)
        with progress("Training", len(steps)) as advance:
            for step in steps:
                metrics: dict[str, Any] = {
                    "step": step,
                    "control_probability": self.schedule.probability(step),
                }
                with timed(metrics, "seconds"):
                    with timed(metrics, "seconds_rollout"):
                        trajectories = await (ahead or self._collect(step))
                    if train.max_staleness and step < train.steps:
                        ahead = asyncio.create_task(self._collect(step + 1))
                    metrics |= step_metrics(trajectories, self.settings.reward)
                    with timed(metrics, "seconds_learn"):
                        metrics |= await self._learn(usable(trajectories))
                    if ahead:
                        await ahead
                    with timed(metrics, "seconds_sync"):
                        await self._publish(step)
                if self.inputs.validation and (step % train.validate_every == 0 or step == train.steps):
                    metrics |= {
                        f"validation_{name}": value for name, value in (await self.validate()).items()
                    }
                self._log(metrics, trajectories)
                self.progress = replace(self.progress, step=step)
                if step % train.checkpoint_every == 0 or step == train.steps:
                    saving = self.folder.checkpoint(self.progress, self.learner.state(), train.keep)
                    await self.job.call("The learner: saving a checkpoint", saving)
                advance(1)
        export_model(await self._weights, self.settings, self.folder.model)

    async def warm_start(self) -> None:
        """Imitates, unless the run has already; the result starts the policy, reference and critic."""
        if not self.settings.warm_start.episodes:
            return
        if not self.folder.warm_start.exists():
            episodes = await warm_start.demonstrations(self.rollouts, self.inputs.train, self.settings)
            updates = warm_start.updates(episodes, self.settings)
            with progress("Warm start", len(updates)) as advance:
                for batch, lr in updates:
                    loss = await self._ask_learner("imitate", batch, lr)
                    advance(1)
            say(f"Warm start: {len(episodes)} scripted episodes, last loss {loss:.3f}")
            export_model(await self.learner.weights(0), self.settings, self.folder.warm_start)
        for shard in read_shards(self.folder.warm_start):
            await self._ask_learner("adopt", shard)
        await self._publish(0)

    async def validate(self) -> dict[str, float | None]:
        """Scores the workers' current weights: greedy, and without control."""
        requests = evaluation_requests(self.inputs.validation, self.rollouts.version)
        with progress("Validating", len(requests)) as advance:
            trajectories = await self.rollouts.run(requests, lambda _: advance(1))
        return answer_metrics(trajectories) | {"episodes": len(usable(trajectories))}

    async def _resume(self) -> None:
        if step := self.progress.step:
            say(f"Resuming after step {step}")
            for shard in self.folder.latest_shards():
                await self._ask_learner("restore", shard)
        self.folder.rewind(step)
        await self._publish(step)

    async def _collect(self, step: int) -> list[Trajectory]:
        requests = step_requests(self.inputs.train, self.settings, self.schedule, step, self.rollouts.version)
        trajectories = await self.rollouts.run(requests)
        episodes = usable(trajectories)
        if (failed := len(trajectories) - len(episodes)) > MAX_FAILED_SHARE * len(trajectories):
            raise TrainingError(
                f"The retriever failed {failed} of the {len(trajectories)} episodes of step {step}."
            )
        if problem := diagnose(episodes, self.settings.protocol):
            warn(f"Step {step}: {problem}")
        for episode in episodes:
            assign_rewards(episode, self.settings.reward)
        return trajectories

    async def _learn(self, episodes: list[Trajectory]) -> dict[str, float]:
        metrics = await self._ask_learner("step", episodes)
        self._bad_steps = self._bad_steps + 1 if metrics["skipped_updates"] else 0
        if self._bad_steps >= MAX_BAD_STEPS:
            raise TrainingError(f"{MAX_BAD_STEPS} steps in a row had no sampled token or no finite gradient.")
        return metrics

    async def _publish(self, step: int) -> None:
        """Version 0 is the base model, so the weights after `step` steps are version `step + 1`."""
        if self.rollouts.version != step + 1:
            self._weights = self.learner.weights(step + 1)
            await self.rollouts.publish(step + 1, self._weights)

    async def _ask_learner(self, method: str, *arguments: Any) -> Any:
        return await self.job.call(f"The learner: {method}", self.learner.call(method, *arguments))

    def _log(self, metrics: dict[str, Any], trajectories: list[Trajectory]) -> None:
        metrics = {name: v if v is None or math.isfinite(v) else None for name, v in metrics.items()}
        self.folder.log(metrics, trajectories)
        shown = ", ".join(f"{name} {metrics[name]:.3g}" for name in HEADLINE if metrics.get(name) is not None)
        say(f"Step {metrics['step']}/{self.settings.train.steps}: {shown}")


@contextmanager
def timed(metrics: dict[str, Any], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    metrics[name] = time.perf_counter() - start


@asynccontextmanager
async def start_trainer(inputs: Inputs, folder: RunFolder) -> AsyncIterator[Trainer]:
    """A trainer whose actors are up, with the base model's weights. Needs a cluster."""
    async with start_job(inputs.settings.retrieval, inputs.settings.train.deadline) as job:
        trainer = Trainer(inputs, folder, job)
        layout = trainer.layout
        say(
            f"Starting {layout.workers} rollout worker(s) on {layout.engine.kind} and {layout.ranks} learner "
            f"rank(s): {layout.settings.device}, {layout.settings.dtype}"
        )
        learner = job.call("The learner: starting", trainer.learner.start(layout.settings))
        await asyncio.gather(job.start_retrieval(), trainer.rollouts.ready(), learner)
        yield trainer
