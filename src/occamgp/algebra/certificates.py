"""Proven limits on a prediction's distance from the exact GP's.

For any v and z, with residuals r = y - Kh v and c = k - Kh z, and any Qh that lies below Kh:

    |k'v + z'r - mean|  <=  sqrt((c'Qh^-1 c) (r'Qh^-1 r))
    0  <=  k(x, x) - z'(k + c) - variance  <=  c'Qh^-1 c

The errors are exactly c'Kh^-1 r and c'Kh^-1 c, so the first line is Cauchy and Schwarz's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom
from occamgp.numerics import cg
from occamgp.runtime.threads import chunks

_ROUNDING = 2.0**-44  # of each covariance and of sums over them, relative to the prior variances


@dataclass(frozen=True)
class Solver:
    """What CG needs: a `precondition`er to steer, a `nystrom` to prove, and a `start` for v."""

    model: FiniteGP
    precondition: cg.Operator
    nystrom: Nystrom
    start: Tensor

    def weights(self, slack: float) -> Tensor:
        """(N,) v with r'Qh^-1 r under about `slack`."""
        residual = self.model.targets[:, None] - self.model.multiply(self.start[:, None])
        change = cg.solve(
            self.model.multiply,
            self.precondition,
            residual,
            lambda state, _: self.nystrom.quadratics(state.residual) > slack,
        )
        return self.start + change[:, 0]


def certify(solver: Solver, x: Tensor, tolerance: float) -> Tensor:
    """(4, n) at points x: the function's mean and variance, and a limit on the error of each.

    The solves aim for `tolerance` times the standard deviation, and times the variance.
    """
    model, nystrom, tiles = solver.model, solver.nystrom, solver.model.tiles
    v, spreads = solver.weights(0.5 * tolerance), tiles.diag(model.points)
    r = model.targets - model.multiply_exactly(v[:, None])[:, 0]
    slack, size_of_v = nystrom.quadratic(r), (spreads @ v.square()).sqrt()
    reaches = tiles.reach(model.points)

    def some(points: Tensor) -> Tensor:
        cross, prior = tiles.block(model.points, points), tiles.diag(points)

        def unfinished(state: cg.ConjugateGradients, columns: slice) -> Tensor:
            above = prior[columns] - (state.solution * (cross[:, columns] + state.residual)).sum(0)
            enough = torch.maximum(0.5 * tolerance * above, _ROUNDING * prior[columns])
            return nystrom.quadratics(state.residual) > enough

        z = cg.solve(model.multiply, solver.precondition, cross, unfinished)
        c = cross - model.multiply_exactly(z)  # the recurrence drifts, and a proof needs the truth
        error, squared_size = nystrom.quadratics(c), prior + spreads @ z.square()
        reach = tiles.reach(points).clamp(max=reaches.max()) + reaches.median()
        rounding = _ROUNDING * (1 + reach / 8)
        return torch.stack(
            [
                v @ cross + r @ z,
                (prior - (z * (cross + c)).sum(0)).clamp(min=0),
                (error * slack).sqrt() + rounding * squared_size.sqrt() * size_of_v,
                error + rounding * squared_size,
            ]
        )

    return torch.cat([some(x[span]) for span in chunks(len(x), 64)], dim=1)
