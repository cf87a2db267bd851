"""Tiles for sums and products of the built-in kernels on the CPU, from their parts' blocks.

A point holds the inputs as they are, followed by each part's own scaled or embedded columns.
Arrays have a leading axis of groups, so that tiles and neighbours' blocks share the code.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.kernels import Kernel, Linear, Periodic, Stationary
from occamgp.kernels.base import Columns, Combination, Product, Sum, terms_of
from occamgp.kernels.parametrised import Parametrised
from occamgp.parameters import Vector, trainable
from occamgp.tiles.base import Wanted
from occamgp.tiles.compiled import PROFILES, CompiledTiles, condition_rows
from occamgp.tiles.loops import blocks, profiles, search
from occamgp.tiles.portable import TorchTiles

_NO_CAPS = np.empty(0)


def is_composed(kernel: Kernel) -> bool:
    """Whether it is made only of kernels known here; a subclass may compute something else."""
    if isinstance(kernel, Combination) and type(kernel) in (Sum, Product):
        return all(map(is_composed, kernel.children_in_order()))
    if type(kernel) is Columns:
        return is_composed(kernel.kernel)
    return type(kernel) in (*PROFILES, Periodic, Linear)


def _group_blocks(kind: int, caps: Vector, a: Vector, b: Vector, variance: float) -> Vector:
    out = np.empty((len(a), a.shape[1], b.shape[1]))
    blocks.group_blocks(kind, caps, np.ascontiguousarray(a), np.ascontiguousarray(b), variance, out)
    return out


def _pieces(array: Vector, count: int) -> Vector:
    """(count, G, A, columns / count), more quickly than by np.split."""
    return array.reshape(*array.shape[:2], count, -1).transpose(2, 0, 1, 3)


class _Part(ABC):
    """One kernel on some `columns`. Its methods see only its own `width` columns of the points.

    Attributes:
        metric, caps: How many of those, from the first, measure nearness; and as in the loops.
    """

    width: int
    metric = 0
    caps = _NO_CAPS

    def __init__(self, kernel: Any, columns: list[int], centre: Tensor) -> None:
        kernel._check_columns(len(columns))
        self.kernel, self.columns, self._centre = kernel, columns, centre[columns]

    @abstractmethod
    def points(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def block(self, a: Vector, b: Vector) -> Vector:
        """(G, A, B)."""

    @abstractmethod
    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        """By each logarithm, (G, A, columns or 1) of the rows' sums of weights * block."""


class _Stationary(_Part):
    def __init__(self, kernel: Stationary, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns, centre)
        self._tiles = tiles = CompiledTiles(kernel, self._centre)
        self.width = self.metric = len(columns)
        self.caps = tiles.caps

    def points(self, inputs: Tensor) -> Tensor:
        return self._tiles.points(inputs)

    def block(self, a: Vector, b: Vector) -> Vector:
        return _group_blocks(self._tiles.kind, self.caps, a, b, self._tiles.variance)

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        tiles, out = self._tiles, np.zeros((*a.shape[:2], self.width + 1))
        blocks.row_gradients(
            tiles.kind, self.caps, *map(np.ascontiguousarray, (a, b, weights)), out
        )
        out *= tiles.variance
        return {"lengthscale": out[..., np.argsort(tiles.order)], "variance": out[..., -1:]}


class _Periodic(_Part):
    """A squared exponential of points on circles: their cosines, their sines, then their angles."""

    def __init__(self, kernel: Periodic, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns, centre)
        self.metric, self.width = 2 * len(columns), 3 * len(columns)
        self._radius = np.full(len(columns), 0.5**0.5) / kernel.lengthscale
        self._speed, self._variance = torch.tensor(2 * math.pi / kernel.period), kernel.variance

    def points(self, inputs: Tensor) -> Tensor:
        angles, radius = (inputs - self._centre) * self._speed, torch.from_numpy(self._radius)
        return torch.cat([radius * angles.cos(), radius * angles.sin(), angles], dim=1)

    def block(self, a: Vector, b: Vector) -> Vector:
        circles = a[..., : self.metric], b[..., : self.metric]
        return _group_blocks(profiles.SQUARED_EXPONENTIAL, _NO_CAPS, *circles, self._variance)

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        # The cosine and sine of a difference split into products, so one matrix product serves.
        (cos, sin, angle), (cos_b, sin_b, angle_b) = _pieces(a, 3), _pieces(b, 3)
        right = [cos_b, sin_b, cos_b * angle_b, sin_b * angle_b, np.ones_like(cos_b)]
        sums = (weights * self.block(a, b)) @ np.concatenate(right, axis=-1)
        c, s, c_angle, s_angle, plain = _pieces(sums, 5)
        return {
            "period": 2 * (sin * (angle * c - c_angle) - cos * (angle * s - s_angle)),
            "lengthscale": 4 * (self._radius**2 * plain - cos * c - sin * s),
            "variance": plain[..., :1],
        }


class _Linear(_Part):
    def __init__(self, kernel: Linear, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns, centre)
        self.width = len(columns)

    def points(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.kernel._features(inputs)
        return features.detach()

    def block(self, a: Vector, b: Vector) -> Vector:
        return a * b.mT if self.width == 1 else a @ b.mT

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        return {"variance": a * (weights @ b)}


@dataclass(frozen=True)
class _Leaf:
    """`places` gives each trainable parameter's name, and where it lies in a flat gradient."""

    part: _Part
    span: slice
    places: dict[str, slice]


@dataclass(frozen=True)
class _Branch:
    join: np.ufunc
    children: "list[_Leaf | _Branch]"


def _leaves(node: _Leaf | _Branch) -> Iterator[_Leaf]:
    if isinstance(node, _Leaf):
        yield node
    else:
        for child in node.children:
            yield from _leaves(child)


def _block(node: _Leaf | _Branch, a: Vector, b: Vector) -> Vector:
    if isinstance(node, _Leaf):
        return node.part.block(a[..., node.span], b[..., node.span])
    found = (_block(child, a, b) for child in node.children)
    return reduce(lambda joined, block: node.join(joined, block, out=joined), found)


def _add_gradients(
    node: _Leaf | _Branch, a: Vector, b: Vector, weights: Vector, out: Vector
) -> None:
    if isinstance(node, _Leaf):
        found = node.part.gradients(a[..., node.span], b[..., node.span], weights)
        for name, place in node.places.items():
            shared = place.stop - place.start == 1
            out[..., place] += found[name].sum(axis=-1, keepdims=True) if shared else found[name]
        return
    factors = [_block(child, a, b) for child in node.children if node.join is np.multiply]
    for i, child in enumerate(node.children):
        _add_gradients(
            child, a, b, reduce(np.multiply, factors[:i] + factors[i + 1 :], weights), out
        )


class ComposedTiles(TorchTiles):
    name = "compiled CPU tiles, part by part"
    scores_per_row = True

    def __init__(self, kernel: Kernel, centre: Tensor) -> None:
        super().__init__(kernel, centre.device)
        ends = np.cumsum([0, *(each.numel() for each in trainable(kernel))]).tolist()
        self._places = {id(p): slice(*ends[i : i + 2]) for i, p in enumerate(trainable(kernel))}
        self._columns = self._width = len(centre)
        everything = list(range(len(centre)))
        terms = [self._grow(term, everything, centre) for term in terms_of(kernel)]
        self._root = _Branch(np.add, terms)
        self._leaves = list(_leaves(self._root))
        self.slowdown = 1.5 * len(self._leaves)

    def _grow(self, kernel: Kernel, columns: list[int], centre: Tensor) -> _Leaf | _Branch:
        if isinstance(kernel, Columns):
            return self._grow(kernel.kernel, kernel.select(torch.tensor(columns)).tolist(), centre)
        if isinstance(kernel, Combination):
            children = [self._grow(each, columns, centre) for each in kernel.children_in_order()]
            return _Branch(np.add if isinstance(kernel, Sum) else np.multiply, children)
        assert isinstance(kernel, Parametrised)
        kinds: dict[type, Any] = {Periodic: _Periodic, Linear: _Linear}
        part = kinds.get(type(kernel), _Stationary)(kernel, columns, centre)
        self._width += part.width
        learned = set(kernel._names) - set(kernel._fixed())
        places = {name: self._places[id(kernel._log(name))] for name in sorted(learned)}
        return _Leaf(part, slice(self._width - part.width, self._width), places)

    def points(self, inputs: Tensor) -> Tensor:
        own = (leaf.part.points(inputs[:, leaf.part.columns]) for leaf in self._leaves)
        return torch.cat([inputs, *own], dim=1)

    def diag(self, a: Tensor) -> Tensor:
        return super().diag(a[:, : self._columns])

    def diag_gradient(self, a: Tensor, weights: Tensor) -> Vector:
        return super().diag_gradient(a[:, : self._columns], weights)

    def _forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.from_numpy(_block(self._root, a.numpy()[None], b.numpy()[None])[0])

    def _row_gradients(self, a: Vector, b: Vector, weights: Vector) -> Vector:
        out = np.zeros((*a.shape[:2], self.parameter_count))
        _add_gradients(self._root, a, b, np.ascontiguousarray(weights), out)
        return out

    def _gradient(self, a: Tensor, b: Tensor, weights: Tensor) -> Vector:
        by_row = self._row_gradients(*(each.numpy()[None] for each in (a, b, weights)))
        return np.asarray(by_row[0].sum(axis=0))

    def product_derivatives(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Vector, Tensor | None]:
        def side(i: slice, j: slice) -> Tensor:
            a, b = x.numpy()[None, i], x.numpy()[None, j]
            weights = np.tile(v.numpy()[j], (*a.shape[:2], 1))
            return torch.from_numpy(self._row_gradients(a, b, weights)[0])

        def work(i: slice, j: slice) -> tuple[Tensor, Tensor | None]:
            return side(i, j), None if i == j else side(j, i)

        products = self._symmetric(x, work, self.parameter_count)
        return u.numpy() @ products.numpy(), products

    def _blocks_per_job(self, size: int, dims: int) -> int:
        return 8 * max(1, 2**14 // (size * size))

    def _condition(
        self,
        points: Tensor,
        noise: Tensor,
        y: Tensor,
        index: Tensor,
        wanted: Wanted,
        noise_slopes: Tensor | None,
        out: Tensor,
        residuals: Tensor,
    ) -> Vector:
        named = index.numpy()
        groups = points.numpy()[np.where(named >= 0, named, named[:, -1:])]
        given = _block(self._root, groups, groups)
        scale = float(given[:, -1, -1].max() + noise[0])
        arguments = points[:, :0], noise, y, index, wanted, noise_slopes, out, residuals
        _, by_noise, partners = condition_rows(0, _NO_CAPS, scale, given, *arguments)
        if wanted is None:
            return np.empty((0, self.parameter_count + 1))
        weights = np.multiply(out.numpy()[:, :, None], partners[:, None, :], out=given)
        return np.hstack([self._row_gradients(groups, groups, weights).sum(axis=1), by_noise])

    def _nearest(self, queries: Tensor, points: Tensor, limits: Tensor, count: int) -> Tensor:
        """The terms take turns to pick: a season wants rows in phase, a rough term the nearest."""
        picks = [
            _nearest_first(leaves, queries.numpy(), points.numpy(), limits.numpy(), count)
            for term in self._root.children
            if count and (leaves := [leaf for leaf in _leaves(term) if leaf.part.metric])
        ]
        if not picks:
            return super()._nearest(queries, points, limits, count)
        turns = torch.from_numpy(np.stack(picks, axis=-1)).flatten(1)
        names, order = turns.sort(dim=1, stable=True)
        names[:, 1:].masked_fill_(names[:, 1:] == names[:, :-1], -1)
        turns = turns.scatter(1, order, names)
        return turns.gather(1, (turns < 0).argsort(dim=1, stable=True)[:, :count])


def _nearest_first(
    leaves: list[_Leaf], queries: Vector, points: Vector, limits: Any, count: int
) -> Any:
    """(Q, count) as `search.nearest`, in the metric of these parts together, and in order."""
    numeric: list[int] = []
    categorical: list[int] = []
    for leaf in leaves:
        end, codes = leaf.span.start + leaf.part.metric, len(leaf.part.caps)
        numeric += range(leaf.span.start, end - codes)
        categorical += range(end - codes, end)
    caps = np.concatenate([leaf.part.caps for leaf in leaves])
    queries, points = (x.take(numeric + categorical, axis=1) for x in (queries, points))
    found = np.empty((len(queries), count), dtype=np.int32)
    search.nearest(caps, queries, points, np.ascontiguousarray(limits), found)
    squares = (points[found] - queries[:, None]) ** 2
    distances = np.minimum(squares, np.append(np.full(len(numeric), np.inf), caps)).sum(axis=-1)
    return np.take_along_axis(found, distances.argsort(axis=1, kind="stable"), axis=1)
