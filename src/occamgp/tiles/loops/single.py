"""One point against many, which are laid out once so that a pass only has to stream them."""

import math
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from occamgp.numerics.simd import (
    LANES,
    WIDE,
    compiled,
    fma,
    fms,
    inlined,
    lanes_below,
    load_scalar,
    load_wide,
    scratch,
    store,
    wide,
)
from occamgp.tiles.loops.profiles import capped_square, profile
from occamgp.tiles.loops.search import keep_nearest


@compiled
def _transpose(points: Any, laid_out: Any) -> None:
    for i in range(points.shape[0]):
        for d in range(points.shape[1]):
            laid_out[i // WIDE, d, i % WIDE] = points[i, d]


def lay_out(points: Any) -> Any:
    """(N / WIDE, D, WIDE) from (N, D), padded with zeros."""
    laid_out = np.zeros((-(-len(points) // WIDE), points.shape[1], WIDE))
    _transpose(np.ascontiguousarray(points), laid_out)
    return laid_out


@inlined
def _squared_distances(caps: Any, point: Any, laid_out: Any, group: int) -> Any:
    dims, squared = laid_out.shape[1], wide(0.0)
    for d in range(dims):
        step = load_wide(laid_out, (group * dims + d) * WIDE) - point[d]
        category = d - dims + caps.size
        if category < 0:
            squared = fma(step, step, squared)
        else:
            squared += capped_square(step, category, caps)
    return squared


@compiled
def row(kind: int, caps: Any, point: Any, laid_out: Any, variance: float) -> Any:
    """(2, N and padding) the covariances, and the squared distances."""
    groups = laid_out.shape[0]
    out = np.empty((2, groups * WIDE))
    for group in range(groups):
        squared = _squared_distances(caps, point, laid_out, group)
        store(out, group * WIDE, profile(kind, squared)[0] * variance)
        store(out, (groups + group) * WIDE, squared)
    return out


@compiled
def explained(kind: int, caps: Any, points: Any, noise: Any) -> float:
    """The share of the last point's variance that the others explain, given their relative `noise`.

    That is the squared last column of the upper Cholesky factor, which is built row by row.
    """
    size, groups = points.shape[0], -(-points.shape[0] // WIDE)
    laid_out, width = np.zeros((groups, points.shape[1], WIDE)), groups * WIDE + LANES
    factor, share = scratch(size * width), 0.0  # the odd width spreads a column over the cache
    _transpose(points, laid_out)
    for i in range(size - 1):
        for group in range(i // WIDE, groups):
            rest = profile(kind, _squared_distances(caps, points[i], laid_out, group))[0]
            for above in range(0, i * width, width):
                known = load_wide(factor, above + group * WIDE)
                rest = fms(known, load_scalar(factor, above + i), rest)
            store(factor, i * width + group * WIDE, rest)
        inverse = 1.0 / math.sqrt(factor[i * width + i] + noise[i])
        for at in range(i * width + i // WIDE * WIDE, i * width + groups * WIDE, WIDE):
            store(factor, at, load_wide(factor, at) * inverse)
        share += factor[i * width + size - 1] ** 2
    return share


@compiled
def smallest(distances: Any, size: int) -> Any:
    """The rows of the `size` smallest, as `search.nearest` would choose them."""
    room = 2 * size + WIDE
    kept, names, spare = np.empty(room), np.empty(room), scratch(3 * room)
    held, radius = 0, np.inf
    for start in range(0, distances.size, WIDE):
        whole = start + WIDE <= distances.size
        closer = lanes_below(load_wide(distances, start), radius) if whole else 0
        for lane in range(0 if whole else distances.size - start):
            closer |= (distances[start + lane] < radius) << lane
        while closer:
            i = start + trailing_zeros(closer)
            kept[held], names[held] = distances[i], i
            held, closer = held + 1, closer & (closer - 1)
        if held >= 2 * size:
            radius, held = keep_nearest(kept, names, held, size, spare), size
    if held > size:
        keep_nearest(kept, names, held, size, spare)
    return names[: min(held, size)].astype(np.int64)
