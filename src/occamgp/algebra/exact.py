"""The evidence by a dense Cholesky factorisation (Rasmussen and Williams 2006, section 5.4)."""

from functools import partial

import numpy as np
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.evidence import Evidence
from occamgp.numerics import dense
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks
from occamgp.tiles import Tiles

_STRIP = 128


def _strips(size: int) -> list[slice]:
    return chunks(size, _STRIP)


def factorise(tiles: Tiles, points: Tensor, noise: Tensor) -> Tensor:
    """The lower Cholesky factor (N, N) of Kh."""
    matrix = dense.empty(points, len(points), len(points))

    def fill(rows: slice) -> None:
        matrix[rows, : rows.stop] = tiles.block(points[rows], points[: rows.stop])

    for _ in tiles.run(fill, _strips(len(points))):
        pass
    matrix.diagonal().add_(noise)
    return dense.cholesky(matrix)


def extend(leading: Tensor, tiles: Tiles, points: Tensor, noise: Tensor) -> Tensor:
    """As `factorise`, given the factor (n, n) of the first n rows, in O(N^2 (N - n))."""
    known, size = len(leading), len(points)
    if known in (0, size):
        return leading if known else factorise(tiles, points, noise)
    factor = dense.empty(points, size, size)
    factor[:known, :known], factor[:known, known:] = leading, 0.0
    below = dense.solve_rows(leading, tiles.block(points[known:], points[:known]))
    corner = tiles.block(points[known:], points[known:]).sub_(dense.matmul(below, below.T))
    corner.diagonal().add_(noise[known:])
    factor[known:, :known], factor[known:, known:] = below, dense.cholesky(corner)
    return factor


def _solve(model: FiniteGP, factor: Tensor | None = None) -> tuple[float, Tensor, Tensor]:
    if factor is None:
        factor = factorise(model.tiles, model.points, model.noise)
    whitened = dense.solve_rows(factor, model.targets[None].clone())
    value = model.evidence(float(whitened.square().sum()), dense.log_determinant(factor))
    return value, factor, dense.solve_rows(factor, whitened, transpose=True)[0]


def evidence(model: FiniteGP, factor: Tensor | None = None) -> tuple[Evidence, Tensor]:
    """The evidence and the weights Kh^-1 y, from the Cholesky `factor` if that is at hand."""
    value, _, weights = _solve(model, factor)
    exact = Evidence(lower=value, upper=value, estimate=value, stderr=0.0, method="exact")
    return model.with_rounding(exact, weights), weights


def covariance_gradient(model: FiniteGP, weights: Tensor) -> Vector:
    """The gradient of sum(weights * Kh), for symmetric weights given by their lower triangle."""
    tiles, points, diagonal = model.tiles, model.points, weights.diagonal()

    # The compiled loops are smooth at no distance, and so can take the diagonal with the rest.
    together = tiles.scores_per_row

    def half(rows: slice) -> Vector:
        strip = weights[rows, : rows.stop].tril(rows.start)
        strip.diagonal(rows.start).mul_(0.5 * together)
        return tiles.block_gradient(points[rows], points[: rows.stop], strip)

    by_kernel = 2 * sum(tiles.run(half, _strips(len(model))), np.zeros(tiles.parameter_count))
    if not together:
        by_kernel += tiles.diag_gradient(points, diagonal)
    return np.append(by_kernel, model.by_noise(diagonal * model.noise))


def objective(model: FiniteGP) -> Evaluation:
    """The evidence and its gradient, -sum((Kh^-1 - a a') * dKh) / 2 with a = Kh^-1 y."""
    value, factor, weights = _solve(model)
    inverse = dense.inverse_lower(factor)

    of_logdet = covariance_gradient(model, inverse)
    through_weights, curvature = model.derivatives(
        weights, weights, partial(dense.symmetric_product, inverse)
    )
    return Evaluation(value, model.evidence_gradient(of_logdet - through_weights), curvature)
