"""Products with K in nearly linear time, with a proven limit on the error of every entry.

The points are halved again and again into boxes. Between two boxes that are far enough apart, the
kernel is left out if it is negligible, and else replaced by its interpolant on a Chebyshev grid in
each box (Fong and Darve 2009). docs/bounds.md derives the limit, which alone decides what is far.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray

from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks, run
from occamgp.tiles.finders import halved
from occamgp.tiles.loops import profiles

MOST_INPUTS = 4
_LEAF = 256  # points, at least, or Python would take longer than the loops
_GAPS = 1.0, 2.0, 4.0  # half-widths of a box, from which each trial grid is to serve
_MOST_NEAR = 128  # pairs for each box; with more, little could be saved
_WORTHWHILE = 0.4  # of a whole product's entries
_HANDLING = 300  # covariances that take as long as gathering and scattering one point
_POINTS_PER_JOB = 8192

Numbers = NDArray[np.intp]
# k(a, b) @ on_b and k(b, a) @ on_a, from (a, b, on_b, on_a).
Exchange = Callable[[Vector, Vector, Vector, Vector], tuple[Vector, Vector]]


def _largest(kind: int, distance: Vector, radius: Vector | float) -> Vector:
    """A limit on |k| from this distance on, as one coordinate moves by up to a complex `radius`."""
    nearest, farthest = np.maximum(distance - radius, 0.0), distance + radius
    if kind == profiles.SQUARED_EXPONENTIAL:
        return np.asarray(np.exp(np.square(radius) - nearest**2))
    linear, squared = kind != profiles.MATERN12, kind == profiles.MATERN52
    return np.asarray((1 + linear * farthest + squared * farthest**2 / 3) * np.exp(-nearest))


def interpolation_error(kind: int, distance: Vector, halves: Vector, orders: Numbers) -> Vector:
    """(P,) limits for pairs of boxes, with so many nodes (C,) on each of their half-widths (P, C).

    Trefethen (2013), theorems 8.2 and 15.2, one coordinate at a time.
    """
    growth = np.cumprod(np.append(1.0, 1 + 2 / np.pi * np.log(orders[:-1])))
    # A Matern kernel is singular where a distance is zero, and the squared exponential nowhere.
    is_entire = kind == profiles.SQUARED_EXPONENTIAL
    radii = [0.5, 1.0, 2.0, 4.0] if is_entire else [distance, distance / 2, distance / 4]
    found = np.full(len(distance), np.inf)
    with np.errstate(all="ignore"):
        for radius in radii:
            ratio = np.reshape(radius, (-1, 1)) / np.maximum(halves, 1e-100)
            ellipse = ratio + np.hypot(ratio, 1)
            each = 4 * ellipse ** (1.0 - orders) / (ellipse - 1)
            found = np.fmin(found, _largest(kind, distance, radius) * (each @ growth))
    return found


def _nodes(order: int) -> Vector:
    return np.cos(np.pi * (np.arange(order) + 0.5) / order)


def _lagrange(places: Vector, order: int) -> Vector:
    """(..., order) each node's polynomial at `places` between -1 and 1."""
    transform = chebvander(_nodes(order), order - 1).T * (2 / order)
    transform[0] /= 2
    return np.asarray(np.ascontiguousarray(chebvander(places, order - 1)) @ transform)


@dataclass(frozen=True)
class _Boxes:
    """One level's centres and half-widths (B, D). Box b holds 2b and 2b + 1 of the next."""

    centres: Vector
    halves: Vector

    @classmethod
    def around(cls, low: Vector, high: Vector, count: int) -> "_Boxes":
        """`count` of them, from the corners of the smallest."""
        low, high = (each.reshape(count, -1, low.shape[1]) for each in (low, high))
        low, high = low.min(axis=1), high.max(axis=1)
        return cls((low + high) / 2, (high - low) / 2)

    def grids(self, orders: Numbers) -> Vector:
        """(B, G, D)."""
        unit = np.stack(np.meshgrid(*map(_nodes, orders), indexing="ij"), axis=-1)
        return self.centres[:, None] + self.halves[:, None] * unit.reshape(-1, len(orders))

    def bases(self, some: slice, points: Vector, orders: Numbers) -> list[Vector]:
        """For each input, (b, n, order) at the points (b, n, D) inside some boxes."""
        places = (points - self.centres[some, None]) / np.maximum(self.halves[some, None], 1e-300)
        return [_lagrange(places[..., d].clip(-1, 1), order) for d, order in enumerate(orders)]


def _gathered(bases: list[Vector], values: Vector) -> Vector:
    """(b, G, R) the weights on the grids that stand in for `values` (b, n, R) on the points."""
    width = values.shape[-1]
    for basis in bases[:0:-1]:
        values = (basis[..., None] * values[:, :, None]).reshape(*basis.shape[:2], -1)
    return np.asarray(bases[0].mT @ values).reshape(len(values), -1, width)


def _interpolated(bases: list[Vector], values: Vector) -> Vector:
    """The transpose: (b, n, R) from `values` (b, G, R) on the grids."""
    values = bases[0] @ values.reshape(len(values), bases[0].shape[-1], -1)
    for basis in bases[1:]:
        values = np.einsum("bnp,bnpr->bnr", basis, values.reshape(*basis.shape, -1))
    return values


def _pairs(
    kind: int, levels: list[_Boxes], orders: Numbers | None, error: float, negligible: float
) -> list[Numbers] | None:
    """(2, P) the pairs that go by each level's grids, and last those that go point by point."""
    found, pairs = [], np.zeros((2, 1), np.intp)
    for boxes in levels:
        if len(boxes.centres) > 1:
            children = np.array([[0, 0, 1, 1], [0, 1, 0, 1]])
            pairs = (2 * pairs[:, :, None] + children[:, None]).reshape(2, -1)
            pairs = pairs[:, pairs[0] >= pairs[1]]
        centres, halves = boxes.centres[pairs], boxes.halves[pairs]
        gaps = np.abs(centres[0] - centres[1]) - halves.sum(axis=0)
        distance = np.linalg.norm(gaps.clip(min=0), axis=1)
        kept, far = _largest(kind, distance, 0.0) > negligible, np.zeros(len(distance), bool)
        if orders is not None:
            both = np.hstack([*halves]), np.tile(orders, 2)
            far = interpolation_error(kind, distance, *both) < error
        found.append(pairs[:, kept & far])
        pairs = pairs[:, kept & ~far]
        if pairs.shape[1] > _MOST_NEAR * len(boxes.centres):
            return None
    return [*found, pairs]


def _trial_orders(levels: list[_Boxes], size: int, error: float) -> Iterator[Numbers]:
    """An input in which even the smallest boxes are thin needs fewer nodes."""
    typical = np.median(levels[-1].halves, axis=0).clip(min=1e-100)
    thinness = np.maximum(1.0, typical.max() / typical / 2)
    for gap in _GAPS:
        orders = np.ceil(math.log(30 / error) / np.arcsinh(gap * thinness)).astype(np.intp)
        if 2 * orders.prod() <= size:
            yield orders


@dataclass(frozen=True)
class Multipole:
    """Attributes:
    rows: (B, n) the points of each smallest box. Numbers past the last point only fill it up.
    orders: (D,) the nodes of a grid along each input; None if far boxes are only left out.
    pairs: As from `_pairs`.
    """

    rows: Numbers
    levels: list[_Boxes]
    orders: Numbers | None
    pairs: list[Numbers]

    @classmethod
    def plan(cls, kind: int, points: Vector, error: float, slack: float) -> "Multipole | None":
        """The cheapest for points (N, D), with entries that err by less; None if none is cheap.

        An interpolant's limit may be `slack` times as large. What is left out gets no such slack,
        as those errors all have one sign.
        """
        negligible, error = error, min(slack * error, 1e-3)
        size, depth = len(points), int(math.log2(len(points) / _LEAF))
        rows = halved(points, depth)[0]
        inside = points[rows % size]
        corners = inside.min(axis=1), inside.max(axis=1)
        levels, plans = [_Boxes.around(*corners, 2**level) for level in range(depth + 1)], []
        for orders in (None, *_trial_orders(levels, size, error)):
            # A grid is no use with more nodes than its box has points.
            own = levels if orders is None else levels[: int(math.log2(size / orders.prod())) + 1]
            if (pairs := _pairs(kind, own, orders, error, negligible)) is not None:
                plans.append(cls(rows.reshape(len(own[-1].centres), -1), own, orders, pairs))
        best = min(plans, key=lambda plan: plan.entries, default=None)
        return best if best and best.entries < _WORTHWHILE * size**2 / 2 else None

    @property
    def entries(self) -> float:
        """How many covariances a product computes, with its other work counted as such."""
        nodes, points = 0.0 if self.orders is None else self.orders.prod(), self.rows.shape[1]
        far = sum(each.shape[1] for each in self.pairs[:-1]) * nodes * (nodes + _HANDLING)
        near = self.pairs[-1].shape[1] * points * (points + _HANDLING)
        return float(far + near + self.rows.size * nodes)

    def _transfer(self, level: int, inside: Vector, values: Vector, move: Any) -> Vector:
        """`move` the values between a level's grids and the points (B, n, D) inside its boxes."""

        def work(some: slice) -> Vector:
            assert self.orders is not None
            bases = self.levels[level].bases(some, inside[some], self.orders)
            return np.asarray(move(bases, values[some]))

        jobs = chunks(len(inside), 1 + _POINTS_PER_JOB // inside.shape[1])
        return np.concatenate(list(run(work, jobs)))

    def product(self, points: Vector, right: Vector, exchange: Exchange, mine: slice) -> Vector:
        """k(points, points) @ right (N, R), or the share of it that a slice of the boxes gives."""
        size, width = right.shape
        grids = [] if self.orders is None else [each.grids(self.orders) for each in self.levels]
        sources = [*grids, points[self.rows % size]]
        # A box's polynomials are also its parent's, so passing through the levels adds no error.
        inside = [
            each.reshape(2**level, -1, points.shape[1]) for level, each in enumerate(sources[1:])
        ]
        weights = [right[self.rows % size] * (self.rows < size)[..., None]]
        for level in reversed(range(len(grids))):
            below = weights[0].reshape(2**level, -1, width)
            weights.insert(0, self._transfer(level, inside[level], below, _gathered))
        sums = _exchanged(sources, weights, self.pairs[-len(sources) :], exchange, mine)
        for level in range(len(grids)):
            passed = self._transfer(level, inside[level], sums[level], _interpolated)
            sums[level + 1] += passed.reshape(sums[level + 1].shape)
        out = np.empty((self.rows.size, width))
        out[self.rows] = sums[-1]
        return out[:size]


def _exchanged(
    sources: list[Vector],
    weights: list[Vector],
    pairs: list[Numbers],
    exchange: Exchange,
    mine: slice,
) -> list[Vector]:
    """What the `weights` (B, n, R) on each level's `sources` give to those of their partners."""
    jobs = []
    for level, each in enumerate(pairs):
        boxes, partners = each[:, np.argsort(each[0], kind="stable")]
        named, starts = np.unique(boxes, return_index=True)
        groups = np.split(partners, starts)[1:]
        jobs += [(level, box, own) for box, own in zip(named, groups, strict=True)]

    def work(job: tuple[int, int, Numbers]) -> tuple[Vector, Vector]:
        level, box, partners = job
        b, on_b = (np.concatenate(each[level][partners]) for each in (sources, weights))
        return exchange(sources[level][box], b, on_b, weights[level][box])

    sums = [np.zeros_like(each) for each in weights]
    shares = run(work, jobs[mine])
    for (level, box, partners), (share, mirrored) in zip(jobs[mine], shares, strict=True):
        others = partners != box
        sums[level][box] += share
        sums[level][partners[others]] += mirrored.reshape(len(others), *share.shape)[others]
    return sums
