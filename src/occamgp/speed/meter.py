"""Sums of training losses (Ru et al. 2021)."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from occamgp import checks
from occamgp.errors import InputError

SCORES = ("total", "last", "smoothed")
DECAY = 0.9


def _decay(given: Any) -> float:
    if not isinstance(given, Real) or not 0 <= float(given) <= 1:
        raise InputError(f"decay must be a number from 0 to 1; got {given!r}.")
    return float(given)


class TrainingSpeed:
    """Give it each batch's loss, from before the update and without penalties. Lower is better.

    Args:
        steps_per_epoch: Usually `len(loader)`. With 1, give it each epoch's mean loss.
        last_epochs: How many `last` sums.
        decay: From 0 to 1: the factor by which an epoch counts less in `smoothed` than the next.

    The scores are of whole epochs, and are infinite once a loss is not finite.
    """

    def __init__(self, steps_per_epoch: int, *, last_epochs: int = 1, decay: float = DECAY) -> None:
        self._per_epoch = checks.count("steps_per_epoch", steps_per_epoch, least=1)
        self._last_epochs = checks.count("last_epochs", last_epochs, least=1)
        self._decay, self._means = _decay(decay), list[float]()
        self._sum: Any = 0.0
        self._steps = 0

    def add(self, loss: Tensor | float) -> None:
        """A tensor is read only at the epoch's end, so that a GPU is not kept waiting."""
        if isinstance(loss, Tensor) and loss.numel() == 1:
            kind = torch.promote_types(loss.dtype, torch.float32)
            self._sum = self._sum + loss.detach().to(kind).reshape(())
        elif isinstance(loss, Real):
            self._sum += float(loss)
        else:
            raise InputError(f"The loss must be one number; take its mean. Got {loss!r:.60}.")
        self._steps += 1
        if self._steps == self._per_epoch:
            self._means.append(float(self._sum) / self._steps)
            self._sum, self._steps = 0.0, 0

    @property
    def losses(self) -> list[float]:
        """The mean of each whole epoch."""
        return list(self._means)

    def _sum_of(self, decay: float, most: int) -> float:
        if not self._means:
            raise InputError(
                f"No epoch is complete: {self._steps:,} of its {self._per_epoch:,} steps were "
                "added. Train on, or lower steps_per_epoch."
            )
        if not all(map(math.isfinite, [*self._means, float(self._sum)])):
            return math.inf
        return sum(decay**age * mean for age, mean in enumerate(self._means[::-1][:most]))

    @property
    def total(self) -> float:
        """The sum of the epochs' means: TSE."""
        return self._sum_of(1.0, len(self._means))

    @property
    def last(self) -> float:
        """That of the last epochs alone: TSE-E."""
        return self._sum_of(1.0, self._last_epochs)

    @property
    def smoothed(self) -> float:
        """That with earlier epochs discounted: TSE-EMA."""
        return self._sum_of(self._decay, len(self._means))


def score_of(losses: Sequence[float], score: str) -> float:
    """One of `SCORES`, from the epochs' mean losses."""
    meter = TrainingSpeed(1)
    for loss in losses:
        meter.add(loss)
    return float(getattr(meter, score))
