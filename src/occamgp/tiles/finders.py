"""The nearest of some points: by brute force among few, and in a k-d tree among many."""

import math
from typing import Any

import numpy as np

from occamgp.numerics.simd import WIDE
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks, run
from occamgp.tiles.loops import search, trees

TREES_ABOVE = 60_000  # points
_FEW_INPUTS, _SOONER = 3, 6  # with so few, a tree pays for so many times fewer points
_LEAF = 128  # points, at most
# Each smaller tree holds this share of the leading points, for queries that may see only those.
_SHARE, _FEWEST_POINTS = 4, 4096
_FEWEST_QUERIES = 4096  # that repay a tree


def trees_above(inputs: int) -> int:
    return TREES_ABOVE // (_SOONER if inputs <= _FEW_INPUTS else 1)


def most_compared(count: int) -> int:
    """Points per query. With many inputs, an exact search would compare nearly all of them."""
    return 6000 + 100 * count


def halved(
    points: Vector, depth: int, widest: Vector | float = np.inf
) -> tuple[Any, list[tuple[Any, Vector]]]:
    """Split points (N, D) at the median of the input that is widest, up to `widest`, `depth` times.

    Returns the rows (2^depth, n) of each part, and each level's columns and medians. All the parts
    of a level are equally large: row N + i stands for a repeat of row i.
    """
    size, dims = points.shape
    rows, splits = np.arange(-(-size >> depth) << depth)[None], []
    for _ in range(depth):
        own, nodes, half = rows % size, np.arange(len(rows)), rows.shape[1] // 2
        spreads = points[own[:, :: max(1, half // 8)]].std(axis=1)
        columns = np.minimum(spreads, widest).argmax(axis=1)
        values = points.take(own * dims + columns[:, None])
        order = np.argpartition(values, half, axis=1)
        splits.append((columns, values[nodes, order[:, half]]))
        rows = np.take_along_axis(rows, order, axis=1).reshape(-1, half)
    return rows, splits


class _Tree:
    """A k-d tree of points (N, D), with small leaves."""

    def __init__(self, points: Vector, caps: Vector) -> None:
        size, dims = points.shape
        widest = np.append(np.full(dims - caps.size, np.inf), np.sqrt(caps) / 2)
        rows, self._splits = halved(points, max(1, math.ceil(math.log2(size / _LEAF))), widest)
        rows = np.pad(np.sort(rows, axis=1), ((0, 0), (0, -rows.shape[1] % WIDE)), "edge")
        names = np.where((rows < size) & (np.diff(rows, axis=1, prepend=-1) > 0), rows, np.inf)
        self._leaves = np.empty((len(rows), rows.shape[1] // WIDE, dims + 1, WIDE))
        for some in chunks(len(rows), 256):
            inside = points[rows[some] % size].reshape(-1, *self._leaves.shape[1:2], WIDE, dims)
            self._leaves[some, :, :dims] = inside.swapaxes(2, 3)
        self._leaves[:, :, dims] = names.reshape(len(rows), -1, WIDE)
        self._caps, (self._boxes, self._children) = caps, self._nodes()

    def _nodes(self) -> tuple[Vector, Any]:
        inside = self._leaves[:, :, :-1]
        corners = np.stack([inside.min(axis=(1, 3)), inside.max(axis=(1, 3))], axis=-1)
        labels, counts = -1 - np.arange(len(corners)), [max(1, len(corners) // WIDE)]
        while counts[-1] > 1:
            counts.append(max(1, counts[-1] // WIDE))
        boxes = np.zeros((sum(counts), *corners.shape[1:], WIDE))
        children = np.zeros((len(boxes), WIDE), np.int64)
        for level, count in enumerate(counts):
            nodes = sum(counts[level + 1 :]) + np.arange(count)
            own = corners.reshape(count, -1, *corners.shape[1:])
            boxes[nodes, :, :, : own.shape[1]] = np.moveaxis(own, 1, -1)
            children[nodes, : own.shape[1]] = labels.reshape(count, -1)
            corners, labels = np.stack([own[..., 0].min(1), own[..., 1].max(1)], axis=-1), nodes
        return boxes, children

    def leaves_of(self, queries: Vector) -> Any:
        found, rows = np.zeros(len(queries), np.intp), np.arange(len(queries))
        for columns, medians in self._splits:
            found = 2 * found + (queries[rows, columns[found]] >= medians[found])
        return found

    def search(self, queries: Vector, limits: Any, out: Any) -> None:
        parts, most = (self._boxes, self._children, self._leaves), most_compared(out.shape[1])
        trees.nearest(self._caps, *parts, queries, limits, out, most // WIDE)


class Finder:
    """Among `points` (N, D), whose last columns are categories with `caps`. It keeps its trees."""

    def __init__(self, points: Vector, caps: Vector) -> None:
        self._points, self._caps = np.ascontiguousarray(points), caps
        self._trees: dict[int, _Tree] = {}

    def _plan(self, queries: Vector, limits: Any) -> list[tuple[_Tree | None, Any]]:
        """Jobs: some queries, and the tree for them if there is one."""
        size, jobs, left = len(self._points), [], np.ones(len(queries), bool)
        # A new row always takes the tree, so that its neighbours do not depend on its company.
        wanted = size > trees_above(self._points.shape[1])
        wanted = wanted and (len(queries) >= _FEWEST_QUERIES or limits.min() == size)
        while wanted and size > _FEWEST_POINTS:
            own = np.flatnonzero(left & (limits > (smaller := size // _SHARE)))
            if len(own):
                if size not in self._trees:
                    self._trees[size] = _Tree(self._points[:size], self._caps)
                tree, left[own] = self._trees[size], False
                own = own[np.argsort(tree.leaves_of(queries[own]))]  # so that they share the cache
                jobs += [(tree, own[span]) for span in chunks(len(own), 512)]
            size = smaller
        rest = np.flatnonzero(left)
        return [*jobs, *((None, rest[span]) for span in chunks(len(rest), 128))]

    def __call__(self, queries: Vector, limits: Any, count: int) -> Any:
        """(Q, count) int32 rows of points[: limits[i]] nearest to query i; -1 where too few."""
        found = np.empty((len(queries), count), dtype=np.int32)

        def work(job: tuple[_Tree | None, Any]) -> None:
            tree, own = job
            out = np.empty((len(own), count), dtype=np.int32)
            if tree is None:
                search.nearest(self._caps, queries[own], self._points, limits[own], out)
            else:
                tree.search(queries[own], limits[own], out)
            found[own] = out

        for _ in run(work, self._plan(queries, limits) if found.size else []):
            pass
        return found
