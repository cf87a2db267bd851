"""Each kernel of time as the states of a linear system (Hartikainen and Särkkä 2010).

A block's `values` give each named parameter at B settings, as (B, n). They may be complex, which is
how their derivatives are taken.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
import torch

from occamgp.kernels import DampedSlope, Linear, Matern12, Matern32, Matern52, RandomWalk, Season
from occamgp.parameters import Vector

Values = Callable[[str], Any]
Entries = list[tuple[int, int]]
NEVER = -1e60  # the time before a series' first row


class Step(NamedTuple):
    """For U steps: T's diagonal, T at the links and Q at the pairs. They broadcast to (B, U, n)."""

    decays: Any
    gains: Any
    shocks: Any


class Block(ABC):
    """The `size` states of one `kernel`, which sees these input `columns`."""

    size = 1
    is_timed = True
    origin = -math.inf  # before which its steps differ from later ones of the same length
    learns_features = False

    def __init__(self, kernel: Any, columns: list[int]) -> None:
        self.kernel, self.columns = kernel, columns

    @property
    def links(self) -> Entries:
        return list(combinations(range(self.size), 2))

    @property
    def pairs(self) -> Entries:
        return list(product(range(self.size), range(self.size)))

    def features(self, inputs: Vector, values: Values) -> Any:
        """(1 or B, n, size) what each row sees of the states, from its own columns."""
        found = np.zeros((1, len(inputs), self.size))
        found[..., 0] = 1.0
        return found

    @abstractmethod
    def step(self, before: Vector, after: Vector, values: Values) -> Step:
        """From the times (U,) `before` to those `after`."""


class _Separate(Block):
    """States that do not interact."""

    @property
    def links(self) -> Entries:
        return []

    @property
    def pairs(self) -> Entries:
        return [(i, i) for i in range(self.size)]


class Static(_Separate):
    """The slopes of a linear kernel or, with no kernel, a constant."""

    is_timed = False

    def __init__(self, kernel: Linear | None, columns: list[int], inputs: Vector) -> None:
        super().__init__(kernel, columns)
        if kernel is not None:
            self._used = np.flatnonzero(self._regressors(inputs[:, columns]).any(axis=0))
            self.size = len(self._used)

    def _regressors(self, inputs: Vector) -> Any:
        return self.kernel.regressors(torch.from_numpy(inputs)).numpy()

    def features(self, inputs: Vector, values: Values) -> Any:
        if self.kernel is None:
            return super().features(inputs, values)
        return self._regressors(inputs)[None][..., self._used]

    def step(self, before: Vector, after: Vector, values: Values) -> Step:
        variances, first = values("variance"), (before == NEVER)[:, None]
        if self.kernel is not None:
            variances = variances[:, self._used % variances.shape[1]]
        return Step(1.0 - first, None, variances[:, None] * first)


class _Matern(Block):
    """A chain of states, each of which follows the next. The last is driven by the noise."""

    def __init__(self, kernel: Any, columns: list[int]) -> None:
        super().__init__(kernel, columns)
        self.size = 1 + (Matern12, Matern32, Matern52).index(type(kernel))

    def _stationary(self, i: int, j: int) -> float:
        """Two states' covariance, up to a factor."""
        a, b = self.size - 1 - i, self.size - 1 - j
        return float(math.comb(a + b, a) / 2 ** (a + b))

    def step(self, before: Vector, after: Vector, values: Values) -> Step:
        x = (after - before) * (math.sqrt(2 * self.size - 1) / values("lengthscale"))
        x = np.where(x.real < 300, x, 300)
        decay, renewed = np.exp(-x), [-np.expm1(-2 * x)]
        term = decay**2
        for n in range(1, 2 * self.size - 1):  # the incomplete gamma function, by its recurrence
            term = term * x * (2 / n)
            renewed.append(renewed[-1] - term)
        unit = values("variance") / self._stationary(0, 0)
        gains = [decay * x ** (j - i) / (j - i) for i, j in self.links]
        shocks = [unit * self._stationary(i, j) * renewed[-1 - i - j] for i, j in self.pairs]
        return Step(decay[..., None], np.stack(gains, -1) if gains else None, np.stack(shocks, -1))


class _Accumulating(Block):
    def __init__(self, kernel: Any, columns: list[int]) -> None:
        super().__init__(kernel, columns)
        self.origin = float(kernel.origin)

    def _elapsed(self, before: Vector, after: Vector) -> Vector:
        return np.maximum(after, self.origin) - np.maximum(before, self.origin)


class _Walk(_Accumulating):
    def step(self, before: Vector, after: Vector, values: Values) -> Step:
        shocks = (values("variance") * self._elapsed(before, after))[..., None]
        return Step((before > NEVER)[:, None], None, shocks)


class _Slope(_Accumulating):
    """The level, and its slope."""

    size = 2

    def step(self, before: Vector, after: Vector, values: Values) -> Step:
        lasts, goes_on = values("lengthscale"), before > NEVER
        x = self._elapsed(before, after) / lasts
        lost = -np.expm1(-x)
        # The first row also has the slope's own variance at the origin.
        level = lasts**2 * (2 * (x - lost) - goes_on * lost**2)
        both, slope = lasts * lost * np.where(goes_on, lost, 1), 1 - goes_on * (1 - lost) ** 2
        shocks = values("variance")[..., None] * np.stack([level, both, both, slope], axis=-1)
        decays = np.stack([np.ones_like(x), 1 - lost], axis=-1) * goes_on[:, None]
        return Step(decays, (lasts * lost * goes_on)[..., None], shocks)


class _Season(_Separate):
    """The heights of its cosines and its sines, each of which drifts (Solin and Särkkä 2014)."""

    def __init__(self, kernel: Season, columns: list[int]) -> None:
        super().__init__(kernel, columns)
        self.size, self.learns_features = (
            2 * len(kernel.orders),
            kernel.log_of("period").requires_grad,
        )

    def features(self, inputs: Vector, values: Values) -> Any:
        shown, present = self.kernel.shown(inputs)
        periods, which = np.unique(values("period"), return_inverse=True)
        turn = np.exp(shown * (2j * math.pi / periods[:, None, None]))
        # Powers are far quicker than a sine and a cosine for each harmonic.
        waves = np.where(self.kernel.orders > 0, turn, 1).cumprod(axis=-1) * present
        found = np.concatenate([waves.real, waves.imag], axis=-1)
        return found[which.ravel()] if len(periods) > 1 else found

    def step(self, before: Vector, after: Vector, values: Values) -> Step:
        x = ((after - before) / values("lengthscale"))[..., None]
        x = np.where(x.real < 300, x, 300)
        variances = np.tile(values("variance") * self.kernel.weights(values("smoothness")), 2)
        return Step(np.exp(-x), None, -np.expm1(-2 * x) * variances[:, None])


TIMED: dict[type, Callable[[Any, list[int]], Block]] = {
    **dict.fromkeys((Matern12, Matern32, Matern52), _Matern),
    RandomWalk: _Walk,
    DampedSlope: _Slope,
    Season: _Season,
}
