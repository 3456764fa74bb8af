"""The training loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from actors.chat import Chat, load_tokenizer
from controller.actor import ControllerClient, start_controllers
from controller.interpolation import scheduler_class
from controller.schedule import Schedule
from deepcontrol.cluster.job import Job, start_job
from deepcontrol.cluster.layout import Layout
from deepcontrol.cluster.mirror import Mirror
from deepcontrol.cluster.pairing import actor_places
from deepcontrol.console import progress, say, warn
from deepcontrol.rewards.reward import Reward
from deepcontrol.runs.journal import Journal
from deepcontrol.runs.model_folder import export_model
from deepcontrol.runs.validations import BASE, WARM_START, Validations, stage_of
from deepcontrol.training import check, teaching, warm_start
from deepcontrol.training.batches import evaluation_requests, refill_requests, step_requests
from deepcontrol.training.budget import Budget
from deepcontrol.training.coefficients import scheduled_values
from deepcontrol.training.inputs import Inputs
from deepcontrol.training.metrics import answer_metrics, diagnose, reward_metrics, step_metrics, usable
from deepcontrol.training.refill import Batch, refill
from deepcontrol.training.rollouts import Rollouts
from deepcontrol.training.weight_sync import WeightSync
from deepcontrol_core.errors import ExtensionError, TrainingError
from deepcontrol_core.records import Trajectory, Weights
from learner.actor import LearnerGroup

RETRIES = 3  # for validation episodes that the retriever failed
RECENT = 5  # steps that the pace is measured over
MAX_BAD_STEPS = 3  # in a row, with a skipped update
PROBE_TOKENS = 128  # of a real prompt, on which every worker must agree with the learner


class Trainer:
    def __init__(self, inputs: Inputs, journal: Journal, job: Job, layout: Layout) -> None:
        self.inputs, self.journal, self.job, self.layout = inputs, journal, job, layout
        self.settings = settings = layout.settings
        worker_places, learner_places = job.resources.enter_context(actor_places(layout))
        # A warm start that an earlier process finished is in no checkpoint, so it is charged its whole share.
        earlier = (
            60
            * (settings.train.minutes or 0)
            * settings.warm_start.share
            * journal.folder.warm_start.exists()
        )
        self.budget = Budget(settings.train.minutes, journal.progress.seconds or earlier)
        self._validation_seconds = 0.0
        names = [f"{job.name}/controller-{index}" for index in range(settings.control.replicas)]
        job.actors += start_controllers(settings.control, job.retriever, names)
        self.learner = LearnerGroup(job.name, learner_places)
        job.actors += self.learner.actors
        self.rollouts = Rollouts(job, layout, ControllerClient(names), worker_places)
        chat = Chat(load_tokenizer(settings.model), settings.protocol)
        probe = chat.prompt(inputs.train[0].question)[:PROBE_TOKENS]
        self.sync = WeightSync(self.learner, self.rollouts, layout, probe)
        self.reward = Reward(settings.reward, journal.folder.path)
        self._bad_steps = 0
        self._is_mid_step = self._is_stopping = False
        self._learning: asyncio.Future = asyncio.ensure_future(asyncio.sleep(0))
        self._saving: asyncio.Future = self._learning
        self._validating: asyncio.Future = self._learning

    async def warm_start(self) -> None:
        """Validates the base model, imitates scripted episodes unless that is done, and validates again.

        The result starts the policy, the reference and the critic.
        """
        model = self.journal.folder.warm_start
        if self.journal.progress.step:  # A checkpoint holds all that came of it.
            return
        if not model.exists():
            await self.validate(BASE)
            if not self.settings.warm_start.episodes:
                return
            await self._imitate()
            export_model(await self._weights(0), self.settings, model)
        for file in sorted(model.glob("*.safetensors")):
            await self._ask_learner("adopt", np.fromfile(file, np.uint8))
        await self._publish(0)
        await self.validate(WARM_START)

    async def fit(self) -> None:
        """Trains from the last checkpoint, if any, to the last step, and exports the model."""
        folder = self.journal.folder
        await self._resume()
        try:
            await self._run_steps()
            await asyncio.shield(self._saving)
            await self._save_what_is_learnt()
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                say("Stopping once the update in progress is saved. A second Ctrl-C stops at once.")
            self._is_stopping = True
            self._validating.cancel()  # Saving must not wait for it.
            try:
                await self._save_what_is_learnt()
            except Exception as failure:  # The first error is the one to report.
                warn(f"The steps after the last checkpoint could not be saved. {failure}")
            raise
        step = self.journal.progress.step
        export_model(await self._weights(step), self.settings, folder.model)
        if self.settings.train.storage:
            self.journal.checkpoints.upload(folder.model)
        if stage_of(step) not in Validations(folder.path).stages():  # A stop or a failure broke it off.
            await self.validate(stage_of(step))
        folder.note_model(step)

    async def _run_steps(self) -> None:
        train, journal, ahead = self.settings.train, self.journal, None
        with progress("Training", None if train.minutes else train.steps - journal.progress.step) as advance:
            while not journal.is_over:
                step = journal.progress.step + 1
                metrics: dict[str, Any] = {"step": step}
                with timed(metrics, "rollout"):
                    schedule, batch = await (ahead or self._collect(step))
                overlap = train.max_staleness and step < train.steps
                ahead = asyncio.create_task(self._collect(step + 1)) if overlap else None
                with timed(metrics, "checkpoint"):
                    await asyncio.shield(self._saving)
                self._learning = asyncio.create_task(self._learn(metrics, schedule, batch, ahead))
                await asyncio.shield(self._learning)
                journal.raise_on_collapse()
                if journal.checkpoint_due:
                    # The learner is idle during the next rollout, so its state holds still meanwhile.
                    self._saving = asyncio.create_task(self._checkpoint())
                advance(1)

    async def _collect(self, step: int) -> tuple[Schedule, Batch]:
        """Returns the schedule, fitted to the steps or the time that remain, and the step's episodes."""
        horizon = min(self.journal.progress.horizon, step - 1 + max(self._steps_left(), 1))
        schedule = Schedule(self.settings.control, int(horizon), self.settings.seed)
        draw = self.inputs.train, self.settings, schedule, step, self.rollouts.version
        patience = self.settings.train.patience

        async def more(groups: range) -> list[Trajectory]:
            episodes = await self.rollouts.run_patiently(refill_requests(*draw, groups), patience)
            return await self.rewarded(episodes)

        trajectories = await self.rollouts.run_patiently(step_requests(*draw), patience)
        if problem := diagnose(usable(trajectories), self.settings.protocol):
            warn(f"Step {step}: {problem}")
        return schedule, await refill(await self.rewarded(trajectories), self.settings, more)

    async def rewarded(self, episodes: list[Trajectory]) -> list[Trajectory]:
        return await self.reward.of_all(episodes, retold=self.settings.learner.imitation > 0)

    async def _learn(
        self, metrics: dict[str, Any], schedule: Schedule, batch: Batch, ahead: asyncio.Task | None
    ) -> None:
        step, train, journal = metrics["step"], self.settings.train, self.journal
        scheduled = scheduled_values(self.settings.learner, step, schedule.horizon)
        metrics["control_probability"] = schedule.probability(step)
        metrics |= {f"scheduled_{name}": value for name, value in scheduled.items()} | batch.metrics
        with timed(metrics, "sync"):
            await self._leave_gpus_to_learner()
        with timed(metrics, "learn"):
            self._is_mid_step = True
            metrics |= await self._ask_learner("step", usable(batch.trained), scheduled)
            self._is_mid_step = False
        self._bad_steps = self._bad_steps + 1 if metrics["skipped_updates"] else 0
        if self._bad_steps >= MAX_BAD_STEPS:
            problem = f"{MAX_BAD_STEPS} steps in a row had no sampled token or no finite gradient."
            loss = self.settings.learner.loss
            raise TrainingError(f"{problem} Check learner.loss, which is {loss}." if ":" in loss else problem)
        out_of_time = not self._steps_left(metrics)
        try:
            if ahead:
                with timed(metrics, "rollout"):
                    await asyncio.wait([ahead])
            with timed(metrics, "sync"):
                await self._publish(step)
            is_due = step % train.validate_every == 0 or step == train.steps or out_of_time
            if is_due and not self._is_stopping:
                self._validating = asyncio.create_task(self.validate(stage_of(step)))
                metrics |= {f"validation_{name}": value for name, value in (await self._validating).items()}
        finally:  # The step has been learnt, so it is logged, and then saved, whatever failed since.
            journal.progress = replace(journal.progress, seconds=self.budget.spent)
            journal.log(metrics | step_metrics(batch.drawn, self.settings.reward), batch.drawn + batch.added)
            if out_of_time:  # If the run is given more time, its schedule stays at the last value.
                seconds, horizon = (
                    max(self.budget.spent, self.budget.seconds),
                    min(step, journal.progress.horizon),
                )
                journal.progress = replace(journal.progress, seconds=seconds, horizon=horizon)

    async def validate(self, stage: str) -> dict[str, float | None]:
        """Scores the workers' weights, greedily and without control. Only a complete validation counts."""
        if not self.inputs.validation:
            return {}
        requests, start = evaluation_requests(self.inputs.validation, self.rollouts.version), time.monotonic()
        with progress("Validating", len(requests)) as advance:
            patience = self.settings.train.patience
            episodes = await self.rollouts.run_patiently(requests, patience, RETRIES, lambda _: advance(1))
        episodes = await asyncio.gather(*map(self.reward.for_scoring, episodes))
        self._validation_seconds = time.monotonic() - start
        if failed := len(episodes) - len(usable(episodes)):
            culprit = "judge" if any(episode.end == "reward_failed" for episode in episodes) else "retriever"
            warn(f"The {culprit} kept failing {failed} validation episodes, so there is no score.")
            return {}
        Validations(self.journal.folder.path).write(stage, episodes)
        metrics = (
            answer_metrics(episodes)
            | reward_metrics(episodes, self.settings.reward)
            | {"episodes": len(episodes)}
        )
        if stage in (BASE, WARM_START):
            say(
                f"Validation of the {stage} model: EM {metrics['em']:.3f}, {metrics['searches']:.2f} searches"
            )
        return metrics

    async def _imitate(self) -> None:
        seconds = self.settings.warm_start.share * self.budget.seconds
        if self.settings.warm_start.teacher:
            episodes = await teaching.replayed(self.inputs, self.journal.folder, self.job.retriever)
        else:
            episodes = await warm_start.demonstrations(self.rollouts, self.inputs.train, self.settings)
        source = "of the teacher's" if self.settings.warm_start.teacher else "scripted"
        await self._leave_gpus_to_learner()
        count, losses, start = 0, [], time.monotonic()
        with progress("Warm start", len(episodes) * self.settings.warm_start.epochs) as advance:
            for batch, lr in warm_start.updates(episodes, self.settings, seconds):
                losses.append(await self._ask_learner("imitate", batch, lr))
                count += len(batch)
                advance(len(batch))
        say(
            f"Warm start: {count} {source} episodes in {time.monotonic() - start:.0f} s, "
            f"last loss {fmean(losses[-8:]):.3f}"
        )

    def _steps_left(self, *newest: dict[str, Any]) -> float:
        """Returns how many more steps fit in the budget at the recent pace, before a last validation."""
        recent = [row["seconds"] for row in [*self.journal.rows[-RECENT:], *newest]]
        return self.budget.steps_left(fmean(recent or [0]), self._validation_seconds)

    async def _save_what_is_learnt(self) -> None:
        """Waits for the step and the checkpoint that are under way, and saves even if they fail."""
        await asyncio.wait([self._learning, self._saving])
        if self.journal.unsaved:
            if self._is_mid_step:
                error = self._learning.exception()
                if isinstance(error, TrainingError) and not isinstance(error, ExtensionError):
                    return  # The learner hangs, or has died.
                warn("The checkpoint may include some updates of the step that failed, which will run again.")
            self._saving = asyncio.create_task(self._checkpoint())
            await asyncio.shield(self._saving)

    async def _weights(self, step: int) -> Weights:
        return await self._ask_learner("weights", step + 1, self.sync.probe)

    async def _resume(self) -> None:
        if step := self.journal.progress.step:
            say(f"Resuming after step {step}")
            for shard in self.journal.checkpoints.shards(step):
                await self._ask_learner("restore", shard)
        await self._publish(step)

    async def _publish(self, step: int) -> None:
        """Version 0 is the base model, so the weights after `step` steps are version `step + 1`."""
        if self.rollouts.version != step + 1:
            await self.sync.publish(step + 1)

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

        async def import_rllib() -> None:
            await asyncio.sleep(0.1)  # The actors get their calls first, and start during the import.
            scheduler_class()

        await asyncio.gather(job.start_retrieval(), trainer.rollouts.ready(), start_learner(), import_rllib())
        await check.require_encoder(inputs, job.retriever)
        for finding in await check.describe_data(inputs, job.retriever, check.QUICK_SAMPLE):
            say(finding)
        async with aclosing(trainer.reward):
            yield trainer
