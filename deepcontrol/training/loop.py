"""The training loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import numpy as np

from actors.chat import Chat, load_tokenizer
from controller.actor import ControllerClient, start_controllers
from controller.schedule import Schedule
from deepcontrol.cluster.job import Job, start_job
from deepcontrol.cluster.layout import Layout
from deepcontrol.cluster.mirror import Mirror
from deepcontrol.cluster.pairing import actor_places
from deepcontrol.console import progress, say, warn
from deepcontrol.runs.journal import Journal
from deepcontrol.runs.model_folder import export_model
from deepcontrol.training import check, warm_start
from deepcontrol.training.batches import evaluation_requests, step_requests
from deepcontrol.training.inputs import Inputs
from deepcontrol.training.metrics import answer_metrics, diagnose, step_metrics, usable
from deepcontrol.training.rollouts import Rollouts
from deepcontrol.training.weight_sync import WeightSync
from deepcontrol_core.errors import TrainingError
from deepcontrol_core.records import Trajectory
from learner.actor import LearnerGroup
from learner.reward import assign_rewards

MAX_BAD_STEPS = 3  # in a row, with a skipped update
PROBE_TOKENS = 128  # of a real prompt, on which every worker must agree with the learner


class Trainer:
    def __init__(self, inputs: Inputs, journal: Journal, job: Job, layout: Layout) -> None:
        self.inputs, self.journal, self.job, self.layout = inputs, journal, job, layout
        self.settings = settings = layout.settings
        worker_places, learner_places = job.resources.enter_context(actor_places(layout))
        self.schedule = Schedule(settings.control, journal.progress.horizon, settings.seed)
        names = [f"{job.name}/controller-{index}" for index in range(settings.control.replicas)]
        job.actors += start_controllers(settings.control, job.retriever, names)
        self.learner = LearnerGroup(job.name, learner_places)
        job.actors += self.learner.actors
        self.rollouts = Rollouts(job, layout, ControllerClient(names), worker_places)
        chat = Chat(load_tokenizer(settings.model), settings.protocol)
        probe = chat.prompt(inputs.train[0].question)[:PROBE_TOKENS]
        self.sync = WeightSync(self.learner, self.rollouts, layout, probe)
        self._bad_steps = 0
        self._learning: asyncio.Future = asyncio.ensure_future(asyncio.sleep(0))
        self._saving: asyncio.Future = self._learning

    async def fit(self) -> None:
        """Trains from the last checkpoint, if any, to the last step, and exports the model."""
        folder = self.journal.folder
        await self._resume()
        try:
            await self._run_steps()
        except asyncio.CancelledError:
            say("Stopping once the update in progress is saved. A second Ctrl-C stops at once.")
            raise
        finally:
            # However the loop ended, a step that was being learnt is finished and then saved.
            await self._learning
            await self._saving
            if self.journal.unsaved:
                await self._checkpoint()
        export_model(await self._weights, self.settings, folder.model)
        if self.settings.train.storage:
            self.journal.checkpoints.upload(folder.model)
        folder.note_model(self.journal.progress.step)

    async def _run_steps(self) -> None:
        train, ahead = self.settings.train, None
        steps = range(self.journal.progress.step + 1, train.steps + 1)
        with progress("Training", len(steps)) as advance:
            for step in steps:
                metrics = {"step": step, "control_probability": self.schedule.probability(step)}
                with timed(metrics, "rollout"):
                    trajectories = await (ahead or self._collect(step))
                overlap = train.max_staleness and step < train.steps
                ahead = asyncio.create_task(self._collect(step + 1)) if overlap else None
                with timed(metrics, "checkpoint"):
                    await asyncio.shield(self._saving)
                self._learning = asyncio.create_task(self._learn(metrics, trajectories, ahead))
                await asyncio.shield(self._learning)
                self.journal.raise_on_collapse()
                if self.journal.checkpoint_due:
                    # The learner is idle during the next rollout, so its state holds still meanwhile.
                    self._saving = asyncio.create_task(self._checkpoint())
                advance(1)

    async def _collect(self, step: int) -> list[Trajectory]:
        requests = step_requests(self.inputs.train, self.settings, self.schedule, step, self.rollouts.version)
        trajectories = await self.rollouts.run_patiently(requests, self.settings.train.patience)
        episodes = usable(trajectories)
        if problem := diagnose(episodes, self.settings.protocol):
            warn(f"Step {step}: {problem}")
        for episode in episodes:
            assign_rewards(episode, self.settings.reward)
        return trajectories

    async def _learn(
        self, metrics: dict[str, Any], trajectories: list[Trajectory], ahead: asyncio.Task | None
    ) -> None:
        step, train = metrics["step"], self.settings.train
        with timed(metrics, "sync"):
            await self._leave_gpus_to_learner()
        with timed(metrics, "learn"):
            metrics |= await self._ask_learner("step", usable(trajectories))
        self._bad_steps = self._bad_steps + 1 if metrics["skipped_updates"] else 0
        if self._bad_steps >= MAX_BAD_STEPS:
            raise TrainingError(f"{MAX_BAD_STEPS} steps in a row had no sampled token or no finite gradient.")
        if ahead:
            with timed(metrics, "rollout"):
                await asyncio.wait([ahead])
        with timed(metrics, "sync"):
            await self._publish(step)
        if self.inputs.validation and (step % train.validate_every == 0 or step == train.steps):
            metrics |= {f"validation_{name}": value for name, value in (await self.validate()).items()}
        self.journal.log(metrics | step_metrics(trajectories, self.settings.reward), trajectories)

    async def warm_start(self) -> None:
        """Imitates, unless the run has already; the result starts the policy, reference and critic."""
        model = self.journal.folder.warm_start
        if self.settings.warm_start.episodes and not model.exists() and not self.journal.progress.step:
            episodes = await warm_start.demonstrations(self.rollouts, self.inputs.train, self.settings)
            updates = warm_start.updates(episodes, self.settings)
            await self._leave_gpus_to_learner()
            with progress("Warm start", len(updates)) as advance:
                for batch, lr in updates:
                    loss = await self._ask_learner("imitate", batch, lr)
                    advance(1)
            say(f"Warm start: {len(episodes)} scripted episodes, last loss {loss:.3f}")
            export_model(await self.learner.weights(0, self.sync.probe), self.settings, model)
        if model.exists():
            for file in sorted(model.glob("*.safetensors")):
                await self._ask_learner("adopt", np.fromfile(file, np.uint8))
            await self._publish(0)

    async def validate(self) -> dict[str, float | None]:
        """Scores the workers' current weights: greedy, and without control."""
        requests = evaluation_requests(self.inputs.validation, self.rollouts.version)
        with progress("Validating", len(requests)) as advance:
            trajectories = await self.rollouts.run(requests, lambda _: advance(1))
        return answer_metrics(trajectories) | {"episodes": len(usable(trajectories))}

    async def _resume(self) -> None:
        if step := self.journal.progress.step:
            say(f"Resuming after step {step}")
            for shard in self.journal.checkpoints.shards(step):
                await self._ask_learner("restore", shard)
        await self._publish(step)

    async def _publish(self, step: int) -> None:
        """Version 0 is the base model, so the weights after `step` steps are version `step + 1`."""
        if self.rollouts.version != step + 1:
            self._weights = await self.sync.publish(step + 1)

    async def _leave_gpus_to_learner(self) -> None:
        """Until the next weights are published."""
        if self.layout.engine.sleeps:
            await self.rollouts.sleep()

    async def _checkpoint(self) -> None:
        await self.job.call("The learner: a checkpoint", self.journal.checkpoint(self.learner.state()))

    async def _ask_learner(self, method: str, *arguments: Any) -> Any:
        return await self.job.call(f"The learner: {method}", self.learner.call(method, *arguments))


@contextmanager
def timed(metrics: dict[str, Any], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    for name in ("seconds", f"seconds_{phase}"):
        metrics[name] = metrics.get(name, 0) + time.perf_counter() - start


@asynccontextmanager
async def start_trainer(inputs: Inputs, journal: Journal) -> AsyncIterator[Trainer]:
    """A trainer whose actors are up, with the base model's weights. Needs a cluster."""
    await check.require_reachable(inputs.settings)
    async with start_job(
        inputs.settings.retrieval, inputs.settings.train.deadline, journal.folder.path
    ) as job:
        layout, memory = check.layout_and_memory(inputs.settings)
        say(check.describe_layout(layout, memory))
        journal.require_room(memory.checkpoint)
        say("Starting the actors.")
        trainer = Trainer(inputs, journal, job, layout)

        async def start_learner() -> None:
            if layout.settings.rollout.colocate:
                await trainer.rollouts.ready()  # or vLLM would count the learner's memory as its own
            model = Mirror(trainer.settings.model)
            await job.call("The learner: starting", trainer.learner.start(trainer.settings, model.here))

        await asyncio.gather(job.start_retrieval(), trainer.rollouts.ready(), start_learner())
        for finding in await check.describe_data(inputs, job.retriever, check.QUICK_SAMPLE):
            say(finding)
        yield trainer
