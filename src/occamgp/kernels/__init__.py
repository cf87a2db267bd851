"""Covariance functions. Combine them with + and *, or subclass `Stationary` or `Kernel`."""

from occamgp.kernels.base import Kernel
from occamgp.kernels.patterns import Linear, Periodic
from occamgp.kernels.ranked import Effects, Trees
from occamgp.kernels.stationary import (
    Matern12,
    Matern32,
    Matern52,
    RationalQuadratic,
    SquaredExponential,
    Stationary,
)

__all__ = [
    "Effects",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RationalQuadratic",
    "SquaredExponential",
    "Stationary",
    "Trees",
]
