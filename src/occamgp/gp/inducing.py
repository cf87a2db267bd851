"""The low-rank approximation Q = V'V of K through inducing points, and what it bounds.

With Kuu = L L', V = L^-1 k(Z, X) and W = V S^-1/2 the whitened statistics are B = I + W W',
W y and d = diag(K - Q). They are computed here and nowhere else. Qh = Q + S lies below Kh.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from occamgp.gp.model import Model
from occamgp.gp.observed import Observed
from occamgp.gp.posterior import InducingPosterior
from occamgp.gp.projection import CHUNK, JITTERS, KEPT_ENTRIES, Projection, inducing_among
from occamgp.linalg import dense
from occamgp.linalg.pivoted import greedy_pivots
from occamgp.parameters import Vector
from occamgp.rows import chunks


def select_points(model: Model | Observed, count: int, *, typical: float = 0.9) -> Tensor:
    """Row numbers of up to `count` inducing points, by greedy variance (Burt et al. 2020).

    Left to itself, greed spends the points on outliers, each of which helps only its own row. So
    the first `typical` share is chosen among a random few of the rows, and the rest among all.
    """
    points = model.points[: max(4 * count, KEPT_ENTRIES // count)]

    def entries(rows: Tensor, columns: Tensor) -> Tensor:
        return model.tiles.block(points[rows], points[columns])

    head = 2 * count, round(typical * count)
    return greedy_pivots(entries, model.tiles.diag(points), count, JITTERS[0], head)


class LowRank:
    """Qh for one model and one choice of inducing rows.

    Targets (N, R) that are given as `right` are projected in the same pass, for `fitted`.

    Attributes:
        inner_factor: (M, M) the Cholesky factor of B.
        excess: (N,) d divided by each row's noise variance.
        logdet: logdet Qh, a lower bound on logdet Kh.
    """

    unit_diagonal = False

    def __init__(self, model: Model, rows: Tensor, right: Tensor | None = None) -> None:
        self.model, self.rows, self._scale = model, rows, model.noise.rsqrt()[:, None]
        self._projection = projection = Projection(model.tiles, model.points, rows, self._scale)
        self.jitter, self._map, self._sum = projection.jitter, projection.map, projection.sum
        self._right = model.noise.new_empty(len(model), 0) if right is None else right
        self.excess = torch.empty_like(model.noise)
        shares = dense.Spares(self.excess, len(rows) + self._right.shape[1], len(rows))
        statistics = self._sum(partial(self._statistics, shares), spent=shares.give)
        self._gram, self._projected = (
            dense.mirrored(statistics[: len(rows)]),
            statistics[len(rows) :],
        )
        self.inner_factor = self._inner_factor(1.0)
        self.logdet = float(model.noise.log().sum()) + dense.log_determinant(self.inner_factor)

    def _statistics(self, shares: dense.Spares, rows: slice, chunk: Tensor) -> Tensor:
        """The chunk's share of W W', and below it of right' S^-1/2 W'."""
        self.excess[rows] = self._projection.unexplained(rows, chunk)
        share, size = shares.take(), chunk.shape[1]
        dense.gram_lower(chunk, share[:size])
        if len(share) > size:
            share[size:] = dense.matmul((self._right[rows] * self._scale[rows]).T, chunk)
        return share

    def _inner_factor(self, inflation: float) -> Tensor:
        inner = self._gram / inflation
        inner.diagonal().add_(1.0)
        return dense.cholesky(inner)

    def _expand(self, coefficients: Tensor) -> Tensor:
        """W' coefficients."""
        return torch.cat(list(self._map(lambda _, chunk: dense.matmul(chunk, coefficients))))

    def regress(self, right: Tensor, inflation: float = 1.0) -> tuple[Tensor, Tensor]:
        """Coefficients b (M, R) and misfit S^-1/2 (right - V'b), with noise times `inflation`."""
        scaled = right * self._scale
        projected = self._sum(lambda rows, chunk: dense.matmul(chunk.T, scaled[rows]))
        inner = self.inner_factor if inflation == 1 else self._inner_factor(inflation)
        coefficients = dense.cholesky_solve(inner, projected / inflation)
        return coefficients, scaled - self._expand(coefficients)

    def precondition(self, right: Tensor) -> Tensor:
        """Qh^-1 right, for right (N, R)."""
        return self.regress(right)[1].mul_(self._scale)

    def quadratic(self, vector: Tensor, inflation: float = 1.0) -> float:
        return float(self.quadratics(vector[:, None], inflation))

    def quadratics(self, right: Tensor, inflation: float = 1.0) -> Tensor:
        """(R,) each a'Qh^-1 a as a sum of squares, which cannot cancel and rounding only raises."""
        coefficients, misfit = self.regress(right, inflation)
        return misfit.square().sum(0) / inflation + coefficients.square().sum(0)

    def weights(self, vector: Tensor) -> Tensor:
        """(M,) w such that k(x, Z) w is the variational mean fitted to `vector`."""
        return self._projection.unwhitened(self.regress(vector[:, None])[0])[:, 0]

    def fitted(self) -> tuple[Tensor, Tensor, float]:
        """For `right`: its `weights` (M, R), residuals (N, R) and summed `quadratics`.

        It needs no chunk of W again, and so is the quicker way when they are too many to keep.
        """
        model, coefficients = self.model, dense.cholesky_solve(self.inner_factor, self._projected.T)
        weights = self._projection.unwhitened(coefficients)
        mean = model.tiles.cross_product(model.points, self._projection.inducing, weights)
        misfit = ((residuals := self._right - mean) * self._scale).square().sum()
        return weights, residuals, float(misfit + coefficients.square().sum())

    def posterior(self, weights: Tensor, *, on_all_rows: bool = False) -> InducingPosterior:
        """With the mean's `weights` on the inducing rows, or on all."""
        data = self.model.data
        return InducingPosterior(
            centre=data.centre,
            inducing=(inducing := inducing_among(data.inputs, self.rows)),
            inputs=data.inputs if on_all_rows else inducing,
            weights=weights,
            factor=self._projection.factor,
            inner_factor=self.inner_factor,
        )

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        """(N, count) draws from N(0, Qh)."""
        independent, shared = (
            torch.from_numpy(generator.standard_normal((size, count))).to(self.excess.device)
            for size in (len(self.model), len(self.rows))
        )
        return (independent + self._expand(shared)) / self._scale

    def logdet_above(self, *, per_point: bool = True) -> float:
        """An upper bound on logdet Kh: that of Titsias (2025), or the looser of Titsias (2009)."""
        return self.logdet + float((self.excess.log1p() if per_point else self.excess).sum())

    def quadratic_below(self) -> float:
        """A lower bound on y'Kh^-1 y, as K - Q <= sum(excess) S (Titsias 2014)."""
        return self.quadratic(self.model.targets, inflation=1 + float(self.excess.sum()))

    def logdet_below(self, *, second_moment: bool = False) -> float:
        """A lower bound on logdet Kh = logdet Qh + logdet(I + E), with E = Qh^-1 (K - Q).

        By Jensen's inequality logdet(I + E) >= (m1^2 / m2) log(1 + m2 / m1) for m1 = tr E and
        m2 = tr E^2. They cost O(N^2 M); without them tr E >= sum(excess) / (1 + |W W'|) is used.
        """
        trace = float(self.excess.sum())
        extra = math.log1p(trace / (1 + float(torch.linalg.matrix_norm(self._gram))))
        if second_moment:
            first, second = self._moments(trace)
            if first > 0 and second > 0:
                extra = max(extra, first**2 / second * math.log1p(second / first))
        return min(self.logdet + extra, self.logdet_above())

    def _moments(self, trace: float) -> tuple[float, float]:
        """tr E and tr E^2, each moved by an allowance for cancellation to its safe side."""
        model, whitened = self.model, torch.cat(list(self._map(lambda _, chunk: chunk)))
        basis = dense.solve_rows(self.inner_factor, whitened.clone())

        def share(rows: slice) -> tuple[float, float, Tensor]:
            strip = model.tiles.block(model.points[rows], model.points)
            strip.mul_(self._scale[rows]).mul_(self._scale.T)
            strip -= dense.matmul(whitened[rows], whitened.T)
            mixed = dense.matmul(strip, basis)
            core = dense.matmul(basis[rows].T, mixed)
            return float(strip.square_().sum()), float(mixed.square().sum()), core

        whole, mixed, core = 0.0, 0.0, torch.zeros_like(self._gram)
        for a, b, c in model.tiles.run(share, chunks(len(model), 256)):
            whole, mixed, core = whole + a, mixed + b, core + c
        second = whole - 2 * mixed + float(core.square().sum())
        return (1 - 1e-8) * trace - float(core.trace()), second + 1e-8 * whole

    def curvature(self, solved: Tensor) -> Vector:
        """A guess at minus the Hessian of the bound of Titsias (2009), given Qh^-1 y.

        It is the average information of Qh (Gilmour et al. 1995), plus the trace term's curvature.
        """
        model, projection = self.model, self._projection
        scaled = solved[:, None] / self._scale
        coefficients = self._sum(lambda rows, chunk: dense.matmul(chunk.T, scaled[rows]))
        by_kernel = projection.changes(solved, coefficients)
        assert by_kernel is not None
        changes = model.changes(solved, by_kernel)
        matrix = dense.matmul(changes.T, self.precondition(changes)).numpy()
        halves, slopes = 0.5 * self.excess, model.noise_slopes
        total = float(halves.sum())
        gradient, own = projection.unexplained_curvature(total)
        mixed = -np.outer(gradient, model.by_noise(halves)) / (total + 1e-300)
        by_noise = (slopes.T @ (slopes * halves[:, None])).numpy()
        trace: Vector = np.block([[own, mixed], [mixed.T, by_noise]])
        return model.with_repeats(0.25 * (matrix + matrix.T)) + trace

    def collapsed(self, vector: Tensor, *, per_point: bool = True) -> tuple[float, Vector, Tensor]:
        """a'Qh^-1 a + `logdet_above`, its gradient at fixed a, and Qh^-1 a.

        The derivative by Q is G = Qh^-1 - h h' - diag(c), with h = Qh^-1 a and c the derivative
        by d. That by k(Z, X) is then 2 L^-T V G, and that by Kuu is -L^-T V G V' L^-1.
        """
        model, tiles, scale = self.model, self.model.tiles, self._scale
        coefficients, misfit = self.regress(vector[:, None])
        value = float(misfit.square().sum() + coefficients.square().sum())
        damping = 1 / (1 + self.excess) if per_point else torch.ones_like(self.excess)
        inversions = [
            lambda: dense.mirrored(dense.inverse_lower(self.inner_factor.clone())),
            lambda: self._projection.inverse_factor,
        ]
        inverse, _ = tiles.run(lambda invert: invert(), inversions)

        strips = dense.Spares(inverse, min(CHUNK, len(model)), len(inverse))
        squares = dense.Spares(inverse, *inverse.shape)
        shaped = model.noise_slopes.shape[1] > 1
        # The rows' leverages sum to this; how it is shared matters only if their noises differ.
        leverage = torch.full_like(damping, (len(inverse) - float(inverse.trace())) / len(model))

        def share(rows: slice, chunk: Tensor) -> tuple[Vector, Tensor | None]:
            strip = strips.take()
            weights = dense.matmul(chunk, inverse, out=strip[: len(chunk)])
            if shaped:
                leverage[rows] = (weights * chunk).sum(dim=1)
            weights.addcmul_(damping[rows, None], chunk, value=-1)
            weights.addr_(misfit[rows, 0], coefficients[:, 0], alpha=-1).mul_(2 * scale[rows])
            gradient = self._projection.cross_gradient(rows, weights)
            gram = None
            if per_point:
                damped = torch.mul(chunk, damping[rows, None].sqrt(), out=weights)
                gram = dense.gram_lower(damped, squares.take())
            strips.give(strip)
            return gradient, gram

        core = inverse.clone() if per_point else inverse + self._gram  # becomes -V G V'
        by_kernel = tiles.diag_gradient(model.points, damping / model.noise)
        for gradient, gram in self._map(share):
            by_kernel += gradient
            if gram is not None:
                core += gram
                squares.give(gram)
        core = dense.mirrored(core)
        core.addr_(coefficients[:, 0], coefficients[:, 0]).diagonal().sub_(1.0)
        by_kernel += self._projection.own_gradient(core)

        by_noise = model.by_noise(1 - leverage - misfit[:, 0].square() - self.excess * damping)
        value += self.logdet_above(per_point=per_point)
        return value, np.append(by_kernel, by_noise), (misfit * scale)[:, 0]
