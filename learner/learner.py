"""The learner: the policy, its critic and its reference, and everything that changes or copies them."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from deepcontrol_core.records import Trajectory, Weights
from deepcontrol_core.settings import Settings
from deepcontrol_models.loading import load_model
from learner import lora
from learner.memory import plan_memory, room_here
from learner.networks import PACKED, Critic, Policy, compile_layers, recomputing, trunk_of, wants_compiling
from learner.packing import Pack
from learner.ppo import MiniBatch, PolicyStep
from learner.ranks import Ranks, assign, text_layers, whole
from learner.recurrent import restart_at_each_episode
from learner.samples import Sample
from learner.shards import from_shard, to_shards
from learner.trainable import Trainable

Tensors = Iterator[tuple[str, torch.Tensor]]


class Learner:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self.settings = settings
        self.ranks = ranks
        self.memory = plan_memory(settings, ranks.count, ranks.least(room_here(settings, ranks.count)))
        s, is_ppo = settings.learner, settings.learner.algorithm == "ppo"
        self.is_packed = bool(ranks.least(float(not self.memory.why_not_packed)))
        # An episode that is over the limit gets a pack of its own, and ranks still get equally many packs.
        self._pack_tokens = self.memory.pack_tokens if self.is_packed else 1
        self.reference = None  # under LoRA, also the base that the adapters share
        if s.kl or s.lora:
            frozen = self._load(ranks.dtype).requires_grad_(False)
            self.reference = ranks.place(Policy(frozen), s)
        self.model = self._trainable_model()
        self.policy = Trainable(Policy(self.model, is_ppo and s.critic == "shared"), s.lr, s, ranks)
        self.trainables = {"policy": self.policy}
        if is_ppo and s.critic == "separate":
            self.trainables["critic"] = Trainable(Critic(self._trainable_model()), s.critic_lr, s, ranks)
        if self.is_packed and wants_compiling(settings):
            for network in [*(each.network for each in self.trainables.values()), self.reference]:
                if network:
                    compile_layers(network)

    def step(
        self, trajectories: Sequence[Trajectory], scheduled: dict[str, Any] | None = None
    ) -> dict[str, float]:
        """Learns from episodes whose turns have their rewards, with this step's `scheduled` settings."""
        s, temperature = self.settings.learner, self.settings.rollout.temperature
        samples = [Sample.of(trajectory, s.imitation > 0) for trajectory in trajectories if trajectory.turns]
        if not samples:
            return {"skipped_updates": 1}
        now, longest = replace(s, **scheduled or {}), self.settings.protocol.episode_tokens
        step = PolicyStep(samples, now, self.ranks, temperature, self._pack_tokens, longest)
        self._recompute_for(step.batches)
        return step.run(self.policy, self.trainables.get("critic"), self.reference if s.kl else None)

    def imitate(self, trajectories: Sequence[Trajectory], lr: float) -> float:
        """One update towards the turns that stood in scripted episodes. Returns the loss."""
        batch = MiniBatch.of([Sample.of(t) for t in trajectories], self._pack_tokens, self.ranks)
        self._recompute_for([batch])
        total = np.zeros(1)
        for pack in batch.packs:
            with self.ranks.autocast():
                logprobs = self.policy.network(pack, 1.0).logprobs
            loss = -logprobs * pack.gather(lambda sample: sample.mask(slice(1)))
            self.policy.backward(loss, batch.tokens)
            total += float(loss.detach().sum())
        group = self.policy.optimiser.param_groups[0]
        group["lr"] = lr
        self.policy.update()
        group["lr"] = self.settings.learner.lr
        return float(self.ranks.total(total)[0] / batch.tokens)

    def adopt(self, shard: np.ndarray) -> None:
        """Takes part of a warm-started model as the start of the policy, the reference and the critic."""
        self.policy.optimiser.state.clear()
        copies = [("", self.reference.model)] if self.reference else []  # each after its names' prefix
        if self.settings.learner.lora:
            lora.reset(self.model)
        else:
            copies.append(("", self.model))
            if critic := self.trainables.get("critic"):
                trunk = next(
                    name for name, part in self.model.named_children() if part is trunk_of(self.model)
                )
                copies.append((f"{trunk}.", critic.network.trunk))
        parameters = dict(self._plain_model.named_parameters())  # An export also has buffers, which stay.
        for name, tensor in from_shard(shard).items():
            for prefix, module in copies:
                if name in parameters and name.startswith(prefix):
                    assign(module.get_parameter(name.removeprefix(prefix)), tensor)

    @torch.no_grad()
    def describe(self, version: int, probe: list[int], network: Policy | None = None) -> Weights:
        """All but the tensors. A step's memory is given back, for an engine on the same GPU to wake up in."""
        tokens, nothing = np.array(probe), np.zeros(0)
        sample = Sample(tokens, np.arange(1, len(tokens)), nothing, nothing, [], 0, nothing, nothing)
        with self.ranks.autocast():
            logprobs = (network or self.policy.network)(Pack([sample], self.ranks.device), 1.0).logprobs
        torch.cuda.empty_cache()
        shapes = {name: tuple(p.shape) for name, p in self._plain_model.named_parameters()}
        return Weights(version, [], shapes, probe, logprobs.tolist())

    def weights(self, version: int, probe: list[int]) -> Weights:
        """Only rank 0 keeps the shards."""
        shards = list(self._shards(self.tensors()))
        return replace(self.describe(version, probe), shards=shards)

    def has_plain_adapters(self) -> bool:
        """Whether the policy is LoRA on linear layers alone, which an engine can run without merging."""
        return bool(self.settings.learner.lora) and lora.is_plain(self.model)

    def adapters(self, version: int, probe: list[int]) -> Weights:
        tensors = dict(lora.adapters(self.model))
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        shards = list(self._shards(iter(tensors.items())))
        return replace(self.describe(version, probe), shards=shards, shapes=shapes, adapters=True)

    def base_weights(self, probe: list[int]) -> Weights:
        """Returns the frozen weights under the adapters. No episode runs on their version."""
        shards = list(self._shards(self._plain_model.named_parameters()))
        return replace(self.describe(-1, probe, self.reference), shards=shards)

    def send(self, sender: Callable[[Tensors, torch.device, int], Any]) -> Any:
        """Gives the policy's tensors to a function, with this rank's device and number."""
        with _to_the_end(self.tensors()) as tensors:
            return sender(tensors, self.ranks.device, self.ranks.rank)

    def state(self) -> Iterator[np.ndarray]:
        """What a checkpoint holds, a shard at a time. Only rank 0 yields."""

        def tensors() -> Tensors:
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

    @torch.no_grad()
    def tensors(self) -> Tensors:
        """The policy as a plain model, in the engines' precision."""
        for name, tensor in lora.merged(self._plain_model, self.model):
            yield name, whole(tensor.to(self.ranks.dtype))

    @property
    def _plain_model(self) -> Any:
        """The policy's model, without any adapter."""
        return self.reference.model if self.reference and self.settings.learner.lora else self.model

    def _trainable_model(self) -> Any:
        if self.reference and (rank := self.settings.learner.lora):
            model = lora.with_adapter(self.reference.model, rank)
        else:
            model = self._load(self._stored_dtype())
        return recomputing(model, self.memory.recomputed)

    def _load(self, dtype: torch.dtype) -> Any:
        if self.is_packed:
            return restart_at_each_episode(load_model(self.settings.model, dtype, PACKED))
        return load_model(self.settings.model, dtype)

    def _stored_dtype(self) -> torch.dtype:
        """Weights that are loaded as they are stored stay mapped, so a machine's ranks share one copy."""
        stored = AutoConfig.from_pretrained(self.settings.model).dtype
        return stored if stored == self.ranks.dtype else torch.float32

    def _recompute_for(self, batches: Sequence[MiniBatch]) -> None:
        """The plan allows for the largest pack that could come, and these may need less."""
        if not self.memory.recomputed:
            return
        tokens = int(
            -self.ranks.least(-max(pack.tokens.numel() for batch in batches for pack in batch.packs))
        )
        s = self.settings
        sized = replace(
            s,
            learner=replace(s.learner, pack_tokens=tokens),
            protocol=replace(s.protocol, episode_tokens=tokens),
        )
        count = plan_memory(sized, self.ranks.count, self.memory.room).recomputed
        for trainable in self.trainables.values():
            for index, layer in enumerate(text_layers(trainable.network)):
                layer.gradient_checkpointing = index < count

    def _shards(self, tensors: Tensors) -> Iterator[np.ndarray]:
        with _to_the_end(tensors):
            yield from to_shards(tensors) if self.ranks.rank == 0 else ()


@contextmanager
def _to_the_end(tensors: Tensors) -> Iterator[Tensors]:
    """A rank that wants no more of them must still take part in each gather."""
    try:
        yield tensors
    finally:
        deque(tensors, maxlen=0)


def policy_tensors(shards: Iterator[np.ndarray]) -> Tensors:
    """A checkpoint's policy, under the names that transformers gives its weights."""
    for shard in shards:
        for key, tensor in from_shard(shard).items():
            if match := re.fullmatch(r"policy:model\.(.+)/weight", key):
                yield match[1], tensor
