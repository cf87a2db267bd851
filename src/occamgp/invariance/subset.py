"""The exact evidence of a few hundred inputs, as a function of the ranges and the base kernel.

The covariance is v (K + r k I), where k is the mean of K's diagonal. Averaging shrinks K, so the
noise is held as the ratio r, and the variance v is always at its best, which has a closed form.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.invariance.orbits import Orbits
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.tiles import orbits as tiles

_STANDARD_ERRORS = 2.0


class OrbitParameters(NamedTuple):
    """The lengthscales (1,) or (d,), the noise ratio (1,), and the ranges (K,)."""

    log_lengthscales: Vector
    log_ratio: Vector
    ranges: Vector

    def with_range(self, number: int, value: float) -> "OrbitParameters":
        ranges = self.ranges.copy()
        ranges[number] = value
        return self._replace(ranges=ranges)

    @property
    def ratio(self) -> float:
        return math.exp(self.log_ratio[0])


@dataclass(frozen=True, eq=False)
class Score:
    """`terms` (n,) are each row's log density given the rows before it."""

    terms: Vector
    variance: float
    noise_variance: float

    @property
    def value(self) -> float:
        return float(self.terms.sum())

    def clearly_beats(self, other: "Score") -> bool:
        """By more than the choice of rows would explain."""
        gains = self.terms - other.terms
        return bool(gains.sum() > _STANDARD_ERRORS * gains.std() * len(gains) ** 0.5)


def at(orbits: Orbits, setting: OrbitParameters) -> Orbits:
    """With these ranges, and with coordinates in these lengthscales."""
    embedding = orbits.embedding.scaled(torch.from_numpy(np.exp(-setting.log_lengthscales)))
    return replace(orbits, ranges=torch.from_numpy(setting.ranges), embedding=embedding)


@dataclass(frozen=True, eq=False)
class Subset:
    """Images (n, C, H, W) and their targets (n, R), each with an independent GP."""

    orbits: Orbits
    images: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def _solve(self, points: Tensor, ratio: float) -> tuple[Score, Tensor, Tensor]:
        """Also the Cholesky factor of the covariance over v, and the targets (R, n) it whitens."""
        covariance = tiles.cross(points, points, lower=True).double()
        covariance.diagonal().add_(noise := ratio * float(covariance.diagonal().mean()))
        factor = dense.cholesky(covariance)
        whitened = dense.solve_rows(factor, dense.transposed(self.targets))
        variance = max(float(whitened.square().mean()), 1e-300)
        logarithms = math.log(2 * math.pi * variance) + 2 * factor.diagonal().log()
        terms = -0.5 * (whitened.square() / variance + logarithms).sum(dim=0)
        return Score(terms.cpu().numpy(), variance, variance * noise), factor, whitened

    def score(self, setting: OrbitParameters) -> Score:
        return self._solve(at(self.orbits, setting).points(self.images), setting.ratio)[0]

    def differentiate(self, setting: OrbitParameters) -> tuple[Score, OrbitParameters]:
        """The score, and the gradient of its value."""
        traced = at(self.orbits, setting).traced(self.images)
        score, factor, whitened = self._solve(points := traced.points, setting.ratio)
        weights = dense.solve_rows(factor, whitened, transpose=True)
        # By each entry of the lower triangle, which off the diagonal stands for two.
        slopes = dense.inverse_lower(factor).mul_(-len(weights))
        slopes.addmm_(weights.T, weights, alpha=1 / score.variance).tril_().diagonal().mul_(0.5)
        by_noise = float(slopes.trace())
        slopes.diagonal().add_(by_noise * setting.ratio / len(self))
        by_points = tiles.own_gradient(points, slopes)
        by_lengthscales = -(by_points * points).sum(dim=(0, 1), dtype=torch.float64).cpu().numpy()
        return score, OrbitParameters(
            by_lengthscales.reshape(len(setting.log_lengthscales), -1).sum(axis=1),
            np.array([by_noise * score.noise_variance / score.variance]),
            traced.by_ranges(by_points).cpu().numpy(),
        )
