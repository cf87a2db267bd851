"""The kernels of time and of groups as parts of a sum or product, as in `occamgp.tiles.parts`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from occamgp.kernels import DampedSlope, Intercepts, RandomWalk, Season
from occamgp.parameters import Vector
from occamgp.tiles.loops import blocks, profiles
from occamgp.tiles.parts import NO_CAPS, Part

_APART = 1e6  # between two groups' points, so that a row's neighbours are of its own group


def _row_sums(weights: Vector, values: Vector) -> Vector:
    found: Vector = np.einsum("gab,gab->ga", weights, values)
    return found[..., None]


def _fading(a: Vector, b: Vector, variance: float) -> Vector:
    """variance * exp(-|a - b|), for points (G, A, 1) and (G, B, 1)."""
    out = np.empty((len(a), a.shape[1], b.shape[1]))
    a, b = map(np.ascontiguousarray, (a, b))
    blocks.group_blocks(profiles.MATERN12, NO_CAPS, a, b, variance, out)
    return out


def _by_fading(a: Vector, b: Vector, weights: Vector) -> Vector:
    """(G, A, 2) the rows' sums of weights * exp(-|a - b|), with a factor of |a - b| and without."""
    out = np.zeros((*a.shape[:2], 2))
    blocks.row_gradients(
        profiles.MATERN12, NO_CAPS, *map(np.ascontiguousarray, (a, b, weights)), out
    )
    return out


class _Accumulated(Part):
    """A point is the time since the origin: for a slope, in lengthscales."""

    width = metric = 1

    def __init__(
        self, kernel: RandomWalk | DampedSlope, columns: list[int], centre: Tensor
    ) -> None:
        super().__init__(kernel, columns)
        self._origin, self._damped = float(kernel.origin), isinstance(kernel, DampedSlope)
        self._unit = kernel.lengthscale if isinstance(kernel, DampedSlope) else 1.0
        self._variance = kernel.variance * self._unit**2

    def scaled(self, inputs: Vector) -> Vector:
        return np.maximum(inputs - self._origin, 0) / self._unit

    def block(self, a: Vector, b: Vector) -> Vector:
        if not self._damped:
            return np.minimum(self._variance * a, self._variance * b.mT)
        found = np.minimum(2 * self._variance * a, 2 * self._variance * b.mT)
        found -= _fading(a, b, self._variance)
        found += self._variance * np.exp(-a)
        found += self._variance * np.expm1(-b.mT)
        return found

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        earlier = self._variance * _row_sums(weights, np.minimum(a, b.mT))
        if not self._damped:
            return {"variance": earlier}
        sums = self._variance * (
            weights @ np.concatenate([np.expm1(-b), b * np.exp(-b), np.ones_like(b)], axis=-1)
        )
        fading, own = self._variance * _by_fading(a, b, weights), sums[..., 2:] * np.exp(-a)
        whole = 2 * earlier - fading[..., 1:] + own + sums[..., :1]
        by_length = 2 * (whole - earlier) - fading[..., :1] + a * own + sums[..., 1:2]
        return {"variance": whole, "lengthscale": by_length}

    def reach(self, points: Tensor) -> Tensor:
        """A slope's covariance is a small difference of large terms, early in its lengthscale."""
        return points[:, 0].clamp(min=1e-8) ** -2 * self._damped


class _Seasonal(Part):
    """A point has its weighted cosines and sines, its time in lengthscales, and its angle."""

    def __init__(self, kernel: Season, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self._kernel, self._orders, self._centre = kernel, kernel.orders, float(centre[columns[0]])
        self._weights, self._variance = (
            kernel.weights(np.array([kernel.smoothness])),
            kernel.variance,
        )
        self.metric, self.width = 2 * len(self._orders) + 1, 2 * len(self._orders) + 2

    def scaled(self, inputs: Vector) -> Vector:
        shown, present = self._kernel.shown(inputs)
        angle, heights = (
            (shown - self._centre) * (2 * math.pi / self._kernel.period),
            present * np.sqrt(self._weights),
        )
        waves = [heights * wave(angle * self._orders) for wave in (np.cos, np.sin)]
        return np.hstack([*waves, (inputs - self._centre) / self._kernel.lengthscale, angle])

    def block(self, a: Vector, b: Vector) -> Vector:
        waves = self.metric - 1
        found = _fading(a[..., waves, None], b[..., waves, None], self._variance)
        found *= a[..., :waves] @ b[..., :waves].mT
        return found

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        times, own, others = (a[..., -2:-1], b[..., -2:-1]), a[..., :-2], b[..., :-2]
        faded, logs = _fading(*times, self._variance), np.log(self._orders.clip(min=1))
        faded *= weights
        by_fading = self._variance * _by_fading(*times, weights * (own @ others.mT))
        by_smoothness = np.tile(self._kernel.smoothness * (self._weights @ logs - logs), 2)
        found = {
            "variance": by_fading[..., 1:],
            "smoothness": (own * (seen := faded @ others)) @ by_smoothness[:, None],
            "lengthscale": by_fading[..., :1],
        }
        if self._kernel.log_of("period").requires_grad:
            turned = np.roll(own, len(logs), axis=-1) * np.append(self._orders, -self._orders)
            apart = a[..., -1:] * seen - faded @ (others * b[..., -1:])
            found["period"] = np.sum(turned * apart, axis=-1, keepdims=True)
        return found

    def reach(self, points: Tensor) -> Tensor:
        return points[:, -2].abs() + points[:, -1].abs() * float(self._orders[-1])


class _Intercepts(Part):
    separates = True

    def __init__(self, kernel: Intercepts, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self.width = self.metric = len(columns)
        self._variance, self.caps = kernel.variance, np.full(len(columns), (_APART / 2) ** 2)

    def scaled(self, inputs: Vector) -> Vector:
        return inputs * _APART

    def block(self, a: Vector, b: Vector) -> Vector:
        out = np.empty((len(a), a.shape[1], b.shape[1]))
        blocks.equal_blocks(*map(np.ascontiguousarray, (a, b.mT)), self._variance, out)
        return out

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        return {"variance": _row_sums(weights, self.block(a, b))}


BY_TYPE: dict[type, Callable[[Any, list[int], Tensor], Part]] = {
    RandomWalk: _Accumulated,
    DampedSlope: _Accumulated,
    Season: _Seasonal,
    Intercepts: _Intercepts,
}
