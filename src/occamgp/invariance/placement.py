"""Inducing points on the underlying function, moved to where its mean needs them.

They descend the quadratic term y'Qh^-1 y of the collapsed bound, on batches. That term is never
below the exact y'Kh^-1 y, and reaches it when the mean is the exact one. The weights are solved
for at every step (Golub and Pereyra 1973); stepping them beside the points gains almost nothing.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from occamgp.numerics import dense
from occamgp.numerics.pivoted import greedy_pivots
from occamgp.runtime.threads import run
from occamgp.tiles import orbits as tiles

ROWS_PER_POINT = 4  # in a batch
_STEP = 0.3  # of a point, in lengthscales
_REDUNDANT = 1e-8  # of a point's variance, left by the others


def distinct(inducing: Tensor) -> Tensor:
    """(M, 1, d) in float64, without those that the others explain."""
    points = inducing.detach().double()
    kept = greedy_pivots(
        lambda rows, columns: tiles.cross(points[rows], points[columns]),
        points.new_ones(len(points)),
        len(points),
        _REDUNDANT,
    )
    return points[kept]


def starting_points(points: Tensor, count: int, generator: np.random.Generator) -> Tensor:
    """Members of the orbits (N, S, d), each of another orbit while there are enough."""
    size, members = points.shape[:2]
    rows, laps = np.divmod(np.arange(min(count, size * members)), size)[::-1]
    chosen = (generator.integers(members, size=size)[rows] + laps) % members
    return distinct(points[torch.from_numpy(rows), torch.from_numpy(chosen), None])


def quadratic(
    points: Tensor, targets: Tensor, inducing: Tensor, noise: float
) -> tuple[float, Callable[[], Tensor]]:
    """The least |y - Kfu w|^2 + noise w'Kuu w, and on call half its gradient by `inducing`."""
    precise = inducing.double()
    cross, own = tiles.cross(points, inducing).double(), tiles.cross(precise, precise)
    halves = run(lambda rows: dense.gram_lower(rows, torch.zeros_like(own)), cross.chunk(2))
    system = sum(halves, noise * own)
    system.diagonal().mul_(1 + 1e-10)  # these are normal equations, which is enough for a step
    projected = dense.matmul(cross.T, targets)
    weights = dense.cholesky_solve(dense.cholesky(system), projected)
    errors = dense.matmul(cross, weights) - targets

    def gradient() -> Tensor:
        low = weights.to(points.dtype)
        of_errors = tiles.gradient_by_right(points, inducing, errors.to(low) @ low.T)
        return of_errors + noise * tiles.gradient_by_right(inducing, inducing, low @ low.T)

    return float(errors.square().sum() + noise * (weights * (own @ weights)).sum()), gradient


def placed(
    points: Tensor,
    targets: Tensor,
    start: Tensor,
    noise: float,
    *,
    steps: int,
    generator: np.random.Generator,
    proceed: Callable[[int], bool],
) -> Tensor:
    """The inducing points after Adam's steps from `start` (M, 1, d), if they are then better."""

    def batch() -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(generator.permutation(len(points))[: ROWS_PER_POINT * len(start)])
        return points[rows], targets[rows]

    inducing = start.to(points.dtype, copy=True)
    optimiser = torch.optim.Adam([inducing], betas=(0.8, 0.99), eps=1e-20)
    first, before = batch(), None
    for step in range(steps):
        if not proceed(step):
            break
        value, gradient = quadratic(*(batch() if step else first), inducing, noise)
        before, inducing.grad = before or value, gradient()
        length = _STEP * min(1.0, 2 * (1 - step / steps))
        optimiser.param_groups[0]["lr"] = length / points.shape[2] ** 0.5
        optimiser.step()
    better = before is not None and quadratic(*first, inducing, noise)[0] < before
    return distinct(inducing) if better else start
