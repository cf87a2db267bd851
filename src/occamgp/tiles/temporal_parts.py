"""The kernels of time and of groups as parts of a sum or product, as in `occamgp.tiles.parts`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from occamgp.kernels import DampedSlope, Intercepts, RandomWalk, Season
from occamgp.parameters import Vector
from occamgp.tiles.parts import Part

_APART = 1e6  # between two groups' points, so that a row's neighbours are of its own group


def _row_sums(weights: Vector, values: Vector) -> Vector:
    found: Vector = np.einsum("gab,gab->ga", weights, values)
    return found[..., None]


class _Accumulating(Part):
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

    def _of(self, half: Callable[[Vector], Vector], a: Vector, b: Vector) -> Vector:
        return self._variance * (half(a) + half(b.mT) - half(np.abs(a - b.mT)))

    def block(self, a: Vector, b: Vector) -> Vector:
        if self._damped:
            return self._of(lambda x: x + np.expm1(-x), a, b)
        return self._variance * np.minimum(a, b.mT)

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        found = {"variance": _row_sums(weights, self.block(a, b))}
        if self._damped:
            slopes = self._of(lambda x: 2 * x + (2 + x) * np.expm1(-x), a, b)
            found["lengthscale"] = _row_sums(weights, slopes)
        return found

    def reach(self, points: Tensor) -> Tensor:
        return 1 / points[:, 0].clamp(min=1e-8) * self._damped


class _Season(Part):
    """A point has its weighted cosines and sines, its time in lengthscales, and its angle."""

    def __init__(self, kernel: Season, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self._kernel, self._orders, self._centre = kernel, kernel.orders, float(centre[columns[0]])
        self._weights, self._variance = (
            kernel.weights(np.array([kernel.smoothness])),
            kernel.variance,
        )
        self._waves = 2 * len(self._orders)
        self.metric, self.width = self._waves + 1, self._waves + 2

    def scaled(self, inputs: Vector) -> Vector:
        shown, present = self._kernel.shown(inputs)
        angle, heights = (
            (shown - self._centre) * (2 * math.pi / self._kernel.period),
            present * np.sqrt(self._weights),
        )
        waves = [heights * wave(angle * self._orders) for wave in (np.cos, np.sin)]
        return np.hstack([*waves, (inputs - self._centre) / self._kernel.lengthscale, angle])

    def _between(self, a: Vector, b: Vector, column: int) -> Vector:
        return a[..., :, None, column] - b[..., None, :, column]

    def block(self, a: Vector, b: Vector) -> Vector:
        found = np.exp(-np.abs(self._between(a, b, waves := self._waves)))
        found *= (self._variance * a[..., :waves]) @ b[..., :waves].mT
        return found

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        apart, logs = (
            np.abs(self._between(a, b, waves := self._waves)),
            np.log(self._orders.clip(min=1)),
        )
        weights, own, others = (
            weights * np.exp(-apart),
            self._variance * a[..., :waves],
            b[..., :waves],
        )
        by_wave = own * (weights @ others)
        by_smoothness = np.tile(self._kernel.smoothness * (self._weights @ logs - logs), 2)
        found = {
            "variance": by_wave.sum(axis=-1, keepdims=True),
            "smoothness": by_wave @ by_smoothness[:, None],
            "lengthscale": np.sum(own * ((weights * apart) @ others), axis=-1, keepdims=True),
        }
        if self._kernel.log_of("period").requires_grad:
            turned = np.roll(own, waves // 2, axis=-1) * np.append(self._orders, -self._orders)
            found["period"] = _row_sums(weights * self._between(a, b, -1), turned @ others.mT)
        return found

    def reach(self, points: Tensor) -> Tensor:
        return points[:, -2].abs() + points[:, -1].abs() * self._orders[-1]


class _Intercepts(Part):
    def __init__(self, kernel: Intercepts, columns: list[int], centre: Tensor) -> None:
        super().__init__(kernel, columns)
        self.width = self.metric = len(columns)
        self._variance, self.caps = kernel.variance, np.full(len(columns), (_APART / 2) ** 2)

    def scaled(self, inputs: Vector) -> Vector:
        return inputs * _APART

    def block(self, a: Vector, b: Vector) -> Vector:
        return np.asarray(self._variance * (a[:, :, None] == b[:, None]).all(axis=-1))

    def gradients(self, a: Vector, b: Vector, weights: Vector) -> dict[str, Vector]:
        return {"variance": _row_sums(weights, self.block(a, b))}


BY_TYPE: dict[type, Callable[[Any, list[int], Tensor], Part]] = {
    RandomWalk: _Accumulating,
    DampedSlope: _Accumulating,
    Season: _Season,
    Intercepts: _Intercepts,
}
