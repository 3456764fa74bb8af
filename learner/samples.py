"""A trajectory as the learner sees it."""

from dataclasses import dataclass, field

import numpy as np

from deepcontrol_core.records import SearchStep, Trajectory, Turn
from learner.unguided import without_guidance


@dataclass(eq=False)
class Sample:
    tokens: np.ndarray  # [T], up to the last sampled one
    positions: np.ndarray  # [S], of the sampled tokens
    engine_logprobs: np.ndarray  # [S]
    rewards: np.ndarray  # [S]
    # Indexes into S along which reward flows back: the turns that stood, then each overruled answer as a
    # dead end. An overruled search is in none, and so outside the policy loss.
    chains: list[np.ndarray]
    group: int
    imitation: np.ndarray  # [S]: for the tokens of a guided action, the episode's success
    as_sampled: np.ndarray  # [S]: whether each has the context that the engine saw
    turns: list[Turn] = field(default_factory=list)
    spans: list[slice] = field(default_factory=list)  # each turn's tokens, as a slice of S
    steps: list[SearchStep] = field(default_factory=list)
    values: np.ndarray | None = None  # [S]: the critic's, before the step's first update; None under GRPO

    @classmethod
    def of(cls, trajectory: Trajectory, retold: bool = False) -> Sample:
        if retold:
            trajectory = without_guidance(trajectory)
        positions = np.flatnonzero(trajectory.sampled)
        rewards = np.zeros(len(positions), np.float32)
        imitation, as_sampled = np.zeros_like(rewards), np.ones(len(positions), bool)
        chains: list[list[int]] = [[]]
        spans = []
        for turn in trajectory.turns:
            first, last = positions.searchsorted([turn.start, turn.end - 1])
            rewards[last] = turn.reward
            spans.append(slice(int(first), int(last) + 1))
            if retold and turn.complied is not None:
                as_sampled[first:] = False
                # A thought may speak of the message that is gone, so only the action is imitated.
                imitation[first + turn.thought : last + 1] = turn.complied * trajectory.success
            if not turn.overruled:
                chains[0] += range(first, last + 1)
            elif turn.action == "answer":
                chains.append(list(range(first, last + 1)))
        return cls(
            trajectory.tokens[: positions[-1] + 1],
            positions,
            trajectory.logprobs[positions],
            rewards,
            [np.array(chain) for chain in chains if chain],
            trajectory.request.group,
            imitation,
            as_sampled,
            trajectory.turns,
            spans,
            trajectory.steps,
        )

    @property
    def returns(self) -> list[float]:
        """The sum of the rewards along each chain."""
        return [float(self.rewards[chain].sum()) for chain in self.chains]

    def mask(self, chains: slice = slice(None)) -> np.ndarray:
        """[S]: whether each sampled token is in one of these chains."""
        mask = np.zeros(len(self.positions), bool)
        for chain in self.chains[chains]:
            mask[chain] = True
        return mask
