"""A trajectory as the learner sees it."""

from dataclasses import dataclass

import numpy as np

from deepcontrol_core.records import Trajectory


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

    @classmethod
    def of(cls, trajectory: Trajectory) -> "Sample":
        positions = np.flatnonzero(trajectory.sampled)
        rewards = np.zeros(len(positions), np.float32)
        chains: list[list[int]] = [[]]
        for turn in trajectory.turns:
            first, last = positions.searchsorted([turn.start, turn.end - 1])
            rewards[last] = turn.reward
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
        )

    def mask(self, chains: slice = slice(None)) -> np.ndarray:
        """[S]: whether each sampled token is in one of these chains."""
        mask = np.zeros(len(self.positions), bool)
        for chain in self.chains[chains]:
            mask[chain] = True
        return mask
