"""A sum of kernels of time as one linear system, along the rows in their order of time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occamgp.algebra.states import NEVER, TIMED, Block, Entries, Static, Step
from occamgp.kernels import Intercepts, Linear, Stationary
from occamgp.kernels.base import Kernel, Sum, parts_of, terms_of
from occamgp.kernels.geometry import Geometry
from occamgp.kernels.parametrised import Parametrised
from occamgp.numerics.simd import LANES
from occamgp.parameters import Vector, flatten, modules_of, places_of, trainable

_KEPT = 2**22  # features, which are then made only once


class Term(NamedTuple):
    """A kernel of time, a linear one or none, times `intercepts` of the columns `groups`."""

    kernel: Any
    columns: list[int]
    intercepts: list[Intercepts]
    groups: set[int]


def _term(kernel: Kernel, inputs: int) -> Term | None:
    parts = list(parts_of(kernel, list(range(inputs))))
    intercepts = [(part, columns) for part, columns in parts if type(part) is Intercepts]
    others = [each for each in parts if type(each[0]) is not Intercepts]
    (own, columns), more = others[0] if others else (None, []), others[1:]
    timed = type(own) in TIMED and len(columns) == 1
    if isinstance(own, Stationary) and own.geometry != Geometry():
        return None
    if more or not (timed or own is None or type(own) is Linear):
        return None
    if any(isinstance(each, Sum) for each in modules_of(kernel)):
        return None
    groups = {column for _, seen in intercepts for column in seen}
    return Term(own, columns, [part for part, _ in intercepts], groups)


def terms_in_time(kernel: Kernel, inputs: int) -> list[Term]:
    """Empty unless each term has states, and those that change all do so along one input."""
    found = [_term(each, inputs) for each in terms_of(kernel)]
    terms = [each for each in found if each is not None]
    times = {each.columns[0] for each in terms if type(each.kernel) in TIMED}
    return terms if len(terms) == len(found) and len(times) == 1 else []


def _levels(inputs: Vector, columns: set[int]) -> NDArray[np.intp]:
    """(N,) the number of each row's combination of values in these columns."""
    found = np.zeros(len(inputs), np.intp)
    for column in sorted(columns):
        own = np.unique(inputs[:, column], return_inverse=True)[1]
        found = np.unique(found * (own.max() + 1) + own, return_inverse=True)[1]
    return found


@dataclass(frozen=True)
class _Copies:
    """A block, `count` times over: each row sees the copy at its own `levels` (N,)."""

    block: Block
    intercepts: list[Intercepts]
    levels: NDArray[np.intp]
    count: int

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """Of each part of the block's `Step`."""
        return self.block.size, len(self.block.links), len(self.block.pairs)


class Stretch(NamedTuple):
    """Rows in their order of time. Each steps from `before` to `after` at its place in `kinds`."""

    rows: NDArray[np.intp]
    kinds: NDArray[np.intp]
    before: Vector
    after: Vector


class System:
    """Of a kernel at inputs (N, D), for any settings (B, P) whose first entries are the kernel's.

    Groups that every term keeps apart are separate series, which follow each other in `order`.
    """

    def __init__(self, kernel: Kernel, inputs: Vector) -> None:
        terms, self._inputs = terms_in_time(kernel, inputs.shape[1]), inputs
        self._places, self.theta = places_of(own := trainable(kernel)), flatten(own)
        self.parameter_count, apart = (
            len(self.theta),
            set.intersection(*(each.groups for each in terms)),
        )
        entries: tuple[Entries, Entries] = [], []
        self._copies, self.size = [], 0
        for part, columns, intercepts, groups in terms:
            block = TIMED.get(type(part), partial(Static, inputs=inputs))(part, columns)
            levels = _levels(inputs, groups - apart)
            self._copies.append(copies := _Copies(block, intercepts, levels, int(levels.max()) + 1))
            for _ in range(copies.count):
                for found, more in zip(entries, (block.links, block.pairs), strict=True):
                    found += [(i + self.size, j + self.size) for i, j in more]
                self.size += block.size
        self.width = self.size + -self.size % LANES
        self.links, self.pairs = (np.array(each, np.intp).reshape(-1, 2) for each in entries)
        blocks = [each.block for each in self._copies]
        self.times = inputs[:, next(each.columns[0] for each in blocks if each.is_timed)].clip(
            -1e50, 1e50
        )
        self.learns_features = any(each.learns_features for each in blocks)
        self._origin, self._series = max(each.origin for each in blocks), _levels(inputs, apart)
        self.order = np.lexsort([self.times, self._series]) if apart else np.argsort(self.times)
        self._stretches: dict[int, list[Stretch]] = {}
        self._features: dict[int, Vector] = {}

    def __len__(self) -> int:
        return len(self._inputs)

    def stretches(self, rows: int) -> list[Stretch]:
        """Of so many rows each."""
        if (rows := min(rows, len(self))) not in self._stretches:
            self._stretches[rows] = list(self._cut(rows))
        return self._stretches[rows]

    def _cut(self, rows: int) -> Iterator[Stretch]:
        times, series = self.times[self.order], self._series[self.order]
        earlier = np.append(NEVER, np.where(np.diff(series) == 0, times[:-1], NEVER))
        for start in range(0, len(self), rows):
            before, after = earlier[start : start + rows], times[start : start + rows]
            own = np.arange(len(after))
            keys = np.where(before > max(NEVER, self._origin), after - before, -1.0 - own)
            first, kinds = own, own
            if len(np.unique(keys[:1024])) < 800:  # else there is little to share
                _, first, kinds = np.unique(keys, return_index=True, return_inverse=True)
            yield Stretch(self.order[start : start + rows], kinds, before[first], after[first])

    def _values(self, thetas: Any, kernel: Parametrised | None, name: str) -> Any:
        if kernel is None:
            return np.ones((len(thetas), 1))
        if (place := self._places.get(id(kernel.log_of(name)))) is not None:
            return np.exp(thetas[:, place])
        return kernel.value_of(name).reshape(1, -1).repeat(len(thetas), axis=0)

    def step(self, stretch: Stretch, thetas: Any) -> Step:
        shape, ends = (len(thetas), len(stretch.after)), np.zeros(3, int)
        found = Step(
            *(
                np.zeros((*shape, size), thetas.dtype)
                for size in (self.width, len(self.links), len(self.pairs))
            )
        )
        for each in self._copies:
            values = partial(self._values, thetas, each.block.kernel)
            own = each.block.step(stretch.before, stretch.after, values)
            for factor in each.intercepts:
                own = own._replace(
                    shocks=own.shocks * self._values(thetas, factor, "variance")[..., None]
                )
            for i, size in enumerate(each.sizes):
                if size:
                    span = found[i][..., ends[i] : ends[i] + size * each.count]
                    span.reshape(*shape, each.count, size)[:] = own[i][..., None, :]
                    ends[i] += size * each.count
        return found

    def _spans(self) -> Iterator[tuple[_Copies, slice]]:
        start = 0
        for each in self._copies:
            yield each, slice(start, start := start + each.count * each.block.size)

    def features(self, stretch: Stretch, thetas: Vector) -> Vector:
        """(1 or B, n, S)."""
        if (kept := self._features.get(id(stretch))) is not None:
            return kept
        inputs = self._inputs[stretch.rows]
        found = np.zeros((len(thetas) if self.learns_features else 1, len(inputs), self.width))
        for each, span in self._spans():
            block = each.block
            own = block.features(
                inputs[:, block.columns], partial(self._values, thetas, block.kernel)
            )
            if each.count > 1:
                seen = each.levels[stretch.rows, None] == np.arange(each.count)
                own = (own[:, :, None] * seen[..., None]).reshape(*own.shape[:2], -1)
            found[..., span] = own
        if not self.learns_features and len(self) * self.size <= _KEPT:
            self._features[id(stretch)] = found
        return found

    def by_periods(
        self, stretch: Stretch, thetas: Vector, features: Vector, by_features: Vector
    ) -> Vector:
        """(P,) the gradient that passes through the features (n, S), at one setting (1, P)."""
        found = np.zeros(self.parameter_count)
        for each, span in self._spans():
            if (block := each.block).learns_features:
                shape, season = (len(features), each.count, 2, -1), block.kernel
                own, by_own = (x[:, span].reshape(shape) for x in (features, by_features))
                turned = (by_own[:, :, 0] * own[:, :, 1] - by_own[:, :, 1] * own[:, :, 0]).sum(
                    axis=1
                )
                shown = (
                    season.shown(self.times[stretch.rows])[0]
                    / self._values(thetas, season, "period")[0]
                )
                found[self._places[id(season.log_of("period"))]] += (
                    2 * np.pi * shown @ turned @ season.orders
                )
        return found
