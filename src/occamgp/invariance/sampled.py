"""The variational bound from sampled transformations, without bias (van der Wilk et al. 2018).

The bound needs only the function's first two moments. Each product of two averages takes its
factors from two independent sets of draws, which costs two triangular solves for each input.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import polya_gamma
from occamgp.algebra.natural import Gaussians
from occamgp.tiles import orbits as tiles

_JITTER = 1e-6


def stratified(count: int, size: int, generator: np.random.Generator) -> Tensor:
    """(count, size) draws, each uniform in (-1, 1), with one in every stratum of each column."""
    strata = generator.random((count, size)).argsort(axis=0)
    return torch.from_numpy(2 * (strata + generator.random((count, size))) / count - 1)


class WhitenedDraws(NamedTuple):
    """q of R whitened functions: their means (M, R), one covariance (M, M), and its divergence."""

    means: Tensor
    covariance: Tensor
    divergence: float

    @staticmethod
    def of(gram: Tensor, shifts: Tensor) -> "WhitenedDraws":
        """From the rows' share (M, M) and (M, R) of the natural parameters."""
        centred = Gaussians(torch.cat([gram, 0 * gram[:1]])[None])
        covariance = centred.inverses[0].T @ centred.inverses[0]
        means = covariance @ shifts
        divergence = shifts.shape[1] * centred.divergence + float(means.square().sum()) / 2
        return WhitenedDraws(means, covariance, divergence)


class SampledOrbits(NamedTuple):
    """Orbits' `points` (n, S, d), and their mean whitened covariance (n, M) with g(Z)."""

    points: Tensor
    whitened: Tensor


def seen_through(inducing: Tensor, variance: Tensor, *sets: Tensor) -> list[SampledOrbits]:
    """Each set of orbits, through inducing points (M, 1, d). Differentiable in all three."""
    own = tiles.differentiable_cross(precise := inducing.double(), precise)
    factor = torch.linalg.cholesky(own + _JITTER * torch.eye(len(own)).to(own))
    crosses = (tiles.differentiable_cross(each, inducing.to(each)).double() for each in sets)
    solved = (torch.linalg.solve_triangular(factor.T, k, upper=True, left=False) for k in crosses)
    return [
        SampledOrbits(each, variance.sqrt() * rows) for each, rows in zip(sets, solved, strict=True)
    ]


def moments(
    one: SampledOrbits, other: SampledOrbits, variance: Tensor, q: WhitenedDraws
) -> tuple[Tensor, Tensor]:
    """E f and E f^2, each (n, R): unbiased if the two sets are independent, so maybe negative."""
    first, second = one.whitened @ q.means, other.whitened @ q.means
    removed = ((one.whitened - one.whitened @ q.covariance) * other.whitened).sum(dim=1)
    spread = variance * tiles.paired(one.points, other.points) - removed
    return (first + second) / 2, first * second + spread[:, None]


class Expected(NamedTuple):
    """The rows' summed expected log likelihood, and their sites' precisions (n, 1) and shifts."""

    value: Tensor
    precisions: Tensor
    shifts: Tensor


def gaussian(targets: Tensor, mean: Tensor, square: Tensor, noise: Tensor) -> Expected:
    squares = (targets.square() - 2 * targets * mean + square).sum()
    value = -0.5 * (targets.numel() * torch.log(2 * math.pi * noise) + squares / noise)
    return Expected(value, (1 / noise).expand(len(targets), 1), targets / noise)


def logistic(signs: Tensor, mean: Tensor, square: Tensor, tilts: Tensor) -> Expected:
    """The `tilts` must not come from the draws that gave the moments."""
    value = polya_gamma.bound(signs, mean, square, tilts).sum()
    return Expected(value, polya_gamma.precision(tilts), signs / 2)
