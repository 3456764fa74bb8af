"""One step of PPO or GRPO on a batch of episodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from deepcontrol_core.settings import LearnerSettings
from learner import losses
from learner.advantages import group_advantages, moments, sample_gae, whiten
from learner.packing import Pack, plan_packs
from learner.ranks import Ranks
from learner.samples import Sample
from learner.trainable import Trainable

PerToken = dict[Sample, np.ndarray]


@dataclass
class MiniBatch:
    packs: list[Pack]  # this rank's
    tokens: int  # sampled, on all ranks

    @classmethod
    def of(cls, samples: Sequence[Sample], pack_tokens: int, ranks: Ranks) -> "MiniBatch":
        plan = plan_packs(samples, pack_tokens, ranks.count)[ranks.rank :: ranks.count]
        return cls([Pack(pack, ranks.device) for pack in plan], sum(len(s.positions) for s in samples))


class PolicyStep:
    """Old log-probabilities and values are those before the first update. The first mini-batch gets them
    from its own training pass; only the later ones need a pass of their own."""

    def __init__(
        self, samples: Sequence[Sample], settings: LearnerSettings, ranks: Ranks, temperature: float
    ) -> None:
        self.samples = samples
        self.settings = settings
        self.ranks = ranks
        self.temperature = temperature
        size = settings.mini_batch
        starts = range(0, len(samples), size)
        self.batches = [MiniBatch.of(samples[i : i + size], settings.pack_tokens, ranks) for i in starts]
        self.sums: dict[str, float] = defaultdict(float)
        self.norms: dict[str, list[float]] = defaultdict(list)

    def run(
        self, policy: Trainable, critic: Trainable | None, reference: nn.Module | None
    ) -> dict[str, float]:
        if critic:
            advantages = self._whitened(self._train_critic(critic))
        else:
            advantages = dict(zip(self.samples, group_advantages(self.samples), strict=True))
        self._train_policy(policy, reference, advantages)
        return self._metrics()

    def _train_critic(self, critic: Trainable) -> PerToken:
        """Returns the advantages, from the old values."""
        s = self.settings
        with torch.no_grad(), self.ranks.autocast():
            old = {pack: critic.network(pack) for pack in self._packs(self.batches[1:])}
        advantages: PerToken = {}
        for batch in self.batches * s.epochs:
            for pack in batch.packs:
                with self.ranks.autocast():
                    values = critic.network(pack)
                for sample, before in pack.scatter(old.setdefault(pack, values.detach())).items():
                    advantages[sample] = sample_gae(sample, before, s.gamma, s.lam)
                returns = pack.gather(advantages.__getitem__) + old[pack]
                loss = losses.value_loss(values, old[pack], returns, s.value_clip) * pack.gather(Sample.mask)
                critic.backward(loss, batch.tokens)
                self._record(value_loss=loss, value=old[pack])
            self.norms["critic_grad_norm"].append(critic.update())
        return advantages

    def _whitened(self, advantages: PerToken) -> PerToken:
        own = sum((moments(values[sample.mask()]) for sample, values in advantages.items()), np.zeros(3))
        population = self.ranks.total(own)
        return {sample: whiten(values, population) for sample, values in advantages.items()}

    def _train_policy(self, policy: Trainable, reference: nn.Module | None, advantages: PerToken) -> None:
        s = self.settings
        old = self._logprobs(policy.network, self.batches[1:])
        anchors = self._logprobs(reference, self.batches) if reference else {}
        for batch in self.batches * s.epochs:
            for pack in batch.packs:
                with self.ranks.autocast():
                    logprobs, entropy = policy.network(pack, self.temperature)
                before = old.setdefault(pack, logprobs.detach())
                engine = pack.gather(lambda sample: sample.engine_logprobs)
                surrogate = losses.policy_loss(logprobs, before, pack.gather(advantages.__getitem__), s.clip)
                surrogate = surrogate * losses.engine_weight(before, engine, s.max_engine_weight)
                surrogate = surrogate * pack.gather(Sample.mask)
                kl = losses.kl_divergence(logprobs, anchors.get(pack, logprobs))
                policy.backward(surrogate + s.kl * kl - s.entropy * entropy, batch.tokens)
                self._record(
                    policy_loss=surrogate,
                    kl=kl,
                    entropy=entropy,
                    logprob_gap=(before - engine).abs(),
                    clip_fraction=(logprobs - before).expm1().abs() > s.clip,
                )
            self.norms["grad_norm"].append(policy.update())

    @torch.no_grad()
    def _logprobs(self, network: nn.Module, batches: Sequence[MiniBatch]) -> dict[Pack, Tensor]:
        with self.ranks.autocast():
            return {pack: network(pack, self.temperature)[0] for pack in self._packs(batches)}

    @staticmethod
    def _packs(batches: Sequence[MiniBatch]) -> Iterator[Pack]:
        return (pack for batch in batches for pack in batch.packs)

    def _record(self, **values: Tensor) -> None:
        for name, tensor in values.items():
            self.sums[name] += float(tensor.detach().sum())

    def _metrics(self) -> dict[str, float]:
        tokens = self.settings.epochs * sum(batch.tokens for batch in self.batches)
        means = self.ranks.total(np.array(list(self.sums.values()))) / tokens
        return {
            **dict(zip(self.sums, means.tolist(), strict=True)),
            **{name: float(np.mean(norms)) for name, norms in self.norms.items()},
            "skipped_updates": sum(int((~np.isfinite(norms)).sum()) for norms in self.norms.values()),
        }
