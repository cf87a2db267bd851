"""Nearest neighbours among many points: best-first search of a tree of boxes.

Each node holds the boxes of WIDE children side by side, so that one pass over the inputs gives the
distances to all of them. `occamgp.tiles.finders` builds it.
"""

import heapq
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from occamgp.numerics.simd import (
    WIDE,
    at_most,
    compiled,
    fma,
    inlined,
    lanes_below,
    load_scalar,
    load_wide,
    scratch,
    store,
    wide,
)
from occamgp.tiles.loops.profiles import capped_square
from occamgp.tiles.loops.search import keep_nearest


@inlined
def _to_boxes(caps: Any, query: Any, boxes: Any, node: int) -> Any:
    dims, found = query.size, wide(0.0)
    for d in range(dims):
        at, value = (node * dims + d) * 2 * WIDE, query[d]
        above, below = value - load_wide(boxes, at), load_wide(boxes, at + WIDE) - value
        found += capped_square(at_most(at_most(above, below), 0.0), d - dims + caps.size, caps)
    return found


@inlined
def _to_points(caps: Any, query: Any, leaves: Any, at: int) -> Any:
    numeric, found = query.size - caps.size, wide(0.0)
    for d in range(numeric):
        step = load_wide(leaves, at + d * WIDE) - query[d]
        found = fma(step, step, found)
    for d in range(numeric, query.size):
        found += capped_square(load_wide(leaves, at + d * WIDE) - query[d], d - numeric, caps)
    return found


@compiled
def nearest(
    caps: Any,
    boxes: Any,
    children: Any,
    leaves: Any,
    queries: Any,
    limits: Any,
    out: Any,
    most: int,
) -> None:
    """As `search.nearest`, in no order. It is exact unless it would read more than `most` strips.

    Args:
        boxes: (nodes, D, 2, WIDE) the low and high corners of each node's children.
        children: (nodes, WIDE) a node's number, or -1 - n for leaf n, or 0 for none. 0 is the root.
        leaves: (leaves, strips, D + 1, WIDE) points in row order, and last their row numbers.
    """
    size, strips, dims = out.shape[1], leaves.shape[1], queries.shape[1]
    room = 2 * size + strips * WIDE
    distances, names, spare = scratch(room), scratch(room), scratch(3 * room)
    lanes, waiting = scratch(WIDE), [(0.0, 0)]
    for i in range(len(queries)):
        query, limit, radius, held, read = queries[i], float(limits[i]), np.inf, 0, 0
        waiting.clear()
        waiting.append((0.0, 0))
        while len(waiting) and (read < most or held < size):
            distance, node = heapq.heappop(waiting)
            if distance >= radius:
                break
            if node >= 0:
                store(lanes, 0, _to_boxes(caps, query, boxes, node))
                closer = lanes_below(load_wide(lanes, 0), radius)
                while closer:
                    lane = trailing_zeros(closer)
                    if children[node, lane]:
                        heapq.heappush(waiting, (load_scalar(lanes, lane), children[node, lane]))
                    closer &= closer - 1
                continue
            for strip in range(strips):
                at = ((-1 - node) * strips + strip) * (dims + 1) * WIDE
                allowed = lanes_below(load_wide(leaves, at + dims * WIDE), limit)
                if not allowed:
                    break
                store(lanes, 0, _to_points(caps, query, leaves, at))
                closer, read = lanes_below(load_wide(lanes, 0), radius) & allowed, read + 1
                while closer:
                    lane = trailing_zeros(closer)
                    store(distances, held, load_scalar(lanes, lane))
                    store(names, held, load_scalar(leaves, at + dims * WIDE + lane))
                    held += 1
                    closer &= closer - 1
            if held >= (size if radius == np.inf else size + size // 2 + 1):
                radius, held = keep_nearest(distances, names, held, size, spare), size
        if held > size:
            keep_nearest(distances, names, held, size, spare)
        for j in range(size):
            out[i, j] = names[j] if j < held else -1
