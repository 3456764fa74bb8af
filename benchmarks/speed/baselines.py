"""PPO as other trainers run it: five passes, and logits at every position. It has our kernels."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from deepcontrol_core.records import Trajectory
from deepcontrol_core.settings import Settings
from learner import losses
from learner.advantages import moments, sample_gae, whiten
from learner.attention import Segments
from learner.linear import speed_up_training
from learner.memory import plan_memory, room_here
from learner.networks import Critic, compile_layers, recomputing, wants_compiling
from learner.packing import plan_packs
from learner.ranks import Ranks
from learner.samples import Sample


class Rows:
    """A micro-batch: padded to a width or, with none, end to end with attention inside each episode."""

    def __init__(self, samples: Sequence[Sample], width: int | None, device: torch.device) -> None:
        self.samples, self.device = samples, device
        rows = [torch.from_numpy(sample.tokens).long() for sample in samples]
        lengths = [len(row) for row in rows]
        self.inputs: dict[str, Any] = {"use_cache": False}
        if width:  # on the right, so that the causal kernel needs no mask
            tokens = pad_sequence([*rows, torch.zeros(width).long()], batch_first=True)[:-1]
            starts = np.arange(len(rows)) * width
        else:
            tokens, starts = torch.cat(rows)[None], np.cumsum([0, *lengths[:-1]])
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            self.inputs |= {"position_ids": positions.to(device), "segments": Segments([0, *lengths], device)}
        self.inputs["input_ids"] = tokens.to(device)
        self.predictors = np.concatenate(
            [s.positions - 1 + at for s, at in zip(samples, starts, strict=True)]
        )

    def gather(self, values: Callable[[Sample], np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate([values(sample) for sample in self.samples])).to(self.device)


class BaselineLearner:
    def __init__(self, settings: Settings, ranks: Ranks, padded: bool, stock_kernels: bool) -> None:
        """Its passes are as large as ours, and it recomputes as many layers."""
        self.settings, self.ranks, self.padded = settings.learner, ranks, padded
        memory = plan_memory(settings, 1, room_here(settings, 1))
        self.pack_tokens = memory.pack_tokens
        compiles = wants_compiling(settings) and not stock_kernels
        self.softmax = losses.logprobs_and_entropy
        if compiles:
            self.softmax = torch.compile(self.softmax, dynamic=True)

        def load(dtype: torch.dtype) -> Any:
            attention = "sdpa" if padded else "deepcontrol_packed"
            model = AutoModelForCausalLM.from_pretrained(
                settings.model, dtype=dtype, attn_implementation=attention
            )
            if compiles:
                compile_layers(model)
            if not stock_kernels:
                speed_up_training(model, ranks.device, ranks.dtype)
            return recomputing(model, memory.recomputed).to(ranks.device)

        self.model, self.reference = load(torch.float32), load(ranks.dtype)
        self.critic = Critic(load(torch.float32)).to(ranks.device)

    def step(self, trajectories: Sequence[Trajectory]) -> dict[str, float]:
        s, samples = self.settings, [Sample.of(trajectory) for trajectory in trajectories]
        width = max(len(sample.tokens) for sample in samples) if self.padded else None
        batches = [
            list(self._micro_batches(samples[start : start + s.mini_batch], width))
            for start in range(0, len(samples), s.mini_batch)
        ]
        everything = [rows for batch in batches for rows in batch]
        with torch.no_grad():
            old = {rows: self._logprobs(self.model, rows)[0] for rows in everything}
            reference = {rows: self._logprobs(self.reference, rows)[0] for rows in everything}
            values = {rows: self._values(rows) for rows in everything}
        advantages = {
            sample: sample_gae(sample, own.numpy(), s.gamma, s.lam)
            for rows in everything
            for sample, own in zip(
                rows.samples, values[rows].cpu().split([len(x.positions) for x in rows.samples]), strict=True
            )
        }
        population = moments(np.concatenate(list(advantages.values())))

        def critic_loss(rows: Rows) -> Tensor:
            returns = rows.gather(advantages.__getitem__) + values[rows]
            return losses.value_loss(self._values(rows), values[rows], returns, s.value_clip)

        def policy_loss(rows: Rows) -> Tensor:
            new, entropy = self._logprobs(self.model, rows)
            whitened = rows.gather(lambda sample: whiten(advantages[sample], population))
            weight = losses.engine_weight(
                old[rows], rows.gather(lambda x: x.engine_logprobs), s.max_engine_weight
            )
            surrogate = weight * losses.policy_loss(new, old[rows], whitened, s.clip)
            return surrogate + s.kl * losses.kl_divergence(new, reference[rows]) - s.entropy * entropy

        return {
            "critic_grad_norm": self._train(self.critic, s.critic_lr, critic_loss, batches),
            "grad_norm": self._train(self.model, s.lr, policy_loss, batches),
        }

    def _micro_batches(self, samples: Sequence[Sample], width: int | None) -> Iterator[Rows]:
        if width:
            size = max(1, self.pack_tokens // width)
            groups: Sequence = [samples[start : start + size] for start in range(0, len(samples), size)]
        else:
            groups = plan_packs(samples, self.pack_tokens)
        return (Rows(group, width, self.ranks.device) for group in groups)

    def _logprobs(self, model: Any, rows: Rows) -> tuple[Tensor, Tensor]:
        with self.ranks.autocast():
            logits = model(**rows.inputs).logits.flatten(0, 1)[rows.predictors]
        return self.softmax(logits, rows.gather(lambda s: s.tokens[s.positions]).long(), 1.0)

    def _values(self, rows: Rows) -> Tensor:
        with self.ranks.autocast():
            hidden = self.critic.trunk(**rows.inputs).last_hidden_state
            return self.critic.head(hidden).flatten()[rows.predictors].float()

    def _train(self, network: nn.Module, lr: float, loss: Callable, batches: list[list[Rows]]) -> float:
        s, norms = self.settings, []
        optimiser = torch.optim.AdamW(network.parameters(), lr, weight_decay=s.weight_decay, fused=True)
        for batch in batches:
            tokens = sum(len(rows.predictors) for rows in batch)
            for rows in batch:
                (loss(rows).sum() / tokens).backward()
            norms.append(float(nn.utils.clip_grad_norm_(network.parameters(), s.max_grad_norm)))
            optimiser.step()
            optimiser.zero_grad()
        return float(np.mean(norms))
