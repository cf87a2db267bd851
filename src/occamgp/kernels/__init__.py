"""Covariance functions. Combine them with + and *, or subclass `Stationary` or `Kernel`."""

from occamgp.kernels.base import Kernel
from occamgp.kernels.patterns import Intercepts, Linear, Periodic
from occamgp.kernels.ranked import Effects, Trees
from occamgp.kernels.stationary import (
    Matern12,
    Matern32,
    Matern52,
    RationalQuadratic,
    SquaredExponential,
    Stationary,
)
from occamgp.kernels.temporal import DampedSlope, RandomWalk, Season

__all__ = [
    "DampedSlope",
    "Effects",
    "Intercepts",
    "Kernel",
    "Linear",
    "Matern12",
    "Matern32",
    "Matern52",
    "Periodic",
    "RandomWalk",
    "RationalQuadratic",
    "Season",
    "SquaredExponential",
    "Stationary",
    "Trees",
]
