"""One step of PPO or GRPO on a batch of episodes."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from deepcontrol_core.settings import LearnerSettings
from learner import losses
from learner.advantages import estimate, sample_gae
from learner.networks import Output
from learner.packing import Pack, plan_packs
from learner.ranks import Ranks
from learner.samples import Sample
from learner.surrogate import Surrogate, labels
from learner.trainable import Trainable

PerToken = dict[Sample, np.ndarray]


@dataclass
class MiniBatch:
    packs: list[Pack]  # this rank's
    tokens: int  # sampled, on all ranks
    packed: Sequence[Sample]  # on all ranks
    episodes: int  # on all ranks, with the idle ones

    @classmethod
    def of(
        cls, samples: Sequence[Sample], pack_tokens: int, ranks: Ranks, idle: Container[Sample] = ()
    ) -> MiniBatch:
        """`idle` samples have no gradient, so they count in the mean and need no pass."""
        packed = [sample for sample in samples if sample not in idle] or samples[:1]
        plan = plan_packs(packed, pack_tokens, ranks.count)[ranks.rank :: ranks.count]
        tokens = sum(len(sample.positions) for sample in samples)
        return cls([Pack(pack, ranks.device) for pack in plan], tokens, packed, len(samples))


class PolicyStep:
    """Old log-probabilities and values are those before the first update. The first mini-batch gets them
    from its own training pass; only the later ones need a pass of their own."""

    def __init__(
        self,
        samples: Sequence[Sample],
        settings: LearnerSettings,
        ranks: Ranks,
        temperature: float,
        pack_tokens: int,
        episode_tokens: int,
    ) -> None:
        self.samples = samples
        self.episode_tokens = episode_tokens
        self.surrogate = Surrogate(settings)
        self.settings = settings
        self.ranks = ranks
        self.temperature = temperature
        self.in_groups: PerToken = {}  # GRPO's advantages
        if settings.algorithm == "grpo":
            self.in_groups = estimate(samples, settings)
        idle = {
            sample
            for sample, advantages in self.in_groups.items()
            if self.surrogate.loss.is_built_in  # A user's loss may have a gradient with no advantage.
            and not (settings.kl or settings.entropy or advantages.any() or sample.imitation.any())
        }
        self.batches = [
            MiniBatch.of(samples[first : first + settings.mini_batch], pack_tokens, ranks, idle)
            for first in range(0, len(samples), settings.mini_batch)
        ]
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=ranks.device))
        self.norms: dict[str, list[float]] = defaultdict(list)

    def run(
        self, policy: Trainable, critic: Trainable | None, reference: nn.Module | None
    ) -> dict[str, float]:
        if self.settings.schedules:
            policy.set_learning_rates(self.settings.lr, self.settings.critic_lr)
            if critic:
                critic.set_learning_rates(self.settings.critic_lr, self.settings.critic_lr)
        if self.settings.algorithm == "grpo":
            old = self._outputs(policy.network, self.batches[1:])
            advantages = self.in_groups
        elif critic:
            advantages = self._estimate(self._train_critic(critic))
            old = self._outputs(policy.network, self.batches[1:])
        else:  # the policy has the value head, and whitening needs every value before the first update
            old = self._outputs(policy.network, self.batches)
            advantages = self._estimate({pack: output.values for pack, output in old.items()})
        anchors = self._outputs(reference, self.batches) if reference else {}
        self._train_policy(policy, old, anchors, advantages)
        return self._metrics()

    def _train_critic(self, critic: Trainable) -> dict[Pack, Tensor]:
        """Returns the old values."""
        with torch.no_grad(), self.ranks.autocast():
            old = {pack: critic.network(pack) for pack in self._packs(self.batches[1:])}
        for batch in self.batches * self.settings.epochs:
            for pack in batch.packs:
                with self.ranks.autocast():
                    values = critic.network(pack)
                before = old.setdefault(pack, values.detach())
                critic.backward(self._value_loss(pack, values, before), batch.tokens)
            self.norms["critic_grad_norm"].append(critic.update())
        return old

    def _train_policy(
        self, policy: Trainable, old: dict[Pack, Output], anchors: dict[Pack, Output], advantages: PerToken
    ) -> None:
        for batch in self.batches * self.settings.epochs:
            for pack in batch.packs:
                with self.ranks.autocast():
                    new = policy.network(pack, self.temperature)
                before = old.setdefault(pack, Output(*(tensor.detach() for tensor in new)))
                loss = self._policy_loss(pack, new, before, anchors.get(pack, new), advantages)
                loss = self._averaged(loss, pack, batch)
                if policy.network.head:
                    loss = loss + self._value_loss(pack, new.values, before.values)
                policy.backward(loss, batch.tokens)
            if failure := self.surrogate.failure(self.ranks):
                policy.optimiser.zero_grad()
                raise failure
            self.norms["grad_norm"].append(policy.update())

    def _policy_loss(
        self, pack: Pack, new: Output, old: Output, anchor: Output, advantages: PerToken
    ) -> Tensor:
        s, engine = self.settings, pack.gather(lambda sample: sample.engine_logprobs)
        own, places = pack.gather(advantages.__getitem__), labels(pack.samples, pack.device)
        surrogate = self.surrogate(losses.Tokens(new.logprobs, old.logprobs, new.entropy, own, *places))
        surrogate = surrogate * losses.engine_weight(old.logprobs, engine, s.max_engine_weight)
        surrogate = surrogate * pack.gather(Sample.mask)
        kl = losses.kl_divergence(new.logprobs, anchor.logprobs)
        imitation = -new.logprobs * pack.gather(lambda sample: sample.imitation)
        change, (low, high) = (new.logprobs - old.logprobs).expm1(), losses.clip_range(s)
        self._record(
            policy_loss=surrogate,
            kl=kl,
            entropy=new.entropy,
            logprob_gap=(old.logprobs - engine).abs() * pack.gather(lambda sample: sample.as_sampled),
            imitation_loss=imitation,
            clip_fraction=(change < -low) | (change > high),
        )
        return surrogate + s.imitation * imitation + s.kl * kl - s.entropy * new.entropy

    def _averaged(self, loss: Tensor, pack: Pack, batch: MiniBatch) -> Tensor:
        """Weights the tokens so that their mean over the mini-batch is the one in `learner.average`."""
        if self.settings.average == "token":
            return loss
        mean_length = batch.tokens / batch.episodes
        if self.settings.average == "constant":
            return loss * (mean_length / self.episode_tokens)
        return loss * pack.gather(
            lambda sample: np.full_like(sample.rewards, mean_length / len(sample.rewards))
        )

    def _value_loss(self, pack: Pack, values: Tensor, old: Tensor) -> Tensor:
        returns = pack.gather(self._advantages(pack, old).__getitem__) + old
        loss = losses.value_loss(values, old, returns, self.settings.value_clip) * pack.gather(Sample.mask)
        self._record(value_loss=loss, value=old)
        return loss

    def _advantages(self, pack: Pack, values: Tensor) -> PerToken:
        s = self.settings
        return {
            sample: sample_gae(sample, own, s.gamma, s.lam) for sample, own in pack.scatter(values).items()
        }

    def _estimate(self, values: dict[Pack, Tensor]) -> PerToken:
        """Shares the critic's values between the ranks, so that the estimator sees the whole step on each."""
        here = {
            sample: own for pack, tensor in values.items() for sample, own in pack.scatter(tensor).items()
        }
        parts = [here.get(sample, np.zeros_like(sample.rewards)) for sample in self.samples]
        shared = np.split(self.ranks.total(np.concatenate(parts)), np.cumsum([len(part) for part in parts]))
        for sample, own in zip(self.samples, shared, strict=False):
            sample.values = own
        return estimate(self.samples, self.settings)

    @torch.no_grad()
    def _outputs(self, network: nn.Module, batches: Sequence[MiniBatch]) -> dict[Pack, Output]:
        with self.ranks.autocast():
            return {pack: network(pack, self.temperature) for pack in self._packs(batches)}

    @staticmethod
    def _packs(batches: Sequence[MiniBatch]) -> Iterator[Pack]:
        return (pack for batch in batches for pack in batch.packs)

    def _record(self, **values: Tensor) -> None:
        for name, tensor in values.items():
            self.sums[name] += tensor.detach().sum()  # left on the device, which then never waits for us

    def _metrics(self) -> dict[str, float]:
        """Returns means over the tokens that had a pass."""
        samples = [sample for batch in self.batches for sample in batch.packed]
        tokens = self.settings.epochs * sum(len(sample.positions) for sample in samples)
        means = self.ranks.total(np.array(list(map(float, self.sums.values())))) / tokens
        metrics = dict(zip(self.sums, means.tolist(), strict=True))
        metrics["logprob_gap"] /= np.concatenate([sample.as_sampled for sample in samples]).mean().item()
        return {
            **metrics,
            **{name: float(np.mean(norms)) for name, norms in self.norms.items()},
            "skipped_updates": sum(int((~np.isfinite(norms)).sum()) for norms in self.norms.values()),
        }
