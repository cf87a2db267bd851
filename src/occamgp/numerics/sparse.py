"""A sparse lower-triangular matrix with the same number of entries in every row."""

from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.numerics.simd import LANES, compiled, fma, fms, load_narrow, load_scalar, narrow, store
from occamgp.runtime.threads import chunks, run

_JOB = 2**18  # entries, at least


def pad_columns(array: Any, multiple: int, value: int = 0) -> Any:
    """A C-ordered array with columns added on the left, up to a multiple of `multiple`."""
    missing = -array.shape[1] % multiple
    if not missing:
        return np.ascontiguousarray(array)
    padded = np.full((len(array), missing + array.shape[1]), value, array.dtype)
    padded[:, missing:] = array
    return padded


@compiled
def _gram_product(index: Any, values: Any, right: Any, out: Any) -> None:
    width = right.shape[1]
    for lane in range(0, width, LANES):
        for i in range(index.shape[0]):
            even = odd = narrow(0.0)
            for j in range(index.shape[1]):
                known = load_narrow(right, max(index[i, j], 0) * width + lane)
                even, odd = odd, fma(known, load_scalar(values, i * index.shape[1] + j), even)
            inner = even + odd
            for j in range(index.shape[1]):
                at = max(index[i, j], 0) * width + lane
                entry = load_scalar(values, i * index.shape[1] + j)
                store(out, at, fma(inner, entry, load_narrow(out, at)))


@compiled
def _substitute(index: Any, values: Any, right: Any, out: Any) -> None:
    width, last = right.shape[1], index.shape[1] - 1
    for lane in range(0, width, LANES):
        for i in range(index.shape[0]):
            rest = load_narrow(right, i * width + lane)
            for j in range(last):
                rest = fms(load_narrow(out, max(index[i, j], 0) * width + lane), values[i, j], rest)
            store(out, i * width + lane, rest / values[i, last])


class SparseTriangle:
    """U (N, N) with U[i, index[i, j]] = values[i, j] and the diagonal last.

    Where the index is -1 the value must be zero. Products cost O(N m), little beside the O(N^2)
    kernel product that each accompanies, so they run on the CPU whatever the device.
    """

    def __init__(self, index: Tensor, values: Tensor) -> None:
        self._index, self._values = index.cpu().numpy(), values.cpu().numpy()

    def gram_product(self, right: Tensor) -> Tensor:
        """U'U right, for right (N, R). Threads share out the columns, or else the rows."""
        given, (size, width) = right.cpu().numpy(), right.shape
        columns = chunks(width, LANES)
        rows = chunks(
            size, max(_JOB // self._index.shape[1], size // 4 + 1) if width <= LANES else size
        )

        def work(job: tuple[slice, slice]) -> Any:
            padded = pad_columns(given[:, job[1]], LANES)
            _gram_product(
                self._index[job[0]], self._values[job[0]], padded, own := np.zeros_like(padded)
            )
            return own[:, job[1].start - job[1].stop :]

        jobs, out = list(product(rows, columns)), np.zeros((size, width))
        for job, share in zip(jobs, run(work, jobs), strict=True):
            out[:, job[1]] += share
        return torch.from_numpy(out).to(right.device)

    def solve(self, right: Tensor) -> Tensor:
        """U^-1 right, for right (N, R)."""
        padded = pad_columns(right.cpu().numpy(), LANES)
        _substitute(self._index, self._values, padded, out := np.zeros_like(padded))
        return torch.from_numpy(out[:, -right.shape[1] :].copy()).to(right.device)
