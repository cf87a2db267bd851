"""Covariance functions. Combine them with + and *, or subclass `Stationary` or `Kernel`."""

from occamgp.kernels.base import Kernel
from occamgp.kernels.stationary import Matern12, Matern32, Matern52, SquaredExponential, Stationary

__all__ = ["Kernel", "Matern12", "Matern32", "Matern52", "SquaredExponential", "Stationary"]
