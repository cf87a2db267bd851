"""The R-SVGP bound (van der Wilk, Artemev and Hensman 2022), from matrix products alone.

Each function has pseudo-targets mt at the inducing points, with noise variances St. Let
Kt = Kuu + St. For any triangular R, with W = R'Kt R, the matrix P = R (2I - W) R' lies below Kt^-1,
and q(u) = N(Kuu P mt, Kuu - Kuu P Kuu) is a valid distribution. Its divergence from the prior has
an upper bound that needs no determinant but R's. At W = I this is SVGP with the same form of q.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.observed import Observed, Sites
from occamgp.algebra.posterior import Posterior, RootPosterior, independent
from occamgp.algebra.projection import spans_of
from occamgp.errors import NumericalError
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.tiles import Tiles

_MOST_STEPS = 100


class Root(NamedTuple):
    """R and W, each (M, M), and the steps that it took to find them."""

    lower: Tensor
    whitened: Tensor
    steps: int


def _sandwich(matrix: Tensor, lower: Tensor) -> Tensor:
    """lower' matrix lower."""
    return dense.times_lower(dense.transposed(dense.times_lower(matrix.clone(), lower)), lower)


def refine(matrix: Tensor, start: Tensor | None, tolerance: float) -> Root:
    """R with R R' near matrix^-1, by the natural gradient of KL(N(0, R R') | N(0, matrix^-1)).

    It ends once the entries of W - I have a norm of `tolerance` per row, or rounding stalls it.
    """
    lower = torch.diag(matrix.diagonal().rsqrt()) if start is None else start
    whitened, last = _sandwich(matrix, lower), math.inf
    # The iteration diverges from a W with large eigenvalues, which its row sums bound.
    largest = max(1.0, float(whitened.abs().sum(dim=1).max()) / 2)
    lower, whitened = lower / largest**0.5, whitened / largest
    for steps in range(_MOST_STEPS):
        excess = whitened.clone()
        excess.diagonal().sub_(1.0)
        error = float(excess.square().sum() / len(matrix)) ** 0.5
        if error < tolerance or (error < 1e-3 and error > last / 2):
            return Root(lower, whitened, steps)
        if not math.isfinite(error):
            break
        excess.tril_().diagonal().mul_(0.5)
        lower, last = lower - dense.times_lower(lower.clone(), excess), error
        whitened = _sandwich(matrix, lower)
    if start is None:
        raise NumericalError("the inverse root of the inducing points' covariance did not converge")
    return refine(matrix, None, tolerance)


def spread_points(tiles: Tiles, points: Tensor, count: int) -> Tensor:
    """Row numbers of up to `count` points, each the farthest from those before, by the kernel.

    They are chosen among twice as many leading distinct rows, so that few are outliers.
    """
    firsts: dict[bytes, int] = {}
    for row, point in enumerate(points.cpu().numpy()):
        firsts.setdefault(point.tobytes(), row)
        if len(firsts) == 2 * count:
            break
    rows = torch.tensor(list(firsts.values()), device=points.device)
    points = points[rows]
    prior = tiles.diag(points)
    distances = (prior[:, None] + prior - 2 * tiles.block(points, points)).cpu().numpy()
    chosen, nearest = [0], distances[0].copy()
    while len(chosen) < min(count, len(points)) and nearest.max() > 1e-12 * float(prior.max()):
        chosen.append(int(nearest.argmax()))
        np.minimum(nearest, distances[chosen[-1]], out=nearest)
    return rows[chosen]


def gathered(observed: Observed, rows: Tensor, sites: Sites) -> tuple[Tensor, Tensor]:
    """A first mt and St, each (M, C): every row's site goes to its nearest inducing point."""
    tiles, inducing = observed.tiles, observed.points[rows]
    prior = tiles.diag(inducing)
    blocks = (tiles.block(observed.points[span], inducing) for span in spans_of(len(observed)))
    nearest = torch.cat([(2 * block - prior).argmax(dim=1) for block in blocks])
    kept = sites.precisions > 0
    precisions, shifts = (
        prior.new_zeros(len(rows), kept.shape[1]).index_add_(0, nearest, each * kept)
        for each in (sites.precisions, sites.shifts - sites.precisions * observed.offsets)
    )
    precisions += 1e-3 / prior.max()
    return shifts / precisions, 1 / precisions


class _Function:
    """One function's q. With B = 2I - W and u = R'k, a row has mean u'b and explains u'B u."""

    def __init__(self, values: Tensor, noises: Tensor, root: Root) -> None:
        self.lower, self.noises = root.lower, noises
        self.identity = torch.eye(len(values), dtype=values.dtype, device=values.device)
        self.core, self.whitened_values = 2 * self.identity - root.whitened, values @ root.lower
        self.coefficients = self.core @ self.whitened_values
        self.weights = root.lower @ self.coefficients
        of_noises = dense.weighted_gram_lower(root.lower, noises, torch.empty_like(self.core))
        self.prior = root.whitened - dense.mirrored(of_noises)  # R'Kuu R
        traces = root.whitened.trace() - (self.core * self.prior).sum() - len(values)
        logdet = 2 * root.lower.diagonal().abs().log().sum() + noises.log().sum()
        self.divergence = (
            float(self.coefficients @ self.prior @ self.coefficients + traces - logdet) / 2
        )

    def gradients(self, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By Kuu, mt and log St at fixed R, from the rows' U'C U with their U'g below it."""
        lower, by_coefficients = self.lower, statistics[-1] - self.prior @ self.coefficients
        by_core = 0.5 * (dense.mirrored(statistics[:-1]) + self.prior)
        outer = torch.outer(by_coefficients, self.whitened_values)
        through_core = dense.matmul(lower, by_core + 0.5 * (outer + outer.T + self.identity))
        by_noises = 0.5 - self.noises * (through_core * lower).sum(dim=1)
        by_prior = dense.matmul(0.5 * dense.matmul(lower, self.core) - through_core, lower.T)
        by_prior.addr_(self.weights, self.weights, alpha=-0.5)
        return by_prior, lower @ (self.core @ by_coefficients), by_noises


class Relaxed:
    """The bound at pseudo-targets `values` and their `noises`, each (M, C), and one root for each.

    Attributes:
        mean, variance: (N, C) each row's marginals.
        gradient: By the kernel's parameters, the rows' own, the values and the log noises.
    """

    def __init__(
        self, observed: Observed, rows: Tensor, values: Tensor, noises: Tensor, roots: list[Root]
    ) -> None:
        self.observed, self._rows, self._inducing = observed, rows, observed.points[rows]
        self._functions = list(map(_Function, values.T, noises.T, roots))
        self.mean, self.variance = values.new_empty(2, len(observed), len(roots))
        self.divergence = sum(each.divergence for each in self._functions)
        shares = observed.tiles.run(self._visit, spans_of(len(observed)))
        totals: list = list(next(shares := iter(shares)))  # type: ignore[type-arg]
        for share in shares:
            totals = [total + part for total, part in zip(totals, share, strict=True)]
        value, by_kernel, own, statistics = totals
        rest, by_rest = observed.rest()
        self.value = value + rest - self.divergence
        by_prior, *by_q = zip(*map(_Function.gradients, self._functions, statistics), strict=True)
        inducing = self._inducing
        by_kernel += observed.tiles.block_gradient(inducing, inducing, torch.stack(by_prior).sum(0))
        flat = [torch.stack(each, dim=1).ravel().cpu().numpy() for each in by_q]
        self.gradient = np.concatenate([by_kernel, own + by_rest, *flat])

    def _visit(self, rows: slice) -> tuple[float, Vector, Vector, Tensor]:
        observed, tiles, size = self.observed, self.observed.tiles, len(self._inducing)
        points, images = observed.points[rows], []
        cross, prior = tiles.block(points, self._inducing), tiles.diag(points)
        for number, each in enumerate(self._functions):
            whitened = dense.times_lower(cross.clone(), each.lower)
            images.append((whitened, image := dense.matmul(whitened, each.core)))
            self.mean[rows, number] = whitened @ each.coefficients + observed.offsets[number]
            self.variance[rows, number] = (prior - (whitened * image).sum(dim=1)).clamp_(min=0)
        terms = observed.terms(rows, self.mean[rows], self.variance[rows])
        by_cross, statistics = cross.zero_(), cross.new_zeros(len(images), size + 1, size)
        for number, (each, (whitened, image)) in enumerate(
            zip(self._functions, images, strict=True)
        ):
            slopes, precisions = terms.slopes[:, number], terms.precisions[:, number]
            dense.weighted_gram_lower(whitened, precisions, statistics[number, :-1])
            statistics[number, -1] = slopes @ whitened
            by_cross += dense.matmul(image.mul_(precisions[:, None]), each.lower.T)
            by_cross.addr_(slopes, each.weights)
        by_kernel = tiles.block_gradient(points, self._inducing, by_cross)
        by_kernel += tiles.diag_gradient(points, -0.5 * terms.precisions.sum(dim=1))
        return terms.value, by_kernel, terms.gradient, statistics

    def posterior(self) -> Posterior:
        """For roots that have converged."""
        data = self.observed.data
        inputs = data.inputs[self._rows]
        return independent(
            [
                RootPosterior(
                    centre=data.centre,
                    inputs=inputs,
                    weights=q.weights,
                    noise=q.noises,
                    root=q.lower,
                )
                for q in self._functions
            ]
        )
