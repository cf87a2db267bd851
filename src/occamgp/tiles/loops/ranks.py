"""Blocks and gradients for kernels of a sum of absolute differences, for G groups at a time.

A column's difference counts up to its entry of `caps`, which only the last, the categories, have.
The kernel is `variance` times exp(-sum) if it `decays`, and else `variance` less the sum.
"""

from typing import Any

from occamgp.numerics.simd import (
    WIDE,
    absolute,
    at_most,
    compiled,
    exp_negative,
    fma,
    inlined,
    load_scalar,
    load_wide,
    scratch,
    store,
    total,
    wide,
)
from occamgp.tiles.loops.blocks import COLUMNS, pack
from occamgp.tiles.loops.profiles import FARTHEST


@inlined
def _step(packed: Any, j: int, a: Any, row: int, d: int, caps: Any) -> Any:
    step = absolute(load_wide(packed, d * COLUMNS + j) - load_scalar(a, row * a.shape[2] + d))
    category = d - a.shape[2] + caps.size
    return step if category < 0 else at_most(step, caps[category])


@inlined
def _distance(packed: Any, j: int, a: Any, row: int, caps: Any) -> Any:
    summed = wide(0.0)
    for d in range(a.shape[2]):
        summed += _step(packed, j, a, row, d, caps)
    return summed


@compiled
def group_blocks(decays: bool, caps: Any, a: Any, b: Any, variance: float, out: Any) -> None:
    """out (G, A, B) from a (G, A, D) and b (G, B, D)."""
    packed, line = scratch(a.shape[2] * COLUMNS), scratch(COLUMNS)
    for group in range(a.shape[0]):
        for column in range(0, b.shape[1], COLUMNS):
            pack(b[group], column, packed)
            columns = min(COLUMNS, b.shape[1] - column)
            for row in range(group * a.shape[1], (group + 1) * a.shape[1]):
                for j in range(0, columns, WIDE):
                    distance = _distance(packed, j, a, row, caps)
                    if decays:
                        store(line, j, exp_negative(at_most(distance, FARTHEST)) * variance)
                    else:
                        store(line, j, variance - distance)
                for j in range(columns):
                    store(out, row * b.shape[1] + column + j, load_scalar(line, j))


@compiled
def row_gradients(decays: bool, caps: Any, a: Any, b: Any, weights: Any, out: Any) -> None:
    """out (G, A, D + 1) += each row's sums of w times each column's step and, last, of w.

    w is `weights` (G, A, B), times exp(-sum) if the kernel `decays`.
    """
    dims = a.shape[2]
    packed, line = scratch(dims * COLUMNS), scratch(COLUMNS)
    for group in range(a.shape[0]):
        for column in range(0, b.shape[1], COLUMNS):
            pack(b[group], column, packed)
            columns = min(COLUMNS, b.shape[1] - column)
            for row in range(group * a.shape[1], (group + 1) * a.shape[1]):
                for j in range(columns):
                    store(line, j, load_scalar(weights, row * b.shape[1] + column + j))
                for j in range(columns, COLUMNS):
                    store(line, j, 0.0)
                summed, at = wide(0.0), row * (dims + 1)
                for j in range(0, columns, WIDE):
                    if decays:
                        distance = at_most(_distance(packed, j, a, row, caps), FARTHEST)
                        store(line, j, load_wide(line, j) * exp_negative(distance))
                    summed += load_wide(line, j)
                store(out, at + dims, load_scalar(out, at + dims) + total(summed))
                for d in range(dims):
                    summed = wide(0.0)
                    for j in range(0, columns, WIDE):
                        summed = fma(_step(packed, j, a, row, d, caps), load_wide(line, j), summed)
                    store(out, at + d, load_scalar(out, at + d) + total(summed))
