"""Pivoted Cholesky, in blocks, for a matrix known only through its entries."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from occamgp.numerics.dense import empty, matmul, solve_rows, transposed
from occamgp.runtime.threads import chunks, run

_CANDIDATES, _BLOCK = 256, 64
# A pivot may have this share of the largest remaining variance. Insisting on the very largest
# would end most blocks after one pivot, and leave matrix-vector products to do the work.
_GOOD_ENOUGH = 0.5


def _pivot_among(residual: Tensor, most: int, floor: float) -> tuple[list[int], Tensor]:
    """Plain pivoted Cholesky of a small matrix: the pivots, and the factor at those rows."""
    matrix = residual.cpu().numpy()
    remaining, rows = matrix.diagonal().copy(), np.zeros((most, len(matrix)))
    pivots: list[int] = []
    while len(pivots) < most and remaining.max() > floor:
        pivot, done = int(remaining.argmax()), len(pivots)
        rows[done] = (matrix[pivot] - rows[:done, pivot] @ rows[:done]) / remaining[pivot] ** 0.5
        remaining -= rows[done] ** 2
        remaining[pivot] = 0.0
        pivots.append(pivot)
    corner = transposed(torch.from_numpy(rows[: len(pivots), pivots]))
    return pivots, corner.tril_().to(residual.device)


def greedy_pivots(
    entries: Callable[[Tensor, Tensor], Tensor],
    diagonal: Tensor,
    count: int,
    tolerance: float,
    head: tuple[int, int] = (0, 0),
) -> Tensor:
    """Up to `count` rows, each with nearly the largest variance given those before it.

    Args:
        entries: The block of the matrix at two lists of row numbers.
        diagonal: (N,) its diagonal.
        tolerance: Stop once no variance exceeds this share of the largest at the start.
        head: (rows, pivots): that many of the first pivots come from that many leading rows.
    """
    size, device = len(diagonal), diagonal.device
    count, everyone = min(count, size), torch.arange(size, device=device)
    remaining, floor = diagonal.clone(), tolerance * float(diagonal.max())
    factor = empty(diagonal, size, count)
    chosen = everyone[:0]

    def residual(rows: Tensor | slice, columns: Tensor) -> Tensor:
        known = matmul(factor[rows, : len(chosen)], factor[columns, : len(chosen)].T)
        return entries(everyone[rows], columns).sub_(known)

    def extend(job: tuple[slice, Tensor, Tensor]) -> None:
        rows, pivots, corner = job
        new = solve_rows(corner, residual(rows, pivots))
        factor[rows, len(chosen) : len(chosen) + len(pivots)] = new
        remaining[rows] -= new.square_().sum(1)

    while len(chosen) < count:
        pool, stop = remaining, count
        if len(chosen) < head[1] and remaining[: head[0]].max() > floor:
            pool, stop = remaining[: head[0]], min(head[1], count)
        largest = float(pool.max())
        # Evenly spread candidates: the very largest variances tend to lie in one and the same gap.
        eligible = (pool > max(floor, _GOOD_ENOUGH * largest)).nonzero()[:, 0]
        if not len(eligible):
            break
        top = eligible[remaining[eligible].topk(min(len(eligible), _CANDIDATES // 2)).indices]
        spread = eligible[:: max(1, 2 * len(eligible) // _CANDIDATES)]
        candidates = torch.cat([top, spread]).unique()
        picked, corner = _pivot_among(
            residual(candidates, candidates),
            min(_BLOCK, stop - len(chosen)),
            max(floor, _GOOD_ENOUGH * largest),
        )
        if not picked:  # rounding had overstated what these rows had left
            remaining[candidates] = 0.0
            continue
        pivots = candidates[picked]
        jobs = [(rows, pivots, corner) for rows in chunks(size, 2048)]
        for _ in run(extend, jobs, parallel=device.type == "cpu"):
            pass
        remaining[pivots] = 0.0
        chosen = torch.cat([chosen, pivots])
    return chosen if len(chosen) else everyone[:1]
