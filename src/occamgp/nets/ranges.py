"""The steps that a network's half-ranges take."""

import torch
from torch import Tensor

from occamgp.errors import InputError
from occamgp.nets.range_methods import RangeMethod
from occamgp.transforms.base import Chain, Range

# In units of each range's own step. No gradient could widen a range of 0, so none falls to it.
_START, _LEAST, _RATE = 0.4, 0.1, 0.4


def starts_and_limits(chain: Chain) -> Tensor:
    """(3, K)."""

    def of(each: Range) -> tuple[float, float, float]:
        least = max(each.least, _LEAST * each.step)
        default = each.step if each.least else 0.0 if each.fixed else _START * each.step
        start = default if each.given is None else each.given
        return (start, start, start) if each.fixed else (start, min(least, start), each.limit)

    return torch.tensor([of(each) for each in chain.ranges], dtype=torch.float64).T.contiguous()


class Ranges:
    """Adam on the free ranges, each in units of its own step and within its limits."""

    def __init__(self, chain: Chain, rounds: int) -> None:
        self._units = torch.tensor([each.step for each in chain.ranges], dtype=torch.float64)
        table = starts_and_limits(chain)
        self.values, self._low, self._high = table[0], table[1], table[2]
        self._steps = torch.zeros_like(self._units)
        rate = _RATE * min(1.0, (RangeMethod.rounds / rounds) ** 0.7)
        self._optimiser = torch.optim.Adam([self._steps], rate, (0.7, 0.95), maximize=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimiser, lambda done: min(1.0, 3 * (1 - done / rounds))
        )

    def ascend(self, gradient: Tensor) -> Tensor:
        if not gradient.isfinite().all():
            raise InputError("The ranges' gradient is NaN or infinite; lower learning_rate.")
        self._steps.zero_().grad = gradient
        self._optimiser.step()
        self._schedule.step()
        self.values = (self.values + self._steps * self._units).clamp(self._low, self._high)
        return self.values

    def leap(self, method: RangeMethod) -> Tensor:
        """Double each wide range where that gains. Half of a full turn is a local optimum."""
        wide = (self.values > 2 * self._units) & (self.values < self._high)
        if not wide.any() or (best := method.value()) is None:
            return self.values
        for index in wide.nonzero().ravel():
            method.copies.ranges = tried = self.values.clone()
            tried[index] = torch.minimum(2 * tried[index], self._high[index])
            if (value := method.value()) is not None and value > best:
                best, self.values = value, tried
        return self.values
