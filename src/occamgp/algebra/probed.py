"""An unbiased estimate of the inverse-free bound's gradient, in O(M^2) for each row and probe.

In the terms of `occamgp.algebra.inverse_free`, with T = R R' and a = P mt, twice the divergence is

    a'Kuu a + |W - I|^2 + tr(T Kt) + tr(P St) - 2 M - logdet T - logdet St

Only |W - I|^2 and tr(P St) would take M^3, and random signs estimate them (Hutchinson 1990).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.observed import Observed
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks, run


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """By all of the team."""
    out = dense.empty(left, len(left), right.shape[1])
    spans = chunks(len(left), max(64, -(-len(left) // 4)))
    for _ in run(
        lambda rows: dense.matmul(left[rows], right, out[rows]), spans, parallel=left.is_cpu
    ):
        pass
    return out


class HeldRoot(NamedTuple):
    """R and T, each (M, M), which stay as they are for several steps."""

    lower: Tensor
    square: Tensor

    @classmethod
    def of(cls, lower: Tensor) -> "HeldRoot":
        square = dense.gram_lower(dense.transposed(lower), torch.empty_like(lower))
        return cls(lower, dense.mirrored(square))


class _Probed:
    """One function's q at some rows, whose covariances with the inducing points are `cross`.

    A probe z is one more row, with covariances St^1/2 z: it explains tr(P St) on average.
    """

    def __init__(
        self,
        prior: Tensor,
        cross: Tensor,
        values: Tensor,
        noises: Tensor,
        root: HeldRoot,
        z: Tensor,
    ) -> None:
        self._prior, self._noises, self._root, self._z = prior, noises, root, z
        self._rows = torch.cat([cross, z * noises.sqrt(), values[None]])
        self._through = _matmul(self._rows, root.square)
        self._solved = self._corrected(self._through)  # each row times P
        self.weights = self._solved[-1]
        self.mean = cross @ self.weights
        self.explained = (cross * self._solved[: len(cross)]).sum(dim=1)

    def _times_noisy(self, rows: Tensor) -> Tensor:
        return _matmul(rows, self._prior).addcmul_(rows, self._noises)

    def _corrected(self, through: Tensor) -> Tensor:
        """Rows times P, from those times T."""
        return 2 * through - _matmul(self._times_noisy(through), self._root.square)

    def gradients(self, slopes: Tensor, precisions: Tensor) -> tuple[Tensor, ...]:
        """By `cross`, Kuu, mt and log St. That by Kuu is right once it is made symmetric."""
        (lower, square), count, z, a = self._root, len(slopes), self._z, self.weights
        by_weights = _matmul((slopes @ self._rows[:count] - self._prior @ a)[None], square)
        shares = torch.cat([precisions, precisions.new_full((len(z),), -1 / len(z))])[:, None]
        by_rows = shares * self._solved[:-1]
        coloured = _matmul(z, lower.T)
        excess = _matmul(_matmul(self._times_noisy(coloured), lower) - z, lower.T)
        left = torch.cat([0.5 * shares * self._through[:-1], by_weights, excess / len(z)])
        by_noisy = (
            _matmul(left.T, torch.cat([self._through, coloured])).add_(square, alpha=0.5).neg_()
        )
        by_noises = 0.5 * (1 + (by_rows[count:] * self._rows[count:-1]).sum(dim=0))
        by_noises += self._noises * by_noisy.diagonal()
        by_values = self._corrected(by_weights)[0]
        return (
            by_rows[:count].addr_(slopes, a),
            by_noisy.addr_(a, a, alpha=-0.5),
            by_values,
            by_noises,
        )


def gradient(
    observed: Observed,
    inducing: Tensor,
    values: Tensor,
    noises: Tensor,
    roots: list[HeldRoot],
    probes: Tensor,
) -> Vector:
    """That of `Relaxed`, for `inducing` points (M, D) and `probes` (p, M) of covariance I."""
    tiles, points = observed.tiles, observed.points
    prior, cross = tiles.block(inducing, inducing), tiles.block(points, inducing)
    functions = [
        _Probed(prior, cross, *each, probes) for each in zip(values.T, noises.T, roots, strict=True)
    ]
    mean = torch.stack([each.mean for each in functions], dim=1) + observed.offsets
    variance = tiles.diag(points)[:, None] - torch.stack([each.explained for each in functions], 1)
    terms = observed.terms(slice(None), mean, variance.clamp_(min=0))
    found = map(_Probed.gradients, functions, terms.slopes.T, terms.precisions.T)
    by_cross, by_prior, *by_q = zip(*found, strict=True)
    by_kernel = tiles.block_gradient(points, inducing, sum(by_cross[1:], by_cross[0]))
    by_kernel += tiles.block_gradient(inducing, inducing, sum(by_prior[1:], by_prior[0]))
    by_kernel += tiles.diag_gradient(points, -0.5 * terms.precisions.sum(dim=1))
    flat = [torch.stack(each, dim=1).ravel().cpu().numpy() for each in by_q]
    return np.concatenate([by_kernel, terms.gradient + observed.rest()[1], *flat])
