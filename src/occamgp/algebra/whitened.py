"""The two passes over some rows from which every bound with inducing points is made.

With Kuu = L L', V = L^-1 k(Z, X) and W = V S^-1/2, the first gives the whitened statistics W W',
W y and d = diag(K - Q). They are computed here and nowhere else. The second gives the gradient.
Both are sums over rows, and so can be added up over blocks of a table, or over ranks.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.projection import CHUNK, Projection
from occamgp.numerics import dense
from occamgp.parameters import Vector
from occamgp.runtime import ranks


def inner_factor(gram: Tensor, inflation: float = 1.0) -> Tensor:
    """The Cholesky factor of B = I + W W', with the noise times `inflation`."""
    inner = gram / inflation
    inner.diagonal().add_(1.0)
    return dense.cholesky(inner)


class GradientShare(NamedTuple):
    """Some rows' share of the collapsed terms' gradient.

    Attributes:
        gradient: (P,) through k(X, Z), the prior variances and the noise.
        damped: (M, M) the lower triangle of W diag(c) W'; empty unless the bound is per point.
        misfit: (N,) S^-1/2 (a - V'b).
    """

    gradient: Tensor
    damped: Tensor
    misfit: Tensor


class Whitened:
    """A model's rows, through a `projection` that is scaled by their noises."""

    def __init__(self, model: FiniteGP, projection: Projection, scale: Tensor) -> None:
        self.model, self.projection, self._scale = model, projection, scale

    def statistics(self, right: Tensor) -> tuple[Tensor, Tensor]:
        """W W' in its lower triangle, with right' S^-1/2 W' below it; and d (N,) over the noise."""
        size, excess = len(self.projection.inducing), torch.zeros_like(self.model.noise)
        shares = dense.Spares(excess, size + right.shape[1], size)

        def work(rows: slice, chunk: Tensor) -> Tensor:
            excess[rows] = self.projection.unexplained(rows, chunk)
            dense.gram_lower(chunk, (share := shares.take())[:size])
            if right.shape[1]:
                share[size:] = dense.matmul((right[rows] * self._scale[rows]).T, chunk)
            return share

        with ranks.divided(total := shares.take().zero_(), excess) as mine:
            for share in self.projection.map(work, mine):
                total += share
                shares.give(share)
        return total, excess

    def residuals(self, right: Tensor, weights: Tensor) -> tuple[Tensor, float]:
        """(N, R) right - k(X, Z) weights, and the sum of their squares over the noise."""
        found = right - self.projection.mean(weights)
        return found, float((found * self._scale).square().sum())

    def slopes(
        self, vector: Tensor, coefficients: Tensor, inverse: Tensor, *, per_point: bool
    ) -> GradientShare:
        """Of a'Qh^-1 a + the bound on logdet Kh at a fixed `vector` a, given b (M,) and B^-1.

        The derivative by Q is G = Qh^-1 - h h' - diag(c), with h = Qh^-1 a and c the derivative
        by d. That by k(Z, X) is then 2 L^-T V G.
        """
        model, scale, projection = self.model, self._scale, self.projection
        strips = dense.Spares(inverse, min(CHUNK, len(model)), len(inverse))
        squares, shaped = dense.Spares(inverse, *inverse.shape), model.noise_slopes.shape[1] > 1

        def work(rows: slice, chunk: Tensor) -> tuple[Vector, Tensor | None]:
            excess, strip = projection.unexplained(rows, chunk), strips.take()
            damping = 1 / (1 + excess) if per_point else torch.ones_like(excess)
            fit = dense.matmul(chunk, coefficients[:, None])[:, 0]
            misfit = out.misfit[rows] = vector[rows] * scale[rows, 0] - fit
            weights = dense.matmul(chunk, inverse, out=strip[: len(chunk)])
            # With one noise parameter only the leverages' sum matters, which `completed` knows.
            by_noise = 1 - misfit.square() - excess * damping
            by_noise -= (weights * chunk).sum(dim=1) if shaped else 0.0
            weights.addcmul_(damping[:, None], chunk, value=-1)
            weights.addr_(misfit, coefficients, alpha=-1).mul_(2 * scale[rows])
            by_kernel = projection.cross_gradient(rows, weights)
            by_kernel += model.tiles.diag_gradient(model.points[rows], damping / model.noise[rows])
            gram = None
            if per_point:
                damped = torch.mul(chunk, damping[:, None].sqrt(), out=weights)
                gram = dense.gram_lower(damped, squares.take())
            strips.give(strip)
            return np.append(by_kernel, (by_noise @ model.noise_slopes[rows]).cpu().numpy()), gram

        out = no_gradient(model, len(inverse), per_point=per_point)
        with ranks.divided(*out) as mine:
            for gradient, gram in projection.map(work, mine):
                out.gradient.add_(torch.from_numpy(gradient))
                if gram is not None:
                    out.damped.add_(gram)
                    squares.give(gram)
        return out

    def inverse(self, factor: Tensor) -> Tensor:
        """B^-1 from its `factor`. The second pass also needs L^-1, which is made meanwhile."""
        inversions = [
            lambda: dense.mirrored(dense.inverse_lower(factor.clone())),
            lambda: self.projection.inverse_factor,
        ]
        inverse, _ = self.model.tiles.run(lambda invert: invert(), inversions)
        return inverse

    def completed(
        self, slopes: GradientShare, gram: Tensor, coefficients: Tensor, inverse: Tensor
    ) -> Vector:
        """The whole gradient, from all the rows' `slopes`. That by Kuu is -L^-T V G V' L^-1."""
        core = dense.mirrored(inverse + (slopes.damped if slopes.damped.numel() else gram))
        core.addr_(coefficients, coefficients).diagonal().sub_(1.0)
        gradient = slopes.gradient.numpy().copy()
        gradient[: self.model.tiles.parameter_count] += self.projection.own_gradient(core)
        if self.model.noise_slopes.shape[1] == 1:
            gradient[-1] -= len(inverse) - float(inverse.trace())
        return gradient


def no_gradient(model: FiniteGP, size: int, *, per_point: bool) -> GradientShare:
    """Zeros, for `size` inducing points."""
    damped = dense.empty(model.noise, size * per_point, size).zero_()
    gradient = torch.zeros(model.parameter_count, dtype=torch.float64)
    return GradientShare(gradient, damped, torch.zeros_like(model.noise))
