"""Dense factorisations and products on C-ordered tensors.

On the CPU they go to SciPy's and NumPy's BLAS, which has the symmetric and in-place routines that
torch lacks. SciPy's own wrappers hold the GIL, so its Cython entry points are called directly.
A C-ordered lower triangle is the upper triangle of the transpose that Fortran sees.
"""

import ctypes
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from numba.extending import get_cython_function_address
from torch import Tensor

from occamgp.errors import NumericalError
from occamgp.linalg.triangular import substitute
from occamgp.rows import threaded_blas

# On smaller matrices BLAS's threads gain less than their spinning afterwards costs the team.
_THREADED_ABOVE = 400


@cache
def _routine(library: str, name: str, arguments: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def _fortran(library: str, name: str, *arguments: Any) -> None:
    def by_reference(value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.dtype != torch.float64 or not value.is_contiguous():
                raise TypeError("BLAS needs contiguous float64 tensors")
            return value.data_ptr()
        if isinstance(value, int):
            value = ctypes.c_int(value)
        if isinstance(value, float):
            value = ctypes.c_double(value)
        return value if isinstance(value, bytes) else ctypes.byref(value)

    _routine(library, name, len(arguments))(*map(by_reference, arguments))


def _lapack_in_place(name: str, matrix: Tensor) -> int:
    status = ctypes.c_int(0)
    with threaded_blas() if len(matrix) > _THREADED_ABOVE else nullcontext():
        _fortran("lapack", name, b"U", len(matrix), matrix, len(matrix), status)
    return status.value


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor of a symmetric matrix given by its lower triangle, which is overwritten."""
    if matrix.device.type == "cpu":
        factor, status = matrix, _lapack_in_place("dpotrf", matrix)
    else:
        factor, info = torch.linalg.cholesky_ex(matrix)
        factor, status = factor.contiguous(), int(info)
    if status or not torch.isfinite(factor.diagonal()).all():
        raise NumericalError("a matrix is not positive definite")
    return factor.tril_()


def log_determinant(factor: Tensor) -> float:
    """logdet(factor factor')."""
    return 2 * float(factor.diagonal().log().sum())


def inverse_lower(factor: Tensor) -> Tensor:
    """The lower triangle of (factor factor')^-1. Overwrites `factor`."""
    if factor.device.type != "cpu":
        return torch.cholesky_inverse(factor).contiguous().tril_()
    _lapack_in_place("dpotri", factor)
    return factor


def solve_rows(factor: Tensor, rows: Tensor, *, transpose: bool = False) -> Tensor:
    """Each row r of `rows` (n, M) as L^-1 r, or L^-T r with `transpose`. Overwrites `rows`."""
    if factor.device.type != "cpu":
        triangle = factor if transpose else factor.T
        solved: Tensor = torch.linalg.solve_triangular(
            triangle, rows, upper=not transpose, left=False
        )
        return solved.contiguous()
    rows, size = rows.contiguous(), len(factor)
    if len(rows) >= 16:
        substitute(factor.numpy(), rows.numpy(), transpose)
        return rows
    for row in rows:  # too few to fill the lanes
        _fortran(
            "blas", "dtrsv", b"U", b"N" if transpose else b"T", b"N", size, factor, size, row, 1
        )
    return rows


def cholesky_solve(factor: Tensor, right: Tensor) -> Tensor:
    """(factor factor')^-1 right, for right (M, R)."""
    return solve_rows(factor, solve_rows(factor, transposed(right)), transpose=True).T


def transposed(matrix: Tensor) -> Tensor:
    """A C-ordered copy of the transpose, safe to overwrite."""
    return matrix.T.clone(memory_format=torch.contiguous_format)


def gram_lower(rows: Tensor) -> Tensor:
    """The lower triangle of rows' rows."""
    if rows.device.type != "cpu":
        return (rows.T @ rows).tril_()
    count, size = rows.shape
    out = rows.new_zeros(size, size)
    _fortran("blas", "dsyrk", b"U", b"N", size, count, 1.0, rows, size, 1.0, out, size)
    return out


def mirrored(lower: Tensor) -> Tensor:
    """The symmetric matrix with this lower triangle."""
    return lower + lower.tril(-1).T


def matmul(left: Tensor, right: Tensor) -> Tensor:
    if left.device.type != "cpu":
        return left @ right
    return torch.from_numpy(left.numpy() @ right.numpy())
