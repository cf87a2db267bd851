"""New targets' distribution under a likelihood of which only `log_prob` is known.

The target's quantiles are tabulated at fixed values of the function, by integrating `log_prob` on a
grid that moves to where the probability is. Rows interpolate between those values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from occamgp.errors import InputError
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.quadrature import hermite, strata
from occamgp.parameters import Vector

_LEVELS = np.linspace(-5.5, 5.5, 221)  # of the quantiles, in a normal's standard deviations
_NODES_PER_SPREAD, _REFINEMENTS, _NORMALISED = 50, 4, 0.02
_LATTICE = 1597, 987  # Fibonacci numbers, which spread its points most evenly
_ANY_COUNT = 2.0**50
_SUPPORTS = ((-np.inf, np.inf), (0.0, np.inf), (0.0, 1.0))


@dataclass(frozen=True)
class TargetScale:
    """Of the training targets: their quantiles, and the function's usual value and spread."""

    quantiles: list[float]
    centre: list[float]
    spread: float


class QuantileTable:
    """`log_prob` takes arrays (G,) of targets and one value of the function."""

    def __init__(
        self, log_prob: Callable[[Vector, float], Vector], seen: TargetScale, *, discrete: bool
    ) -> None:
        self._log_prob, self.target_scale, self.discrete = log_prob, seen, discrete
        values = np.array(seen.quantiles)
        steps = (np.ptp(values) or np.abs(values).max() or 1.0) * np.geomspace(1e-12, 1e6, 91)
        around = [values, values[0] - steps, values[-1] + steps, steps, [0.0, 1.0]]
        self._first_grid = np.concatenate(around)
        self._nodes: dict[int, Vector] = {}
        self._supports = [*_SUPPORTS, *[(0.0, self._largest_count())] * discrete]

    def _largest_count(self) -> float:
        """That `log_prob` accepts; if it accepts any, the largest that was seen."""
        seen = self.target_scale.quantiles[-1]
        low, high = seen, _ANY_COUNT
        while high - low > 1:
            try:
                self._log_prob(np.array([middle := (low + high) // 2]), self.target_scale.centre[0])
                low = middle
            except (ValueError, IndexError):
                high = middle
        return low if high < _ANY_COUNT else seen

    def _masses(self, grid: Vector, f: float) -> Vector:
        """The probability between each point of the grid and the one before, up to it."""
        density = np.nan_to_num(np.exp(self._log_prob(grid, f)), nan=0.0, posinf=0.0)
        masses = np.diff(grid) * (density[1:] + density[:-1]) / 2
        if self.discrete:  # the trapezoid rule for a sum, which is exact between neighbours
            return np.append(density[0], masses + np.diff(density) / 2)
        return np.append(0.0, masses)

    def _integrate(self, f: float, low: float, high: float) -> Vector | None:
        grid = np.append(self._first_grid, f)
        for _ in range(_REFINEMENTS + 1):
            grid = np.unique((np.round(grid) if self.discrete else grid).clip(low, high))
            if not self.discrete:
                grid = grid[(grid > low) & (grid < high)]
            masses, last = self._masses(grid, f), grid
            if not 0 < (total := masses.sum()) < np.inf:
                return None
            below = np.cumsum(masses) / total
            quantiles = np.interp(ndtr(_LEVELS), below, grid)
            grid = np.concatenate([grid, quantiles, (grid[1:] + grid[:-1])[masses[1:] > 0] / 2])
        if abs(total - 1) > _NORMALISED:
            return None
        middles = np.append(last[0], (last[1:] + last[:-1] + self.discrete) / 2)
        mean = masses @ middles / total
        variance = masses @ (middles - mean) ** 2 / total
        return np.append(np.ceil(quantiles) if self.discrete else quantiles, [mean, variance])

    def _node(self, number: int) -> Vector:
        if number not in self._nodes:
            f = self.target_scale.centre[0] + self.target_scale.spread * np.sinh(
                number / _NODES_PER_SPREAD
            )
            found = None
            for low, high in self._supports:
                try:
                    with np.errstate(all="ignore"):
                        found = self._integrate(float(f), low, high) if found is None else found
                except (ValueError, IndexError):  # it refuses targets outside its support
                    continue
            self._nodes[number] = np.full(len(_LEVELS) + 2, np.nan) if found is None else found
        return self._nodes[number]

    def at(self, f: Vector, columns: np.ndarray | int) -> Vector:
        """For each f, a quantile by its place in `_LEVELS`; or the mean (-2) or variance (-1)."""
        place = (
            np.arcsinh((f - self.target_scale.centre[0]) / self.target_scale.spread)
            * _NODES_PER_SPREAD
        )
        left = np.floor(place).astype(np.intp)
        first = int(left.min())
        table = np.array([self._node(number) for number in range(first, int(left.max()) + 2)])
        below, above = table[left - first, columns], table[left - first + 1, columns]
        return np.asarray(below + (place - left) * (above - below))

    def quantiles(self, f: Vector, normal: Vector) -> Vector:
        """The targets that stand as high, given each f, as these values of a standard normal."""
        place = np.interp(normal, _LEVELS, np.arange(len(_LEVELS)))
        if self.discrete:
            return np.round(self.at(f, np.round(place).astype(np.intp)))
        left = place.astype(np.intp).clip(max=len(_LEVELS) - 2)
        return np.asarray(
            (1 + left - place) * self.at(f, left) + (place - left) * self.at(f, left + 1)
        )


_MOST_TABLES = 64


class NotNormalised(InputError):
    pass


def _known(values: Vector) -> Vector:
    if np.isnan(values).any():
        raise NotNormalised(
            "The likelihood's log_prob does not sum to 1 over the targets at these inputs. Include "
            "its constants, return -inf for a target that cannot arise, and set discrete = True "
            "for whole numbers. Or predict the function alone, with latent=True."
        )
    return values


class Tabulated(Observations):
    def __init__(self, table: QuantileTable, mean: Vector, variance: Vector) -> None:
        super().__init__(mean, variance)
        self._table = table

    def _function(self, nodes: Vector) -> Vector:
        return self.mean[:, None] + np.sqrt(self.variance)[:, None] * nodes

    @cached_property
    def _sorted(self) -> Vector:
        """(n, S) equally likely targets."""
        count, stride = _LATTICE
        nodes = strata(count)
        found = self._table.quantiles(
            self._function(nodes), nodes[np.arange(count) * stride % count]
        )
        return np.sort(_known(found), axis=1)

    def moments(self) -> tuple[Vector, Vector]:
        nodes, weights = hermite(8)
        means, variances = (_known(self._table.at(self._function(nodes), i)) for i in (-2, -1))
        mean = means @ weights
        return mean, (variances + (means - mean[:, None]) ** 2) @ weights

    def cdf(self, y: Vector) -> Vector:
        return np.asarray(np.mean(self._sorted <= y[:, None], axis=1))

    def quantile(self, probability: float) -> Vector:
        return self._sorted[:, int(probability * self._sorted.shape[1])]

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        return _known(self._table.quantiles(f, generator.standard_normal(f.shape)))


class ByConditions(Observations):
    """With a `table` for each distinct line of the rows' `sizes` (n, K), such as exposures."""

    def __init__(
        self,
        table: Callable[[tuple[float, ...]], QuantileTable],
        sizes: Vector,
        mean: Vector,
        variance: Vector,
    ) -> None:
        super().__init__(mean, variance)
        self._table = table
        self._lines, self._which = np.unique(sizes, axis=0, return_inverse=True)

    def _joined(self, of: Callable[[Tabulated, Any], Vector]) -> Vector:
        if len(self._lines) > _MOST_TABLES:
            raise NotNormalised(
                "Your own likelihood is tabulated for each exposure or number of trials, so give "
                f"at most {_MOST_TABLES} different ones at a time; round them, or use latent=True."
            )
        groups = [np.flatnonzero(self._which.ravel() == i) for i in range(len(self._lines))]
        parts = [
            of(Tabulated(self._table(tuple(line)), self.mean[rows], self.variance[rows]), rows)
            for line, rows in zip(self._lines.tolist(), groups, strict=True)
        ]
        return np.asarray(np.concatenate(parts)[np.concatenate(groups).argsort()])

    def moments(self) -> tuple[Vector, Vector]:
        mean, variance = self._joined(lambda each, _: np.column_stack(each.moments())).T
        return mean, variance

    def cdf(self, y: Vector) -> Vector:
        return self._joined(lambda each, rows: each.cdf(y[rows]))

    def quantile(self, probability: float) -> Vector:
        return self._joined(lambda each, _: each.quantile(probability))

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        return self._joined(lambda each, rows: each.draw(f[rows], generator))
