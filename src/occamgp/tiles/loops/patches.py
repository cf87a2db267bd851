"""Weighted sums of a squared exponential over an image's patches, in single precision.

Only a patch's non-zero entries are visited, so a blank background costs next to nothing. The other
side of the kernel comes in groups of `SPAN` columns (groups, D + 1, SPAN): the coordinates, and
below them half the squared length. With `own`, each image has its own columns, which are its
patches, and only the weights on and above the diagonal count.
"""

from typing import Any

import numpy as np

from occamgp.numerics.simd import (
    WIDE,
    at_most,
    compiled,
    exp_negative,
    fma,
    fms,
    inlined,
    load_scalar,
    load_wide,
    store,
    total,
    wide,
)

_HALF = 2 * WIDE
SPAN = 2 * _HALF  # eight registers, as many as keep the multipliers busy
_FARTHEST = 30.0  # products of smaller exponentials would be subnormal, and slow


@compiled
def compress(patches: Any) -> tuple[Any, Any, Any, Any]:
    """Of (n, P, D): the entries, their offsets in a group, each patch's end and its |x|^2 / 2."""
    flat = patches.reshape(-1, patches.shape[2])
    values, offsets = np.empty(flat.size + 1, np.float32), np.empty(flat.size + 1, np.int32)
    ends, halves, count = np.zeros(len(flat) + 1, np.int64), np.empty(len(flat), np.float32), 0
    for i in range(len(flat)):
        squared = 0.0
        for d in range(flat.shape[1]):
            values[count], offsets[count] = flat[i, d], d * SPAN
            count += flat[i, d] != 0
            squared += flat[i, d] * flat[i, d]
        ends[i + 1], halves[i] = count, squared / 2
    return values, offsets, ends, halves


@inlined
def _decay(exponent: Any) -> Any:
    return exp_negative(at_most(exponent, _FARTHEST))


@inlined
def _add(array: Any, at: int, value: Any) -> None:
    store(array, at, load_wide(array, at) + value)


@inlined
def _exponents(entries: Any, patch: int, columns: Any, at: int) -> tuple[Any, Any]:
    """Half the squared distances from one patch to the group that starts `at`."""
    values, offsets, ends, halves = entries
    last, half = at + (columns.shape[2] - 1) * SPAN, load_scalar(halves, patch)
    first, second = load_wide(columns, last) + half, load_wide(columns, last + _HALF) + half
    for j in range(load_scalar(ends, patch), load_scalar(ends, patch + 1)):
        row, value = at + load_scalar(offsets, j), load_scalar(values, j)
        first = fms(load_wide(columns, row), value, first)
        second = fms(load_wide(columns, row + _HALF), value, second)
    return first, second


@compiled
def sums(entries: Any, columns: Any, weights: Any, own: bool, out: Any) -> None:
    """out (n, groups SPAN) = the sum over patches of weights (groups, P, SPAN) times the kernel."""
    ends, (groups, count, _), size = entries[2], weights.shape, columns.shape[2] * SPAN
    for group in range(groups):
        for image in range(len(out)):
            at = (own * image * groups + group) * size
            blank_first = _decay(load_wide(columns, at + size - SPAN))
            blank_second = _decay(load_wide(columns, at + size - _HALF))
            sum_first = sum_second = wide(np.float32(0))
            for p in range(min(count, (group + 1) * SPAN) if own else count):
                patch, first, second = image * count + p, blank_first, blank_second
                if load_scalar(ends, patch) < load_scalar(ends, patch + 1):
                    first, second = _exponents(entries, patch, columns, at)
                    first, second = _decay(first), _decay(second)
                place = (group * count + p) * SPAN
                sum_first = fma(first, load_wide(weights, place), sum_first)
                sum_second = fma(second, load_wide(weights, place + _HALF), sum_second)
            store(out, (image * groups + group) * SPAN, sum_first)
            store(out, (image * groups + group) * SPAN + _HALF, sum_second)


@compiled
def gradients(
    entries: Any, columns: Any, weights: Any, own: bool, by_out: Any, by_weights: Any, moments: Any
) -> float:
    """Of sum(by_out * out): by the log lengthscale, and added to `by_weights`.

    Unless `own`, it adds to `moments`, which is like the columns, each term times its patch, and
    in the last row the term itself.
    """
    (values, offsets, ends, _), (groups, count, _) = entries, weights.shape
    size, by_length = columns.shape[2] * SPAN, 0.0
    for group in range(groups):
        for image in range(len(by_out)):
            at, given = (own * image * groups + group) * size, (image * groups + group) * SPAN
            last, spread = at + size - SPAN, wide(np.float32(0))
            blank_first = _decay(load_wide(columns, last))
            blank_second = _decay(load_wide(columns, last + _HALF))
            for p in range(min(count, (group + 1) * SPAN) if own else count):
                patch, place = image * count + p, (group * count + p) * SPAN
                start, stop = load_scalar(ends, patch), load_scalar(ends, patch + 1)
                near, far = _exponents(entries, patch, columns, at)
                first, second = blank_first, blank_second
                if start < stop:
                    first, second = _decay(near), _decay(far)
                first *= load_wide(by_out, given)
                second *= load_wide(by_out, given + _HALF)
                _add(by_weights, place, first)
                _add(by_weights, place + _HALF, second)
                first *= load_wide(weights, place)
                second *= load_wide(weights, place + _HALF)
                spread = fma(first, near, fma(second, far, spread))
                if not own:
                    _add(moments, last, first)
                    _add(moments, last + _HALF, second)
                    for j in range(start, stop):
                        row, value = at + load_scalar(offsets, j), load_scalar(values, j)
                        store(moments, row, fma(first, value, load_wide(moments, row)))
                        row += _HALF
                        store(moments, row, fma(second, value, load_wide(moments, row)))
            by_length += 2 * total(spread)
    return by_length
