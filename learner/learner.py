"""The learner: the policy, its critic and its reference, and everything that changes or copies them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from deepcontrol_core.records import Trajectory, Weights
from deepcontrol_core.settings import Settings
from learner.networks import Critic, Policy, load_language_model
from learner.packing import Pack
from learner.ppo import MiniBatch, PolicyStep
from learner.ranks import Ranks, assign, whole
from learner.samples import Sample
from learner.shards import from_shard, to_shards
from learner.trainable import Trainable


class Learner:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self.settings = settings
        self.ranks = ranks
        s, name = settings.learner, settings.model
        self.model = load_language_model(name, torch.float32, s.recompute)
        self.policy = Trainable(Policy(self.model), s.lr, s, ranks)
        self.trainables = {"policy": self.policy}
        # Modules that start as copies of the policy's, or of its trunk, by the prefix of its names.
        self.copies: list[tuple[str, nn.Module]] = [("", self.model)]
        self.reference = None
        if s.kl:
            self.reference = ranks.place(Policy(load_language_model(name, ranks.dtype)).requires_grad_(False))
            self.copies.append(("", self.reference.model))
        if s.algorithm == "ppo":
            critic = Critic(load_language_model(name, torch.float32, s.recompute))
            self.trainables["critic"] = Trainable(critic, s.critic_lr, s, ranks)
            self.copies.append((f"{self.model.base_model_prefix}.", critic.trunk))

    def step(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        """Learns from episodes whose turns have their rewards."""
        samples = [Sample.of(trajectory) for trajectory in trajectories if trajectory.turns]
        if not samples:
            return {"skipped_updates": 1}
        step = PolicyStep(samples, self.settings.learner, self.ranks, self.settings.rollout.temperature)
        return step.run(self.policy, self.trainables.get("critic"), self.reference)

    def imitate(self, trajectories: Sequence[Trajectory], lr: float) -> float:
        """One update towards the turns that stood in scripted episodes. Returns the loss."""
        batch = MiniBatch.of(
            [Sample.of(t) for t in trajectories], self.settings.learner.pack_tokens, self.ranks
        )
        total = np.zeros(1)
        for pack in batch.packs:
            with self.ranks.autocast():
                logprobs, _ = self.policy.network(pack, 1.0)
            loss = -logprobs * pack.gather(lambda sample: sample.mask(slice(1)))
            self.policy.backward(loss, batch.tokens)
            total += float(loss.detach().sum())
        (group,) = self.policy.optimiser.param_groups
        group["lr"] = lr
        self.policy.update()
        group["lr"] = self.settings.learner.lr
        return float(self.ranks.total(total)[0] / batch.tokens)

    def adopt(self, shard: np.ndarray) -> None:
        """Takes part of a warm-started model as the start of the policy, the reference and the critic."""
        self.policy.optimiser.state.clear()
        for name, tensor in from_shard(shard).items():
            for prefix, module in self.copies:
                if name.startswith(prefix):
                    assign(module.get_parameter(name.removeprefix(prefix)), tensor)

    @torch.no_grad()
    def weights(self, version: int, probe: list[int]) -> Weights:
        """The policy in the engines' precision. Only rank 0 keeps the shards."""
        tokens = np.array(probe)
        sample = Sample(tokens, np.arange(1, len(tokens)), np.zeros(0), np.zeros(0), [], 0)
        with self.ranks.autocast():
            logprobs, _ = self.policy.network(Pack([sample], self.ranks.device), 1.0)
        parameters = dict(self.model.named_parameters())
        tensors = ((name, whole(parameter.to(self.ranks.dtype))) for name, parameter in parameters.items())
        return Weights(version, list(self._shards(tensors)), frozenset(parameters), probe, logprobs.tolist())

    def state(self) -> Iterator[np.ndarray]:
        """What a checkpoint holds, a shard at a time. Only rank 0 yields."""

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for role, trainable in self.trainables.items():
                yield from ((f"{role}:{key}", tensor) for key, tensor in trainable.state())
            if self.reference and self.settings.warm_start.episodes:  # otherwise it is the base model
                yield from ((f"reference:{name}", whole(p)) for name, p in self.reference.named_parameters())

        return self._shards(tensors())

    def restore(self, shard: np.ndarray) -> None:
        for name, tensor in from_shard(shard).items():
            role, key = name.split(":")
            if role == "reference" and self.reference:
                assign(self.reference.get_parameter(key), tensor)
            else:
                self.trainables[role].restore(key, tensor)

    def _shards(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[np.ndarray]:
        if self.ranks.rank == 0:
            yield from to_shards(tensors)
        for _ in tensors:  # the other ranks must still take part in each gather
            pass


def policy_tensors(shards: Iterator[np.ndarray]) -> Iterator[tuple[str, torch.Tensor]]:
    """A checkpoint's policy, under the names that transformers gives its weights."""
    for shard in shards:
        for key, tensor in from_shard(shard).items():
            if match := re.fullmatch(r"policy:model\.(.+)/weight", key):
                yield match[1], tensor
