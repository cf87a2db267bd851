"""The built-in kernels as parts of a sum or product, on arrays (G, A, width) of G groups."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.kernels import Effects, Linear, Periodic, Stationary, Trees
from occamgp.kernels.loadings import Loadings
from occamgp.kernels.ranked import CATEGORY_STEP
from occamgp.parameters import Vector
from occamgp.tiles.compiled import PROFILES, CompiledTiles
from occamgp.tiles.loops import blocks, profiles, ranks, single

NO_CAPS = np.empty(0)


class Part(ABC):
    """One kernel on some input `columns`. Its methods see only its own `width` columns of a point.

    Attributes:
        metric, caps: How many of those, from the first, measure nearness; and as in the loops.
        tiles: Its own, if it has any that are quicker than its blocks.
        is_linear: Whether a block is the inner products of the points.
    """

    width: int
    metric = 0
    caps = NO_CAPS
    tiles: CompiledTiles | None = None
    is_linear = False
    separates = False  # whether it is zero between rows that differ in its columns

    def __init__(self, kernel: Any, columns: list[int]) -> None:
        kernel.check_columns(len(columns))
        self.columns = np.array(columns)

    @abstractmethod
    def scaled(self, inputs: Vector) -> Vector:
        """(N, width) from its input columns."""

    @abstractmethod
    def block(self, a: Vector, b: Vector) -> Vector:
        """(G, A, B)."""

    @abstractmethod
    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        """By each logarithm, (G, A, columns or 1) of the rows' sums of weights * block."""

    def row(self, point: Vector, laid_out: Vector) -> Vector:
        """One point's covariances with those of `single.lay_out`, which has their metric."""
        points = laid_out.transpose(0, 2, 1).reshape(1, -1, laid_out.shape[1])
        return self.block(points, point[None, None]).ravel()

    def prior(self, point: Vector) -> Vector:
        """(1,) its variance."""
        return self.block(point[None, None], point[None, None]).ravel()

    def reach(self, points: Tensor) -> Tensor:
        """As `Tiles.reach`."""
        return points.new_zeros(len(points))


class _Radial(Part):
    """A profile of the distance in the first `metric` columns."""

    _kind: int
    _variance: float

    def block(self, a: Vector, b: Vector) -> Vector:
        out = np.empty((len(a), a.shape[1], b.shape[1]))
        a, b = (np.ascontiguousarray(side[..., : self.metric]) for side in (a, b))
        blocks.group_blocks(self._kind, self.caps, a, b, self._variance, out)
        return out

    def row(self, point: Vector, laid_out: Vector) -> Vector:
        found: Vector = single.row(self._kind, self.caps, point, laid_out, self._variance)[0]
        return found

    def prior(self, point: Vector) -> Vector:
        return np.array([self._variance])


class _Stationary(_Radial):
    tiles: CompiledTiles

    def __init__(self, kernel: Stationary, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self.tiles = tiles = CompiledTiles(kernel, centre[columns])
        self.width = self.metric = tiles.width
        self._kind, self._variance, self.caps = tiles.kind, tiles.variance, tiles.caps

    def scaled(self, inputs: Vector) -> Vector:
        return self.tiles.scaled(inputs)

    def reach(self, points: Tensor) -> Tensor:
        return self.tiles.reach(points)

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        out = np.zeros((*a.shape[:2], self.width + 1))
        blocks.row_gradients(
            self._kind, self.caps, *map(np.ascontiguousarray, (a, b, weights)), out
        )
        return self.tiles.by_name(self._variance * out)


def _pieces(array: Vector, count: int) -> Vector:
    """(count, G, A, columns / count), more quickly than by np.split."""
    return array.reshape(*array.shape[:2], count, -1).transpose(2, 0, 1, 3)


class _Periodic(_Radial):
    """A squared exponential of points on circles: their cosines, their sines, then their angles."""

    _kind = profiles.SQUARED_EXPONENTIAL

    def __init__(self, kernel: Periodic, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self.metric, self.width = 2 * len(columns), 3 * len(columns)
        self._radius = np.full(len(columns), 0.5**0.5) / kernel.lengthscale
        self._speed, self._variance = 2 * math.pi / kernel.period, kernel.variance
        self._centre: Vector = centre[columns].numpy()

    def scaled(self, inputs: Vector) -> Vector:
        angles, radius = (inputs - self._centre) * self._speed, self._radius
        return np.concatenate([radius * np.cos(angles), radius * np.sin(angles), angles], axis=1)

    def reach(self, points: Tensor) -> Tensor:
        radius = points.new_tensor(self._radius)
        return ((1 + points[:, self.metric :].abs()) * radius.clamp(min=1)).amax(dim=1)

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


class _Linear(Part):
    is_linear = True

    def __init__(self, kernel: Linear, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self._kernel, self._halves = kernel, 1 if kernel.limits is None else 2
        self.width = self._halves * len(columns)

    @torch.no_grad()
    def scaled(self, inputs: Vector) -> Vector:
        return self._kernel.features(torch.from_numpy(inputs)).numpy()

    def block(self, a: Vector, b: Vector) -> Vector:
        return a * b.mT if self.width == 1 else a @ b.mT

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        return {"variance": _pieces(a * (weights @ b), self._halves).sum(axis=0)}

    def row(self, point: Vector, laid_out: Vector) -> Vector:
        return (point @ laid_out).ravel()

    def prior(self, point: Vector) -> Vector:
        return np.array([point @ point])


class _Loadings(Part):
    """A point holds its target's weight, and then that target's number."""

    width = 2

    def __init__(self, kernel: Loadings, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self._scales = kernel.scales.numpy()
        self._weights = kernel.value_of("loading") * self._scales

    def scaled(self, inputs: Vector) -> Vector:
        return np.hstack([self._weights[inputs.astype(np.intp)], inputs])

    def block(self, a: Vector, b: Vector) -> Vector:
        return a[..., :1] * b[..., :1].mT

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        of_a, of_b = (self._scales * (x[..., 1:] == np.arange(len(self._scales))) for x in (a, b))
        return {"loading": of_a * (weights @ b[..., :1]) + a[..., :1] * (weights @ of_b)}


class _Ranked(Part):
    """A point holds each input's weight times its rank, and the categories last."""

    def __init__(self, kernel: Trees | Effects, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self._kernel, self.width, self._decays = kernel, len(columns), isinstance(kernel, Trees)
        is_category, ones = kernel.is_category.numpy() > 0, np.ones(len(columns))
        self._order = np.argsort(is_category, kind="stable")
        if isinstance(kernel, Trees):
            self._weights, self._variance = ones / kernel.lengthscale, kernel.variance
            self.metric = self.width
        else:
            self._weights = ones * kernel.variance
            self._variance = float(self._weights.sum())
        self._steps = CATEGORY_STEP * self._weights[is_category]
        self.caps = self._steps**2

    def scaled(self, inputs: Vector) -> Vector:
        found: Vector = self._kernel.ranks(torch.from_numpy(inputs)).numpy() * self._weights
        return np.take(found, self._order, axis=1)

    def block(self, a: Vector, b: Vector) -> Vector:
        out = np.empty((len(a), a.shape[1], b.shape[1]))
        a, b = map(np.ascontiguousarray, (a, b))
        ranks.group_blocks(self._decays, self._steps, a, b, self._variance, out)
        return out

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        out = np.zeros((*a.shape[:2], self.width + 1))
        given = map(np.ascontiguousarray, (a, b, weights))
        ranks.row_gradients(self._decays, self._steps, *given, out)
        steps, summed = out[..., np.argsort(self._order)], out[..., -1:]
        if self._decays:
            return {"lengthscale": self._variance * steps, "variance": self._variance * summed}
        return {"variance": summed * self._weights - steps}

    def prior(self, point: Vector) -> Vector:
        return np.array([self._variance])

    def reach(self, points: Tensor) -> Tensor:
        numbers = points[:, : self.width - len(self._steps)].abs().sum(dim=1)
        return numbers * self._decays


BY_TYPE: dict[type, Callable[[Any, list[int], Tensor], Part]] = {
    **dict.fromkeys(PROFILES, _Stationary),
    Periodic: _Periodic,
    Linear: _Linear,
    Loadings: _Loadings,
    Trees: _Ranked,
    Effects: _Ranked,
}
