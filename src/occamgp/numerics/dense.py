"""Dense factorisations and products on C-ordered tensors.

On the CPU they go to SciPy's and NumPy's BLAS, which has the symmetric and in-place routines that
torch lacks.
"""

import numpy as np
import torch
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.numerics import lapack
from occamgp.numerics.lapack import fortran
from occamgp.numerics.triangular import substitute
from occamgp.runtime.threads import chunks, run

_STRIDED_UP_TO = 1400  # rows of a factor whose columns can be read from the cache


def _on_cpu(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu"


def empty(like: Tensor, *shape: int) -> Tensor:
    """Doubles. NumPy asks the system for huge pages, which are much quicker to touch first."""
    if _on_cpu(like):
        return torch.from_numpy(np.empty(shape))
    return like.new_empty(shape, dtype=torch.float64)


class Spares:
    """Matrices of one shape that threads take and give back: fresh memory is slow to touch."""

    def __init__(self, like: Tensor, *shape: int) -> None:
        self._like, self._shape = like, shape
        self._free: list[Tensor] = []

    def take(self) -> Tensor:
        try:
            return self._free.pop()
        except IndexError:
            return empty(self._like, *self._shape)

    def give(self, matrix: Tensor) -> None:
        self._free.append(matrix)


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor of a symmetric matrix given by its lower triangle, which is overwritten."""
    if _on_cpu(matrix):
        factor, status = matrix, int(not lapack.factorise(matrix))
    else:
        factor, info = torch.linalg.cholesky_ex(matrix)
        factor, status = factor.contiguous(), int(info)
    if status or not torch.isfinite(factor.diagonal()).all():
        raise NumericalError("a matrix is not positive definite")
    return factor.tril_()


def differentiable_cholesky(matrix: Tensor) -> Tensor:
    """The lower factors of symmetric matrices (..., M, M), for autograd."""
    factor: Tensor
    factor, info = torch.linalg.cholesky_ex(matrix)
    if info.any():
        raise NumericalError("a matrix is not positive definite")
    return factor


def log_determinant(factor: Tensor) -> float:
    """logdet(factor factor')."""
    return 2 * float(factor.diagonal().log().sum())


def inverse_lower(factor: Tensor) -> Tensor:
    """The lower triangle of (factor factor')^-1. Overwrites `factor`."""
    if not _on_cpu(factor):
        return torch.cholesky_inverse(factor).contiguous().tril_()
    lapack.invert(factor)
    return factor


def solve_rows(factor: Tensor, rows: Tensor, *, transpose: bool = False) -> Tensor:
    """Each row r of `rows` (n, M) as L^-1 r, or L^-T r with `transpose`. Overwrites `rows`."""
    if not _on_cpu(factor):
        triangle = factor if transpose else factor.T
        solved: Tensor = torch.linalg.solve_triangular(
            triangle, rows, upper=not transpose, left=False
        )
        return solved.contiguous()
    rows, size = rows.contiguous(), len(factor)

    def solve(span: slice) -> None:
        some = rows[span]
        if transpose and size > _STRIDED_UP_TO:
            shape = b"L", b"U", b"N", b"N", size, len(some)
            fortran("blas", "dtrsm", *shape, 1.0, factor, size, some, size)
        else:
            substitute(factor.numpy(), some.numpy(), transpose)

    if len(rows) >= 16:
        for _ in run(solve, chunks(len(rows), 256 if size > 128 else len(rows))):
            pass
        return rows
    for row in rows:  # too few to fill the lanes
        fortran(
            "blas", "dtrsv", b"U", b"N" if transpose else b"T", b"N", size, factor, size, row, 1
        )
    return rows


def whiten(factor: Tensor, rows: Tensor) -> Tensor:
    """`solve_rows`, except that rows which need a gradient get one, and are not overwritten."""
    if not rows.requires_grad:
        return solve_rows(factor, rows)
    solved: Tensor = torch.linalg.solve_triangular(factor, rows.T, upper=False)
    return solved.T.contiguous()


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """left @ right' for (..., n, S) each, by whichever library is quicker or needed."""
    if left.ndim > 2 or left.requires_grad or right.requires_grad:
        return left @ right.mT
    return matmul(left, right.T)


def inverse_factor(factor: Tensor) -> Tensor:
    """L^-1. Products with it are quicker than solves: accurate enough for gradients, not bounds."""
    if not _on_cpu(factor):
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        return solve_rows(factor, identity, transpose=True)
    inverse, size = empty(factor, *factor.shape).copy_(factor), len(factor)
    fortran("lapack", "dtrtri", b"U", b"N", size, inverse, size, 0)
    return inverse


def times_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """rows @ lower, for a lower triangle. Overwrites `rows`."""
    if not _on_cpu(rows):
        return rows @ lower
    count, size = rows.shape
    fortran("blas", "dtrmm", b"L", b"U", b"N", b"N", size, count, 1.0, lower, size, rows, size)
    return rows


def symmetric_product(lower: Tensor, right: Tensor) -> Tensor:
    """matrix @ right (M, R), for the symmetric matrix with this lower triangle and zeros above."""
    if not _on_cpu(lower):
        return lower @ right + lower.T @ right - lower.diagonal()[:, None] * right
    (size, width), out = right.shape, empty(right, *right.shape)
    given = 1.0, lower, size, right.contiguous(), width
    fortran("blas", "dsymm", b"R", b"U", width, size, *given, 0.0, out, width)
    return out


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """(factor factor')^-1 right, for right (M, R)."""
    return solve_rows(factor, solve_rows(factor, transposed(right)), transpose=True).T


def transposed(matrix: Tensor) -> Tensor:
    """A C-ordered copy of the transpose, safe to overwrite."""
    out = empty(matrix, *matrix.T.shape)
    for rows in chunks(len(matrix), 128):
        out[:, rows] = matrix[rows].T
    return out


def gram_lower(rows: Tensor, out: Tensor) -> Tensor:
    """Write rows' rows into the lower triangle of `out`. The rest of `out` means nothing."""
    if not _on_cpu(rows):
        return torch.mm(rows.T, rows, out=out)
    count, size = rows.shape
    fortran("blas", "dsyrk", b"U", b"N", size, count, 1.0, rows, size, 0.0, out, size)
    return out


def weighted_gram_lower(rows: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """As `gram_lower`, for rows' diag(weights) rows, with weights (n,) of either sign."""
    scaled = rows * weights.abs().sqrt()[:, None]
    gram_lower(scaled, out)
    if (negative := weights < 0).any():
        out.sub_(gram_lower(scaled[negative], torch.zeros_like(out)), alpha=2)
    return out


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle, in place."""
    for rows in chunks(len(lower), 128):  # strips, so that the transposes stay in cache
        corner = lower[rows, rows].tril_()
        corner += corner.tril(-1).T
        lower[: rows.start, rows] = lower[rows, : rows.start].T
    return lower


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if not _on_cpu(left):
        return torch.mm(left, right, out=out)
    target = None if out is None else out.numpy()
    return torch.from_numpy(np.matmul(left.numpy(), right.numpy(), out=target))
