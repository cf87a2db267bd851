"""The starts, limits and priors of a kernel's parts along time.

A series may trend far, so its variance says little of its parts. They are measured against how it
changes from one row to the next, and share a shift for their overall size.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from occamgp.kernels import (
    DampedSlope,
    Intercepts,
    Kernel,
    Linear,
    Matern52,
    RandomWalk,
    Season,
    Stationary,
)
from occamgp.kernels.base import parts_of
from occamgp.kernels.ranked import has_ranks
from occamgp.kernels.temporal import Temporal
from occamgp.model.dataset import Dataset
from occamgp.model.scales import Scales
from occamgp.parameters import OTHER, ParameterRange

# Each prior's median for a series of 50 steps, the power of the length by which that changes, and
# the standard deviation of its logarithm. Variances are shares of a step's mean square, and times
# are in steps. They were fitted to the forecasts of a third of the M3 competition's series.
_PRIORS = {
    "walk": (0.06, -0.2, 1.4),
    "slope": (0.027, -2.0, 2.2),
    "damping": (3.5, 0.6, 0.5),
    "drift": (0.017, -1.2, 2.3),
    "short": (0.06, 1.0, 1.6),
    "memory": (5.4, 0.9, 1.0),
    "season": (0.12, 0.0, 2.7),
    "smoothness": (2.0, -0.3, 0.65),
    "constancy": (32.0, -0.2, 1.1),  # in periods
    "noise": (0.11, 0.2, 2.3),
}
_SIZE = 1.0  # the standard deviation of the variances' common shift
_USUAL_STEPS, _FITTED_STEPS = 50, (14, 130)
_LIMITS = 1e-8, 1e5
_TIMES = "damping", "memory", "smoothness", "constancy"


def _around(median: float, spread: float) -> ParameterRange:
    return ParameterRange.around(OTHER, median, 1.0, (1e-4, 1e2)).with_prior(1.0, spread)


@dataclass(frozen=True)
class TimeScales:
    """Attributes:
    column: The input that is time.
    step, steps: The usual time between rows, and how many such steps they span.
    change: The mean square of the target's changes from row to row, without the wildest.
    variance: The target's.
    is_whole: Whether the parts along time are most of the kernel, and so say what noise to expect.
    """

    column: int
    step: float
    steps: float
    change: float
    variance: float
    is_whole: bool

    @classmethod
    def of(cls, kernel: Kernel, scales: Scales, data: Dataset) -> Self | None:
        parts = list(parts_of(kernel, list(range(len(scales.inputs)))))
        if not (times := [seen[0] for part, seen in parts if isinstance(part, Temporal)]):
            return None
        groups = sorted({c for part, seen in parts if type(part) is Intercepts for c in seen})
        inputs, targets = data.inputs.cpu().numpy(), data.targets.cpu().numpy()
        order = np.lexsort(inputs[:, [times[0], *groups]].T)
        within = ~np.diff(inputs[:, groups][order], axis=0).any(axis=1)
        steps = np.diff(inputs[order, times[0]])[within]
        step = float(np.median(steps[steps > 0])) if steps.any() else float(scales.inputs[times[0]])
        squares = np.diff(targets[order])[within] ** 2
        change = np.minimum(squares, 4 * np.quantile(squares, 0.9)).mean() if squares.any() else 0
        change = max(float(change), 1e-5 * scales.target)
        count = float(np.ptp(inputs[:, times[0]])) / step + 1
        return cls(times[0], step, count, change, scales.target, not has_ranks(kernel))

    def _range(self, name: str, unit: float) -> ParameterRange:
        median, power, spread = _PRIORS[name]
        steps = float(np.clip(self.steps, *_FITTED_STEPS))
        median *= (steps / _USUAL_STEPS) ** power
        # Less is known of series that are longer than those.
        spread = math.hypot(spread, 0.7 * math.log(max(1.0, self.steps / steps)))
        limits = (0.1, 10.0) if name == "smoothness" else (0.1, 1e8) if name in _TIMES else _LIMITS
        found = ParameterRange.around(OTHER, unit, float(np.clip(median, *limits)), limits)
        return replace(found.with_prior(1.0, spread), scale=_SIZE * (name not in _TIMES))

    def ranges_of(
        self,
        part: Kernel,
        columns: NDArray[np.intp],
        others: dict[str, ParameterRange],
        variance: float,
    ) -> dict[str, ParameterRange]:
        """By name, those that replace the `others`. `variance` is 1 for a later factor."""
        step, change, wanted = self.step, self.change * variance / self.variance, {}
        if isinstance(part, RandomWalk):
            wanted = {"variance": ("walk", change / step)}
        elif isinstance(part, DampedSlope):
            wanted = {"variance": ("slope", change / step**2), "lengthscale": ("damping", step)}
        elif isinstance(part, Season):
            period = math.exp(others["period"].usual[0]) if "period" in others else part.period
            wanted = {"variance": ("season", change), "lengthscale": ("constancy", period)}
            wanted["smoothness"] = "smoothness", 1.0
        elif columns.tolist() == [self.column] and type(part) is Linear:
            wanted = {"variance": ("drift", change / step**2)}
        elif columns.tolist() == [self.column] and isinstance(part, Stationary):
            span = step * self.steps
            if (
                "lengthscale" not in part.left_out
                and part.lengthscale > span / 2
                and type(part) is Matern52
            ):  # a trend
                return {
                    "variance": _around(30 * variance, 2.5),
                    "lengthscale": _around(3 * span, 0.7),
                }
            wanted = {"variance": ("short", change), "lengthscale": ("memory", step)}
        return {name: self._range(*each) for name, each in wanted.items()}

    def for_noise(self, usual: ParameterRange) -> ParameterRange:
        if not self.is_whole or usual.low == usual.high:
            return usual
        found = self._range("noise", self.change)
        start = np.clip(found.usual, usual.low, usual.high)
        return replace(found, role=usual.role, usual=start, low=usual.low, high=usual.high)
