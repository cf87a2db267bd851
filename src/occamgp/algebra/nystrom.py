"""The low-rank approximation Q = V'V of K through inducing points, and what it bounds.

The symbols are those of `occamgp.algebra.whitened`. Qh = Q + S lies below Kh.
"""

import math

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.observed import Observed
from occamgp.algebra.posterior import InducingPosterior
from occamgp.algebra.projection import JITTERS, Projection, inducing_among, kept_entries
from occamgp.algebra.whitened import Whitened, inner_factor
from occamgp.numerics import dense
from occamgp.numerics.pivoted import greedy_pivots
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks


def select_points(model: FiniteGP | Observed, count: int, *, typical: float = 0.9) -> Tensor:
    """Row numbers of up to `count` inducing points, by greedy variance (Burt et al. 2020).

    Left to itself, greed spends the points on outliers, each of which helps only its own row. So
    the first `typical` share is chosen among a random few of the rows, and the rest among all.
    """
    points = model.points[: max(4 * count, kept_entries(model.data.room) // count)]

    def entries(rows: Tensor, columns: Tensor) -> Tensor:
        return model.tiles.block(points[rows], points[columns])

    head = 2 * count, round(typical * count)
    found = greedy_pivots(entries, model.tiles.diag(points), count, JITTERS[0], head)
    return ranks.agreed_list(found)


class Nystrom(Whitened):
    """Qh for one model and one choice of inducing rows.

    Targets (N, R) that are given as `right` are projected in the same pass, for `fitted`.

    Attributes:
        inner_factor: (M, M) the Cholesky factor of B.
        excess: (N,) d divided by each row's noise variance.
        logdet: logdet Qh, a lower bound on logdet Kh.
    """

    unit_diagonal = False

    def __init__(self, model: FiniteGP, rows: Tensor, right: Tensor | None = None) -> None:
        self.rows, scale = rows, model.noise.rsqrt()[:, None]
        projection = Projection(model.tiles, model.points, rows, scale, model.data.room)
        super().__init__(model, projection, scale)
        self._right = model.noise.new_empty(len(model), 0) if right is None else right
        self.jitter, (statistics, self.excess) = projection.jitter, self.statistics(self._right)
        self._gram = dense.mirrored(statistics[: len(rows)])
        self._projected, self.inner_factor = statistics[len(rows) :], inner_factor(self._gram)
        self.logdet = float(model.noise.log().sum()) + dense.log_determinant(self.inner_factor)

    def _coefficients(self, right: Tensor, inflation: float = 1.0) -> Tensor:
        inner = self.inner_factor if inflation == 1 else inner_factor(self._gram, inflation)
        return dense.cholesky_solve(inner, self.projection.reduced(right * self._scale) / inflation)

    def regress(self, right: Tensor, inflation: float = 1.0) -> tuple[Tensor, Tensor]:
        """Coefficients b (M, R) and misfit S^-1/2 (right - V'b), with noise times `inflation`."""
        coefficients = self._coefficients(right, inflation)
        return coefficients, right * self._scale - self.projection.expanded(coefficients)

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
        return self.projection.unwhitened(self._coefficients(vector[:, None]))[:, 0]

    def fitted(self) -> tuple[Tensor, Tensor, float]:
        """For `right`: its `weights` (M, R), residuals (N, R) and summed `quadratics`.

        It needs no chunk of W again, and so is the quicker way when they are too many to keep.
        """
        coefficients = dense.cholesky_solve(self.inner_factor, self._projected.T)
        weights = self.projection.unwhitened(coefficients)
        residuals, misfit = self.residuals(self._right, weights)
        return weights, residuals, misfit + float(coefficients.square().sum())

    def posterior(self, weights: Tensor, *, on_all_rows: bool = False) -> InducingPosterior:
        """With the mean's `weights` on the inducing rows, or on all."""
        data = self.model.data
        return InducingPosterior(
            centre=data.centre,
            inducing=(inducing := inducing_among(data.inputs, self.rows)),
            inputs=data.inputs if on_all_rows else inducing,
            weights=weights,
            factor=self.projection.factor,
            inner_factor=self.inner_factor,
        )

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        """(N, count) draws from N(0, Qh)."""
        independent, shared = (
            torch.from_numpy(generator.standard_normal((size, count))).to(self.excess.device)
            for size in (len(self.model), len(self.rows))
        )
        return (independent + self.projection.expanded(shared)) / self._scale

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
        model, whitened = self.model, torch.cat(list(self.projection.map(lambda _, chunk: chunk)))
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
        model, projection = self.model, self.projection
        by_kernel = projection.changes(solved, projection.reduced(solved[:, None] / self._scale))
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
        """a'Qh^-1 a + `logdet_above`, its gradient at fixed a, and Qh^-1 a."""
        coefficients = self._coefficients(vector[:, None])[:, 0]
        inverse = self.inverse(self.inner_factor)
        slopes = self.slopes(vector, coefficients, inverse, per_point=per_point)
        value = float(slopes.misfit.square().sum() + coefficients.square().sum())
        return (
            value + self.logdet_above(per_point=per_point),
            self.completed(slopes, self._gram, coefficients, inverse),
            slopes.misfit * self._scale[:, 0],
        )
