"""Adaptive multiple importance sampling (Cornuet, Marin, Mira and Robert 2012).

Each round draws from a Student-t that is fitted to the weighted draws so far. Every draw is then
weighed against the mixture of all the rounds' proposals, so none is wasted.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular
from scipy.special import gammaln

from occamgp.parameters import Vector

_FREEDOM = 7  # of a proposal, whose tails must be heavier than the target's


def effective_count(weights: Vector) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())


def tempered(log_weights: Vector, least: float) -> Vector:
    """Weights that sum to 1, flattened by a power if they would count as fewer than `least`."""
    finite = np.isfinite(log_weights)
    steps, least = log_weights[finite] - log_weights[finite].max(), min(least, finite.sum() / 3)
    power = 1.0
    while effective_count(np.exp(power * steps)) < least:
        power *= 0.95
    weights = np.zeros(len(log_weights))
    weights[finite] = np.exp(power * steps)
    return np.asarray(weights / weights.sum())


def resampled(weights: Vector, count: int) -> NDArray[np.intp]:
    """So many places, evenly along the weights' running sum (Kitagawa 1996)."""
    return np.searchsorted(np.cumsum(weights) / weights.sum(), (np.arange(count) + 0.5) / count)


class ImportanceSampler:
    """Of a density that is known up to a factor, as `log_density` from points (n, P) to (n,)."""

    def __init__(
        self, log_density: Callable[[Vector], Vector], size: int, generator: np.random.Generator
    ) -> None:
        self._log_density, self._generator = log_density, generator
        self.points, self._values = np.empty((0, size)), np.empty(0)
        self._proposals: list[tuple[Vector, Vector, int]] = []

    def draw(self, centre: Vector, covariance: Vector, count: int) -> None:
        root, generator = np.linalg.cholesky(covariance), self._generator
        stretch = np.sqrt(_FREEDOM / generator.chisquare(_FREEDOM, (count, 1)))
        points = centre + stretch * generator.standard_normal((count, len(centre))) @ root.T
        self._values = np.append(self._values, self._log_density(points))
        self.points = np.vstack([self.points, points])
        self._proposals.append((centre, root.astype(np.float64), count))
        self.__dict__.pop("log_weights", None)

    def draw_adapted(self, count: int) -> None:
        """The last covariance counts as two draws for each dimension, as few could not give one."""
        size, (_, last, _) = self.points.shape[1], self._proposals[-1]
        weights = tempered(self.log_weights, 10 + 2 * size)
        centre, seen = weights @ self.points, effective_count(weights)
        scatter = (weights * (self.points - centre).T) @ (self.points - centre)
        self.draw(centre, (seen * scatter + 2 * size * last @ last.T) / (seen + 2 * size), count)

    @cached_property
    def log_weights(self) -> Vector:
        """(n,), whose exponentials sum to the estimate of the density's integral."""
        size, each = self.points.shape[1], []
        constant = gammaln((_FREEDOM + size) / 2) - gammaln(_FREEDOM / 2)
        constant -= size / 2 * math.log(_FREEDOM * math.pi)
        for centre, root, count in self._proposals:
            squares = np.square(solve_triangular(root, (self.points - centre).T, lower=True)).sum(0)
            tail = (_FREEDOM + size) / 2 * np.log1p(squares / _FREEDOM)
            each.append(math.log(count) + constant - np.log(root.diagonal()).sum() - tail)
        return np.asarray(self._values - np.logaddexp.reduce(each, axis=0))

    @property
    def log_integral(self) -> float:
        return float(np.logaddexp.reduce(self.log_weights))

    @property
    def stderr(self) -> float:
        """Of `log_integral`."""
        weights = np.exp(self.log_weights - self.log_weights.max())
        return math.sqrt(max(0.0, 1 / effective_count(weights) - 1 / len(weights)))
