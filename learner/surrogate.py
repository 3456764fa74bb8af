"""Runs the policy loss that `learner.loss` names, so that a failure of it reaches no weight."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from deepcontrol_core.errors import ExtensionError
from deepcontrol_core.extensions import Extension
from deepcontrol_core.settings import LearnerSettings
from learner.losses import LOSSES, Tokens
from learner.ranks import Ranks
from learner.samples import Sample


class Surrogate:
    """Holds back a failure until every rank can raise it, since the others would wait for this one."""

    def __init__(self, settings: LearnerSettings) -> None:
        self.settings = settings
        self.loss = Extension.load("learner.loss", settings.loss, LOSSES)
        self._problem = ""

    def __call__(self, tokens: Tokens) -> Tensor:
        try:
            return self.checked(tokens) if len(tokens.logprobs) else 0 * tokens.logprobs
        except ExtensionError as error:
            self._problem = self._problem or str(error)
            return 0 * tokens.logprobs

    def checked(self, tokens: Tokens) -> Tensor:
        """Returns the loss of each token, and raises at once if it is unusable."""
        values = self.loss(tokens, self.settings)
        if self.loss.is_built_in:  # A check would make the GPU wait.
            return values
        if not isinstance(values, Tensor) or values.shape != tokens.logprobs.shape:
            found = (
                f"the shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            )
            raise self.loss.error(f"returned {found}. Return a tensor with one loss for each token.")
        if not values.requires_grad:
            raise self.loss.error("returned a loss with no gradient. Compute it from tokens.logprobs.")
        if not values.isfinite().all() and (tokens.logprobs + tokens.advantages).isfinite().all():
            raise self.loss.error("returned NaN or infinity.")
        return values

    def failure(self, ranks: Ranks) -> ExtensionError | None:
        """Returns the first failure on any rank. Every rank must call it."""
        problems = [self._problem] * ranks.count
        if ranks.count > 1 and not self.loss.is_built_in:
            dist.all_gather_object(problems, self._problem)
        return next((ExtensionError(problem) for problem in problems if problem), None)


def labels(samples: Sequence[Sample], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns `Tokens.sequence` and `Tokens.turn`. Each label is the place of the first token that has it."""
    places = np.arange(sum(len(sample.positions) for sample in samples))
    sequence, turn, start = places.copy(), places.copy(), 0
    for sample in samples:
        own = places[start : start + len(sample.positions)]
        for span in sample.spans:
            turn[own[span]] = sequence[own[span]] = own[span.start]
        for indexes in sample.chains:
            sequence[own[indexes]] = own[indexes[0]]
        start += len(own)
    return torch.from_numpy(sequence).to(device), torch.from_numpy(turn).to(device)
