"""Rows seen through inducing points: with Kuu = L L', the whitened V = L^-1 k(Z, X).

Chunks of V are kept, transposed, while they fit in an allowance, and recomputed after that.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.threads import Result, chunks
from occamgp.tiles import Tiles

KEPT_ENTRIES = 2**26  # 512 MB
CHUNK = 1024
# Relative to Kuu's diagonal. Jitter makes the inducing variables noisy, so every bound holds.
JITTERS = (1e-12, 1e-10, 1e-8, 1e-6)


def kept_entries(room: float) -> int:
    """Of V. Two projections can be held at once, and other matrices need as much again."""
    return int(min(KEPT_ENTRIES, room / 32))


def spans_of(count: int) -> list[slice]:
    """Chunks of rows: two at least, for two threads, unless the rows are very few."""
    return chunks(count, min(CHUNK, max(320, (count + 1) // 2)))


def inducing_among(points: Tensor, rows: Tensor) -> Tensor:
    """`rows` are row numbers, or else the inducing points themselves."""
    return rows if rows.is_floating_point() else points[rows]


def _factorise(tiles: Tiles, inducing: Tensor) -> tuple[Tensor, float]:
    covariance = tiles.block(inducing, inducing)
    for jitter in JITTERS:
        jittered = covariance.clone()
        jittered.diagonal().mul_(1 + jitter)
        try:
            with ranks.divided():  # so that it fails on all ranks or on none
                factor = dense.cholesky(jittered)
        except NumericalError:
            continue
        return ranks.agreed(factor), jitter
    raise NumericalError("the inducing points' covariance is not positive definite")


def through_factor(core: Tensor, inverse: Tensor, jitter: float) -> Tensor:
    """The derivative by Kuu, L^-T core L^-1, given L^-1. Overwrites the symmetric `core`."""
    core = dense.times_lower(dense.transposed(dense.times_lower(core, inverse)), inverse)
    core.diagonal().mul_(1 + jitter)
    return core


class Projection:
    """Of `points` (N, D), through `inducing_among` them. Each chunk is times `scale` (N, 1).

    Attributes:
        factor: (M, M) the Cholesky factor L.
    """

    def __init__(
        self,
        tiles: Tiles,
        points: Tensor,
        rows: Tensor,
        scale: Tensor | None = None,
        room: float = math.inf,
        factored: tuple[Tensor, float] | None = None,
    ) -> None:
        self._tiles, self._points, self._scale = tiles, points, scale
        self.inducing = inducing_among(points, rows)
        self.factor, self.jitter = factored or _factorise(tiles, self.inducing)
        self._kept: dict[int, Tensor] = {}
        self._most_kept = kept_entries(room) // (CHUNK * len(self.inducing))

    def of_others(self, points: Tensor, scale: Tensor) -> "Projection":
        """For one pass over other points, with the same factor."""
        factored = self.factor, self.jitter
        other = Projection(self._tiles, points, self.inducing, scale, 0, factored)
        if "inverse_factor" in vars(self):
            other.inverse_factor = self.inverse_factor
        return other

    def _chunk(self, rows: slice) -> Tensor:
        if rows.start in self._kept:
            return self._kept[rows.start]
        chunk = dense.solve_rows(self.factor, self._tiles.block(self._points[rows], self.inducing))
        if self._scale is not None:
            chunk.mul_(self._scale[rows])
        if len(self._kept) < self._most_kept:
            self._kept[rows.start] = chunk
        return chunk

    def map(
        self, work: Callable[[slice, Tensor], Result], mine: slice = slice(None)
    ) -> Iterable[Result]:
        """work(rows, chunk) in order, for chunks (n, M) that it must not change."""
        spans = spans_of(len(self._points))[mine]
        return self._tiles.run(lambda rows: work(rows, self._chunk(rows)), spans)

    def add_up(
        self, work: Callable[[slice, Tensor], Tensor], total: Tensor, *filled: Tensor
    ) -> Tensor:
        """Into `total`. It starts at zero, as do any tensors whose rows the work has `filled`."""
        with ranks.divided(total, *filled) as mine:
            for share in self.map(work, mine):
                total += share
        return total

    def reduced(self, right: Tensor) -> Tensor:
        """(M, R) the chunks, transposed, times right (N, R)."""
        out = right.new_zeros(len(self.inducing), right.shape[1])
        return self.add_up(lambda rows, chunk: dense.matmul(chunk.T, right[rows]), out)

    def expanded(self, coefficients: Tensor) -> Tensor:
        """(N, R) the chunks times coefficients (M, R)."""
        out = coefficients.new_zeros(len(self._points), coefficients.shape[1])
        with ranks.divided(out) as mine:
            for _ in self.map(
                lambda rows, chunk: dense.matmul(chunk, coefficients, out[rows]), mine
            ):
                pass
        return out

    def mean(self, weights: Tensor) -> Tensor:
        """(N, R) k(X, Z) weights, which needs no chunk."""
        with ranks.divided(out := weights.new_zeros(len(self._points), weights.shape[1])) as mine:
            if len(own := self._points[mine]):
                out[mine] = self._tiles.cross_product(own, self.inducing, weights)
        return out

    def unexplained(self, rows: slice, chunk: Tensor) -> Tensor:
        """(n,) d = diag(K - V'V), times the square of the scale."""
        prior = self._tiles.diag(self._points[rows])
        if self._scale is not None:
            prior = prior * self._scale[rows, 0].square()
        left: Tensor = prior - torch.linalg.vector_norm(chunk, dim=1).square_()
        if not (left >= -1e-8 * prior).all():
            raise NumericalError("the inducing points explain more than the prior variance")
        return left.clamp_(min=0)

    @cached_property
    def inverse_factor(self) -> Tensor:
        return dense.inverse_factor(self.factor)

    def unwhitened(self, coefficients: Tensor) -> Tensor:
        """(M, R) the w for which k(x, Z) w = V' coefficients."""
        return dense.solve_rows(self.factor, dense.transposed(coefficients), transpose=True).T

    def cross_gradient(self, rows: slice, by_chunk: Tensor) -> Vector:
        """Through k(X, Z), from the derivative (n, M) by an unscaled chunk. Overwrites that."""
        weights = dense.times_lower(by_chunk, self.inverse_factor)
        return self._tiles.block_gradient(self._points[rows], self.inducing, weights)

    def changes(self, vector: Tensor, coefficients: Tensor) -> Tensor | None:
        """(N, P) dQ vector by the kernel's parameters, if cheap. V vector = coefficients."""
        tiles, inducing, weights = self._tiles, self.inducing, self.unwhitened(coefficients)[:, 0]
        if (own := tiles.cross_derivatives(inducing, inducing, weights, weights)) is None:
            return None

        def work(rows: slice) -> Any:
            return tiles.cross_derivatives(self._points[rows], inducing, vector[rows], weights)

        direct, on_inducing = (
            x.new_zeros(len(x), tiles.parameter_count) for x in (vector, weights)
        )
        with ranks.divided(direct, on_inducing) as mine:
            spans = spans_of(len(self._points))[mine]
            for rows, (of_rows, of_inducing) in zip(spans, tiles.run(work, spans), strict=True):
                direct[rows] = of_rows
                on_inducing += of_inducing
        through = dense.solve_rows(self.factor, dense.transposed(on_inducing - own[0])).T
        spanned = self.expanded(through)
        return direct + (spanned if self._scale is None else spanned / self._scale)

    def unexplained_curvature(self, total: float) -> tuple[Vector, Vector]:
        """The gradient of a `total` that goes as the scaled sum of d, and a guess at its Hessian.

        It judges by one chunk, and takes d for a variance times a power of the sum of the inverse
        squared lengthscales.
        """
        assert self._scale is not None
        spans = spans_of(len(self._points))
        rows = spans[(len(spans) - 1) // 2]
        chunk, scale, count = self._chunk(rows), self._scale[rows], self._tiles.parameter_count
        if not min(own := float(self.unexplained(rows, chunk).sum()), total) > 1e-6:
            return np.zeros(count), np.zeros((count, count))
        gradient = self._tiles.diag_gradient(self._points[rows], scale[:, 0].square())
        gradient += self.cross_gradient(rows, -2 * scale * chunk)
        gram = dense.mirrored(dense.gram_lower(chunk, torch.empty_like(self.factor)))
        gradient = (gradient + self.own_gradient(gram)) * total / own
        falls = np.maximum(-gradient, 0.0)
        sharing = 2 * (np.diag(falls) - np.outer(falls, falls) / (falls.sum() + 1e-300))
        return gradient, np.outer(gradient, gradient) / total + sharing

    def own_gradient(self, core: Tensor) -> Vector:
        """Through Kuu, whose derivative is L^-T core L^-1. Overwrites the symmetric `core`."""
        core = through_factor(core, self.inverse_factor, self.jitter)
        return self._tiles.block_gradient(self.inducing, self.inducing, core)
