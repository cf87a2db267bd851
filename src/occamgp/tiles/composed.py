"""Tiles for sums and products of the built-in kernels on the CPU, from their parts' blocks.

A point holds the inputs as they are, followed by each part's own scaled or embedded columns.
Arrays have a leading axis of groups, so that tiles and neighbours' blocks share the code.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.kernels import Kernel
from occamgp.kernels.base import Columns, Combination, Product, Sum, terms_of
from occamgp.kernels.parametrised import Parametrised
from occamgp.parameters import Vector, places_of, trainable
from occamgp.runtime.threads import chunks, run
from occamgp.tiles import parts, temporal_parts
from occamgp.tiles.base import Find, Products, Tiles, Wanted
from occamgp.tiles.compiled import CompiledTiles, Packed, condition_rows
from occamgp.tiles.finders import Finder
from occamgp.tiles.loops import single
from occamgp.tiles.multipole import MOST_INPUTS
from occamgp.tiles.portable import TorchTiles

_PARTS = parts.BY_TYPE | temporal_parts.BY_TYPE
_GROUP_TILE = 128


def is_composed(kernel: Kernel) -> bool:
    """Whether it is made only of kernels known here; a subclass may compute something else."""
    if isinstance(kernel, Combination) and type(kernel) in (Sum, Product):
        return all(map(is_composed, kernel.children_in_order()))
    if type(kernel) is Columns:
        return is_composed(kernel.kernel)
    return type(kernel) in _PARTS


@dataclass(frozen=True)
class _Leaf:
    """`places` gives each trainable parameter's name, and where it lies in a flat gradient."""

    part: parts.Part
    span: slice
    places: dict[str, slice]

    def add(self, gradients: dict[str, Vector], out: Vector) -> None:
        for name, place in self.places.items():
            found, shared = gradients[name], place.stop - place.start == 1
            out[..., place] += found.sum(axis=-1, keepdims=True) if shared else found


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


def _joined(node: _Leaf | _Branch, of_leaf: Callable[[_Leaf], Vector]) -> Vector:
    if isinstance(node, _Leaf):
        return of_leaf(node)
    found = (_joined(child, of_leaf) for child in node.children)
    return reduce(lambda joined, block: node.join(joined, block, out=joined), found)


def _block(node: _Leaf | _Branch, a: Vector, b: Vector) -> Vector:
    return _joined(node, lambda leaf: leaf.part.block(a[..., leaf.span], b[..., leaf.span]))


def _add_gradients(
    node: _Leaf | _Branch, a: Vector, b: Vector, weights: Vector, out: Vector
) -> None:
    if isinstance(node, _Leaf):
        node.add(node.part.gradients(a[..., node.span], b[..., node.span], weights), out)
        return
    factors = [_block(child, a, b) for child in node.children if node.join is np.multiply]
    for i, child in enumerate(node.children):
        _add_gradients(
            child, a, b, reduce(np.multiply, factors[:i] + factors[i + 1 :], weights), out
        )


def _is_plain(term: _Leaf | _Branch) -> bool:
    return isinstance(term, _Leaf) and bool(term.part.tiles or term.part.is_linear)


def _groups_of(term: _Leaf | _Branch) -> Any:
    """The inputs in which two rows must be equal for this term to relate them; None if none."""
    if isinstance(term, _Leaf):
        return term.part.columns if term.part.separates else None
    factors = map(_groups_of, term.children if term.join is np.multiply else [])
    return next((each for each in factors if each is not None), None)


def _through_features(features: Tensor, right: Tensor) -> Tensor:
    return features @ (features.T @ right)


class ComposedTiles(TorchTiles):
    name = "compiled CPU tiles, part by part"
    scores_per_row = True

    def __init__(self, kernel: Kernel, centre: Tensor) -> None:
        super().__init__(kernel, centre.device)
        self._places = places_of(trainable(kernel))
        self._columns = self._width = len(centre)
        everything = list(range(len(centre)))
        terms = [self._grow(term, everything, centre) for term in terms_of(kernel)]
        self._root = _Branch(np.add, terms)
        self._leaves = list(_leaves(self._root))
        # An entry costs as much as ten inputs do, in each part.
        self.slowdown = 1.5 * sum(10 + x.part.width for x in self._leaves) / (10 + self._width)
        self.has_trees = bool(self._metrics())
        # A sum of plain and linear terms is multiplied one term at a time, each in its own way.
        plain = [x for x in terms if isinstance(x, _Leaf) and _is_plain(x)]
        self.plain: list[tuple[slice, CompiledTiles | None]]
        self.plain = [(x.span, x.part.tiles) for x in plain] * (len(plain) == len(terms))
        # Plain terms with equally many columns also share one pass over neighbours' blocks.
        shapes = {tiles and (tiles.width, tiles.caps.size) for _, tiles in self.plain}
        self._alike = [tiles for _, tiles in self.plain if tiles and len(shapes) == 1]

    def _grow(self, kernel: Kernel, columns: list[int], centre: Tensor) -> _Leaf | _Branch:
        if isinstance(kernel, Columns):
            return self._grow(kernel.kernel, kernel.select(torch.tensor(columns)).tolist(), centre)
        if isinstance(kernel, Combination):
            children = [self._grow(each, columns, centre) for each in kernel.children_in_order()]
            return _Branch(np.add if isinstance(kernel, Sum) else np.multiply, children)
        assert isinstance(kernel, Parametrised)
        part = _PARTS[type(kernel)](kernel, columns, centre)
        self._width += part.width
        learned = set(kernel.value_names) - set(kernel.fixed_names())
        places = {name: self._places[id(kernel.log_of(name))] for name in sorted(learned)}
        return _Leaf(part, slice(self._width - part.width, self._width), places)

    def points(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.scaled(inputs.numpy()))

    def unscaled(self, points: Tensor) -> Tensor:
        return points[:, : self._columns]

    def scaled(self, inputs: Vector) -> Vector:
        """`points`, for arrays."""
        own = (leaf.part.scaled(inputs.take(leaf.part.columns, axis=1)) for leaf in self._leaves)
        return np.ascontiguousarray(np.concatenate([inputs, *own], axis=1))

    def packed(self, inputs: Vector) -> Packed:
        points = self.scaled(inputs)
        circles = (points[:, leaf.span][:, : leaf.part.metric or None] for leaf in self._leaves)
        return Packed(points, list(map(single.lay_out, circles)))

    def row(self, point: Vector, rows: Packed) -> tuple[Vector, None]:
        """(N,) the covariances of one point (1, D) with the rows."""
        laid_out = iter(rows.laid_out)  # in the order in which the leaves are visited
        found = _joined(self._root, lambda leaf: leaf.part.row(point[0, leaf.span], next(laid_out)))
        return found[: len(rows.points)], None

    def prior_variance(self, point: Vector) -> float:
        return float(_joined(self._root, lambda leaf: leaf.part.prior(point[0, leaf.span]))[0])

    def reach(self, points: Tensor) -> Tensor:
        each = (leaf.part.reach(points[:, leaf.span]) for leaf in self._leaves)
        return sum(each, points.new_zeros(len(points)))

    def diag(self, a: Tensor) -> Tensor:
        return super().diag(a[:, : self._columns])

    def diag_gradient(self, a: Tensor, weights: Tensor) -> Vector:
        return super().diag_gradient(a[:, : self._columns], weights)

    def _forward(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.from_numpy(_block(self._root, a.numpy()[None], b.numpy()[None])[0])

    def in_float32(self) -> Tiles | None:
        other = copy.copy(self)
        other.plain = [(span, tiles and tiles.in_float32()) for span, tiles in self.plain]
        return other if self.plain else None

    def cross_product(self, a: Tensor, b: Tensor, right: Tensor) -> Tensor:
        if not self.plain:
            return super().cross_product(a, b, right)
        shares = (
            a[:, span] @ (b[:, span].T @ right)
            if tiles is None
            else tiles.cross_product(a[:, span].contiguous(), b[:, span].contiguous(), right)
            for span, tiles in self.plain
        )
        return reduce(torch.add, shares)

    def _within_groups(self, term: _Leaf | _Branch, x: Tensor, columns: Any) -> Products:
        """A term that is zero between groups needs only the tiles along its diagonal."""
        _, group = np.unique(x.numpy()[:, columns], axis=0, return_inverse=True)
        order = np.argsort(group, kind="stable")
        points, group, spans = x.numpy()[None, order], group[order], chunks(len(x), _GROUP_TILE)
        first = group.searchsorted(group[[i.start for i in spans]]) // _GROUP_TILE
        last = (group.searchsorted(group[[i.stop - 1 for i in spans]], "right") - 1) // _GROUP_TILE
        jobs = [
            (i, j) for i, a, b in zip(spans, first, last, strict=True) for j in spans[a : b + 1]
        ]

        def multiply(right: Tensor) -> Tensor:
            def work(job: tuple[slice, slice]) -> Any:
                return _block(term, points[:, job[0]], points[:, job[1]])[0] @ given[job[1]]

            given, out = right.numpy()[order], np.zeros(right.shape)
            for (rows, _), share in zip(jobs, run(work, jobs), strict=True):
                out[order[rows]] += share
            return torch.from_numpy(out)

        return Products(multiply, 2 * len(jobs) / len(spans) ** 2)

    def _of_term(self, term: _Leaf | _Branch, x: Tensor, error: float, slack: float) -> Products:
        if (columns := _groups_of(term)) is not None:
            return self._within_groups(term, x, columns)
        assert isinstance(term, _Leaf)
        own, tiles = x[:, term.span].contiguous(), term.part.tiles
        if tiles is None:
            return Products(partial(_through_features, own), 0.0)
        found = tiles.products(own, error, slack)
        return replace(
            found, share=found.share * (10 + tiles.width) / (10 + self._width) / self.slowdown
        )

    def products(self, x: Tensor, error: float, slack: float = 1.0) -> Products:
        each = self._root.children
        grouped = all(_is_plain(term) or _groups_of(term) is not None for term in each)
        if not (self.plain or (grouped and len(x) > 8 * _GROUP_TILE)):
            return super().products(x, error)
        terms = [self._of_term(term, x, error / len(each), slack) for term in each]
        return Products(
            lambda right: reduce(torch.add, (term.multiply(right) for term in terms)),
            sum(term.share for term in terms),
            all(term.is_exact for term in terms),
        )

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
        return 8 * max(1, 2 ** (17 if self._alike else 14) // (size * size))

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
        if self._alike:
            own = points, noise, y, index, wanted, noise_slopes, out, residuals
            scores, by_noise, _ = condition_rows(self._alike, None, *own)
            by_kernel, each = np.zeros((len(scores), self.parameter_count)), len(self._alike)
            for leaf, tiles, share in zip(
                self._leaves, self._alike, np.split(scores, each, axis=1), strict=True
            ):
                leaf.add(tiles.by_name(share), by_kernel)
            return np.hstack([by_kernel, by_noise])
        named = index.numpy()
        groups = points.numpy()[np.where(named >= 0, named, named[:, -1:])]
        given = _block(self._root, groups, groups)
        arguments = points, noise, y, index, wanted, noise_slopes, out, residuals
        _, by_noise, partners = condition_rows([], given, *arguments)
        if wanted is None:
            return np.empty((0, self.parameter_count + 1))
        weights = np.multiply(out.numpy()[:, :, None], partners[:, None, :], out=given)
        return np.hstack([self._row_gradients(groups, groups, weights).sum(axis=1), by_noise])

    def _metrics(self) -> list[list[_Leaf]]:
        """For each term that has any, its parts that have a distance."""
        found = ([x for x in _leaves(term) if x.part.metric] for term in self._root.children)
        return [leaves for leaves in found if leaves]

    def finder(self, points: Tensor) -> Find:
        """The terms take turns to pick: a season wants rows in phase, a rough term the nearest."""
        seen = {leaf.part.columns.tobytes() for leaf in self._leaves}
        if self._alike and len(seen) == 1 and self._columns < MOST_INPUTS:  # the scales of a field
            extents = [points[:4096, leaf.span].numpy().var(axis=0).sum() for leaf in self._leaves]
            span = self._leaves[shortest := int(np.argmax(extents))].span
            own = self._alike[shortest].finder(points[:, span])
            return lambda queries, limits, count: own(queries[:, span], limits, count)
        if not (terms := [_TermFinder(leaves, points.numpy()) for leaves in self._metrics()]):
            return super().finder(points)

        def find(queries: Tensor, limits: Tensor, count: int) -> Tensor:
            picks = [term(queries.numpy(), limits.numpy(), count) for term in terms]
            turns = torch.from_numpy(np.stack(picks, axis=-1)).flatten(1)
            names, order = turns.sort(dim=1, stable=True)
            names[:, 1:].masked_fill_(names[:, 1:] == names[:, :-1], -1)
            turns = turns.scatter(1, order, names)
            return turns.gather(1, (turns < 0).argsort(dim=1, stable=True)[:, :count])

        return find


class _TermFinder:
    """As `Finder`, in the metric of these parts together, and with the nearest first."""

    def __init__(self, leaves: list[_Leaf], points: Vector) -> None:
        numeric: list[int] = []
        categorical: list[int] = []
        for leaf in leaves:
            end, codes = leaf.span.start + leaf.part.metric, len(leaf.part.caps)
            numeric += range(leaf.span.start, end - codes)
            categorical += range(end - codes, end)
        caps, self._columns = np.concatenate([x.part.caps for x in leaves]), numeric + categorical
        self._points = points.take(self._columns, axis=1)
        self._find, self._caps = (
            Finder(self._points, caps),
            np.append([np.inf] * len(numeric), caps),
        )

    def __call__(self, queries: Vector, limits: Any, count: int) -> Any:
        queries = queries.take(self._columns, axis=1)
        found = self._find(queries, limits, count)

        def sort(rows: slice) -> None:
            squares = (self._points[found[rows]] - queries[rows, None]) ** 2
            order = np.minimum(squares, self._caps).sum(axis=-1).argsort(axis=1, kind="stable")
            found[rows] = np.take_along_axis(found[rows], order, axis=1)

        for _ in run(sort, chunks(len(found), 128)):
            pass
        return found
