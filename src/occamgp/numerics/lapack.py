"""BLAS and LAPACK without the GIL, and the two large factorisations on a team of threads.

SciPy's own wrappers hold the GIL, so its Cython entry points are called directly. A C-ordered lower
triangle is the upper triangle of the transpose that Fortran sees.

BLAS's own threads are never used. They wait by spinning, which takes the cores from the team, and
makes a factorisation tens of times slower as soon as another program wants one of them.
"""

import ctypes
import threading
from functools import cache
from typing import Any

import torch
from numba.extending import get_cython_function_address
from torch import Tensor

from occamgp.runtime.threads import chunks, run, team

# Rows, up to which handing out the jobs costs more than it gains.
_FACTORISED_WHOLE, _INVERTED_WHOLE = 850, 400


@cache
def _routine(library: str, name: str, arguments: int) -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def fortran(library: str, name: str, *arguments: Any) -> None:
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


def _in_place(name: str, size: int, matrix: Any, stride: int) -> int:
    fortran("lapack", name, b"U", size, matrix, stride, status := ctypes.c_int(0))
    return status.value


def _spans(matrix: Tensor, whole: int) -> list[slice]:
    """Of rows, for the team. There is just one if LAPACK should have the whole."""
    size = len(matrix)
    if size <= whole:
        return [slice(0, size)]
    with team() as workers:
        return chunks(size, size if workers.size == 1 else 32 * min(max(size // 320, 2), 12))


def _corner(matrix: Tensor, row: int, column: int) -> Tensor:
    return matrix.view(-1)[row * len(matrix) + column :]


def factorise(matrix: Tensor) -> bool:
    """Overwrite the lower triangle with its Cholesky factor, and say whether it has one.

    Each job is some rows. It goes from left to right, and needs the job before it only at its end.
    """
    size, spans = len(matrix), _spans(matrix, _FACTORISED_WHOLE)
    if len(spans) == 1:
        return not _in_place("dpotrf", size, matrix, size)
    done = [threading.Event() for _ in spans]

    def rows(number: int) -> bool:
        first, count = spans[number].start, spans[number].stop - spans[number].start
        own = _corner(matrix, first, 0)
        try:
            for span, ready in zip(spans[:number], done, strict=False):
                ready.wait()
                at, width = span.start, span.stop - span.start
                tile, above = _corner(matrix, first, at), _corner(matrix, at, 0)
                shape = b"T", b"N", width, count, at
                fortran("blas", "dgemm", *shape, -1.0, above, size, own, size, 1.0, tile, size)
                form = b"L", b"U", b"T", b"N", width, count
                fortran("blas", "dtrsm", *form, 1.0, _corner(matrix, at, at), size, tile, size)
            tile = _corner(matrix, first, first)
            fortran("blas", "dsyrk", b"U", b"T", count, first, -1.0, own, size, 1.0, tile, size)
            return not _in_place("dpotrf", count, tile, size)
        finally:
            done[number].set()

    with team():
        return all(list(run(rows, range(len(spans)))))


def invert(factor: Tensor) -> None:
    """Overwrite a lower factor L with the lower triangle of (L L')^-1.

    A trailing block of that is the same inverse for the trailing block of L. So each job's columns
    need only what lies below and to the right, and can be written once the earlier jobs are done.
    """
    size, spans = len(factor), _spans(factor, _INVERTED_WHOLE)
    if len(spans) == 1:
        _in_place("dpotri", size, factor, size)
        return

    def columns(span: slice) -> Tensor:
        count, rest = span.stop - span.start, size - span.start
        found, trailing = (
            torch.eye(rest, count, dtype=factor.dtype),
            _corner(factor, span.start, span.start),
        )
        for turn in (b"N", b"T"):
            shape = b"R", b"U", turn, b"N", count, rest
            fortran("blas", "dtrsm", *shape, 1.0, trailing, size, found, count)
        found[:count].tril_()
        return found

    with team():
        for span, found in zip(spans, run(columns, spans), strict=True):
            factor[span.start :, span] = found
