"""The warp of a target that has the most evidence, Jacobian included.

With the GP's correlations fixed and its overall scale free, the evidence of a warp of unit Jacobian
is -(N / 2) log(z'Kh^-1 z) plus a constant, which needs no new factorisation.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from occamgp.errors import InputError
from occamgp.likelihoods.warps import AsinhWarp, PositiveWarp, Warp, with_unit_jacobian
from occamgp.model.scales import robust_deviation
from occamgp.parameters import Vector

_COMMONEST_SHARE, _TIED_PAIRS = 0.1, 0.05
_CLEAR_OF_ZERO = 6.0  # standard deviations of the warped targets
FEWEST_VALUES = 3  # of a target; any warp of two is a straight line


def check_values(targets: Vector, name: str) -> None:
    if len(np.unique(targets)) < FEWEST_VALUES:
        raise InputError(
            f"Target {name!r} has under {FEWEST_VALUES} distinct values, which no warp can change; "
            "fit without one."
        )


def _is_tied(targets: Vector) -> bool:
    counts, rows = np.unique(targets, return_counts=True)[1], len(targets)
    pairs = float(counts @ (counts - 1)) / max(1, rows * (rows - 1))
    return bool(pairs > _TIED_PAIRS or counts.max() > max(4, _COMMONEST_SHARE * rows))


def _shift(targets: Vector) -> float:
    """Zeros stand for a stretch of small values: half of that which holds as many of the next."""
    positive = targets[targets > 0]
    share = min(0.5, len(targets) / len(positive) - 1)
    return float(np.quantile(positive, share)) / 2 if share else 0.0


class Warps:
    """Those that suit `every` target (N,), each with unit Jacobian at the `counted` ones."""

    def __init__(self, every: Vector, counted: Vector) -> None:
        self._targets, ends = counted, np.array([every.min(), every.max()])
        self._middle, self._spread = float(np.median(counted)), robust_deviation(counted)
        reach = np.arcsinh((ends - self._middle) / self._spread) + np.array([-1.0, 1.0])
        widest = math.log(1e3 * np.ptp(ends) / self._spread)
        # A warp could steepen without limit at a much-repeated value, and its evidence with it.
        narrowest = 0.0 if _is_tied(counted) else math.log(3e-3)
        # Each family, and the box that holds its two parameters.
        self._families = [(self._asinh, np.array([reach, (narrowest, widest)]))]
        self._low, self._high = (ends + np.ptp(ends) * np.array([-1, 1])).tolist()
        self._positive_only = bool(ends[0] > 0)
        if ends[0] >= 0:
            self._shift = _shift(every)
            knees = np.log((ends + self._shift) * [1e-3, 1e2])
            self._families.append((self._positive, np.array([knees, np.log([0.2, 2.0])])))
        self._points: dict[int, Vector] = {}

    def _asinh(self, point: Vector) -> Warp:
        anchor = self._middle + self._spread * math.sinh(point[0])
        width = self._spread * math.exp(point[1])
        warp = AsinhWarp(anchor=anchor, width=width, low=self._low, high=self._high)
        return with_unit_jacobian(warp, self._targets)

    def _positive(self, point: Vector) -> Warp:
        knee, power = np.exp(point).tolist()
        warp = PositiveWarp(knee=knee, power=power, shift=self._shift, high=self._high)
        return with_unit_jacobian(warp, self._targets)

    def root(self) -> Warp:
        """Of targets that are never negative: all but their square root."""
        return self._positive(np.log([1e-4 * (self._targets.mean() + self._shift), 0.5]))

    def logarithm(self) -> Warp:
        return self._positive(np.log([1e2 * (self._high + self._shift), 1.0]))

    def _keeps_sign(self, warp: Warp) -> bool:
        """Whether a target that is never negative would have no long tail below zero."""
        if isinstance(warp, PositiveWarp) or len(self._families) == 1:
            return True
        warped = warp(self._targets)
        clear = warp(0.0) < warped.min() - _CLEAR_OF_ZERO * warped.std()
        return self._positive_only and bool(clear)

    def best(self, quadratic: Callable[[Warp | None], float]) -> tuple[Warp, float]:
        """Given z'Kh^-1 z, the best and its nats on no warp. A later call starts from the last."""
        found = []

        def nats(warp: Warp | None) -> float:
            value = quadratic(warp)
            return 0.5 * len(self._targets) * math.log(value) if 0 < value < math.inf else 1e300

        for number, (family, box) in enumerate(self._families):
            if number == 0 and len(self._families) > 1 and not self._positive_only:
                continue

            def cost(point: Vector, family: Callable[[Vector], Warp] = family) -> float:
                return nats(family(point))

            if (start := self._points.get(number)) is None:
                # Much of each box is flat, so a local search needs a coarse one first.
                grid = itertools.product(*map(np.linspace, box[:, 0], box[:, 1], (7, 4)))
                start = min(map(np.array, grid), key=cost)
            inwards = np.diag(np.where(start < box.mean(1), 0.4, -0.4))
            options = {"initial_simplex": [start, *(start + inwards)], "xatol": 0.2, "fatol": 0.1}
            options |= {"maxfev": 40}
            result = minimize(cost, start, method="Nelder-Mead", bounds=box, options=options)
            self._points[number] = result.x
            found.append((result.fun, family(result.x)))
        least, warp = min((each for each in found if self._keeps_sign(each[1])), key=lambda p: p[0])
        return warp, nats(None) - least
