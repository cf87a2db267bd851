"""Increasing maps of the target onto the whole real line (Snelson et al. 2004).

Because they reach all of it, a Gaussian for the warped target is a proper density for the target.
Box and Cox's powers do not, and lose the probability that falls outside their range.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.polynomial import hermite_e
from numpy.typing import ArrayLike
from scipy.special import expit, factorial, logit, wrightomega

from occamgp.likelihoods.quadrature import hermite
from occamgp.numerals import rounded
from occamgp.parameters import Vector
from occamgp.runtime.threads import chunks

_NODES, _TERMS = 64, 24
_LARGEST_EXPONENT = 100.0  # keeps the square of any quantile finite


@dataclass(frozen=True, kw_only=True)
class Warp(ABC):
    """z = gain * g(y). Call it on targets; `inverse` undoes it.

    Outside `low` to `high` it goes straight on. No target has shown its shape there, and an
    exponential would turn a wide interval into an enormous mean.
    """

    gain: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    @abstractmethod
    def _forward(self, y: Vector) -> Vector: ...

    @abstractmethod
    def _backward(self, z: Vector) -> Vector: ...

    @abstractmethod
    def _log_slope(self, y: Vector) -> Vector: ...

    def __call__(self, y: ArrayLike) -> Vector:
        y = np.asarray(y, dtype=np.float64)
        found = self._forward(inside := np.clip(y, self.low, self.high))
        if np.any(beyond := y - inside):
            found = found + np.where(beyond != 0, beyond * np.exp(self._log_slope(inside)), 0.0)
        return self.gain * found

    def inverse(self, z: ArrayLike) -> Vector:
        z = np.asarray(z, dtype=np.float64) / self.gain
        found = self._backward(z)
        for end, side in ((self.low, -1), (self.high, 1)):
            if math.isfinite(end):
                beyond = (z - self._forward(np.array(end))) / np.exp(self._log_slope(np.array(end)))
                found = np.where(side * beyond > 0, end + beyond, found)
        return found

    def log_slope(self, y: Vector) -> Vector:
        return math.log(self.gain) + self._log_slope(np.clip(y, self.low, self.high))


def with_unit_jacobian(warp: Warp, targets: Vector) -> Warp:
    """The gain at which the slopes at `targets` multiply to 1: z's evidence is then y's."""
    return replace(warp, gain=math.exp(-float(np.mean(replace(warp, gain=1.0).log_slope(targets)))))


@dataclass(frozen=True, kw_only=True)
class PositiveWarp(Warp):
    """g = log u + u^power / power: a logarithm below the knee, and a power above.

    u is (y + shift) / knee, and the shift makes room for zeros.
    """

    knee: float
    power: float
    shift: float = 0.0

    def _forward(self, y: Vector) -> Vector:
        logarithm: Vector = np.log((y + self.shift) / self.knee)
        return logarithm + np.exp(self.power * logarithm) / self.power

    def _backward(self, z: Vector) -> Vector:
        # w = u^power solves w + log w = power * z.
        powered: Vector = wrightomega(self.power * z)
        least = max(math.exp(-_LARGEST_EXPONENT), 1e-12 * self.shift / self.knee)
        return self.knee * np.maximum(powered ** (1 / self.power), least) - self.shift

    def _log_slope(self, y: Vector) -> Vector:
        y = y + self.shift
        slope: Vector = np.logaddexp(0.0, self.power * np.log(y / self.knee)) - np.log(y)
        return slope

    def __str__(self) -> str:
        words = (
            f"logarithmic below {rounded(self.knee, 4)}, and like the power {self.power:.2f} above"
        )
        return words + f", after adding {rounded(self.shift, 4)}" * (self.shift > 0)


@dataclass(frozen=True, kw_only=True)
class AsinhWarp(Warp):
    """g = asinh((y - anchor) / width), after Johnson (1949): for a long tail on either side."""

    anchor: float
    width: float

    def _forward(self, y: Vector) -> Vector:
        return np.arcsinh((y - self.anchor) / self.width)

    def _backward(self, z: Vector) -> Vector:
        return self.anchor + self.width * np.sinh(np.clip(z, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))

    def _log_slope(self, y: Vector) -> Vector:
        return -np.log(np.hypot(y - self.anchor, self.width))

    def __str__(self) -> str:
        width, anchor = rounded(self.width, 4), rounded(self.anchor, 6)
        return f"straight within {width} of {anchor}, and logarithmic beyond"


@dataclass(frozen=True, kw_only=True)
class LogWarp(Warp):
    """g = log y: between a Poisson rate and its GP."""

    def _forward(self, y: Vector) -> Vector:
        return np.log(y)

    def _backward(self, z: Vector) -> Vector:
        return np.exp(np.clip(z, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))

    def _log_slope(self, y: Vector) -> Vector:
        return -np.log(y)


@dataclass(frozen=True, kw_only=True)
class LogitWarp(Warp):
    """g = log(y / (1 - y)): between a probability and its GP."""

    def _forward(self, y: Vector) -> Vector:
        return np.asarray(logit(y))

    def _backward(self, z: Vector) -> Vector:
        return np.asarray(expit(z))

    def _log_slope(self, y: Vector) -> Vector:
        return -np.log(np.maximum(y * (1 - y), 1e-300))


def quadrature() -> tuple[Vector, Vector]:
    """Nodes and weights for a standard normal that is seen through a warp."""
    return hermite(_NODES)


@dataclass(frozen=True)
class Unwarped:
    """The moments of inverse(z) for Gaussian z, by Gauss-Hermite quadrature.

    `series` (n, K) expands each in orthonormal Hermite polynomials, from degree 1.
    """

    mean: Vector
    variance: Vector
    series: Vector

    @classmethod
    def of(cls, warp: Warp | None, mean: Vector, std: Vector, *, joint: bool = False) -> Self:
        (nodes, weights), terms = quadrature(), _TERMS if joint else 0
        basis = hermite_e.hermevander(nodes, terms) / np.sqrt(factorial(np.arange(terms + 1)))
        out = cls(np.empty(len(mean)), np.empty(len(mean)), np.empty((len(mean), terms)))
        for rows in chunks(len(mean), 8192):
            values = mean[rows, None] + std[rows, None] * nodes
            values = values if warp is None else warp.inverse(values)
            out.mean[rows] = values @ weights
            values -= out.mean[rows, None]
            out.variance[rows] = values**2 @ weights
            out.series[rows] = (values * weights) @ basis[:, 1:]
        return out

    def covariance(self, correlation: Vector) -> Vector:
        """(n, n) from z's correlations, by Mehler's formula: degree k takes their k-th power."""
        total = np.zeros_like(correlation)
        for coefficients in self.series.T[::-1]:
            total = (total + np.outer(coefficients, coefficients)) * correlation
        np.fill_diagonal(total, self.variance)
        return total
