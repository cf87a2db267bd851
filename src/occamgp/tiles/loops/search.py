"""Exact nearest neighbours by brute force.

It costs less than one kernel product and, unlike `trees`, no more in many dimensions than in few.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from occamgp.numerics.simd import (
    WIDE,
    compiled,
    lanes_below,
    load_scalar,
    load_wide,
    scratch,
    store,
)
from occamgp.tiles.loops.blocks import COLUMNS, ROWS, TILE, pack, squared_distances


@compiled
def _order_statistic(values: Any, count: int, rank: int, spare: Any) -> float:
    """The `rank`-th smallest of values[:count], counting from 1: quickselect without branches."""
    room = values.size
    for i in range(count):
        store(spare, i, load_scalar(values, i))
    source = 0
    while True:
        a, b = load_scalar(spare, source), load_scalar(spare, source + count // 2)
        c = load_scalar(spare, source + count - 1)
        pivot: float = max(min(a, b), min(max(a, b), c))
        low, high = (source + room) % (3 * room), (source + 2 * room) % (3 * room)
        below = above = 0
        for i in range(source, source + count):
            value = load_scalar(spare, i)
            store(spare, low + below, value)
            store(spare, high + above, value)
            below += value < pivot
            above += value > pivot
        if rank <= below:
            source, count = low, below
        elif rank > count - above:
            source, rank, count = high, rank - (count - above), above
        else:
            return pivot


@compiled
def keep_nearest(distances: Any, names: Any, count: int, size: int, spare: Any) -> float:
    """Move the `size` nearest to the front, earlier rows winning ties; return the farthest."""
    radius: float = _order_statistic(distances, count, size, spare)
    ties = size
    for i in range(count):
        ties -= load_scalar(distances, i) < radius
    kept = 0
    for i in range(count):
        distance = load_scalar(distances, i)
        store(distances, kept, distance)
        store(names, kept, load_scalar(names, i))
        tie = (distance == radius) & (ties > 0)
        ties -= tie
        kept += (distance < radius) | tie
    return radius


@compiled
def nearest(caps: Any, queries: Any, points: Any, limits: Any, out: Any) -> None:
    """out[i] = the rows of points[: limits[i]] nearest to query i, in row order, padded with -1."""
    count, size = out.shape
    room = 2 * size + COLUMNS
    packed, tile, spare = scratch(points.shape[1] * COLUMNS), scratch(TILE), scratch(3 * room)
    distances, names = np.empty((count, room)), np.empty((count, room))
    found, radii = np.zeros(count, np.int64), np.empty(count)
    farthest = 0
    for i in range(count):
        radii[i] = np.inf
        farthest = max(farthest, limits[i])
    for column in range(0, farthest, COLUMNS):
        pack(points, column, packed)
        for row in range(0, count, ROWS):
            squared_distances(caps, queries, row, packed, tile)
            for i in range(row, min(row + ROWS, count)):
                held, allowed, at = found[i], limits[i] - column, (i - row) * COLUMNS
                for j in range(0, min(COLUMNS, allowed), WIDE):
                    closer = lanes_below(load_wide(tile, at + j), radii[i])
                    closer &= (1 << min(WIDE, allowed - j)) - 1
                    while closer:
                        lane = j + trailing_zeros(closer)
                        store(distances, i * room + held, load_scalar(tile, at + lane))
                        store(names, i * room + held, float(column + lane))
                        held += 1
                        closer &= closer - 1
                if held >= 2 * size:
                    radii[i] = keep_nearest(distances[i], names[i], held, size, spare)
                    held = size
                found[i] = held
    for i in range(count):
        if found[i] > size:
            keep_nearest(distances[i], names[i], found[i], size, spare)
        for j in range(size):
            out[i, j] = names[i, j] if j < found[i] else -1
