"""The distribution of new targets, when the function is Gaussian."""

from abc import ABC, abstractmethod

import numpy as np

from occamgp.parameters import Vector


class Observations(ABC):
    """Of n rows whose function has this `mean` and `variance`, each (n,)."""

    def __init__(self, mean: Vector, variance: Vector) -> None:
        self.mean, self.variance = mean, variance

    @abstractmethod
    def moments(self) -> tuple[Vector, Vector]:
        """The targets' means and variances."""

    @abstractmethod
    def cdf(self, y: Vector) -> Vector:
        """(n,) the probability that each target is at most its entry of y (n,)."""

    @abstractmethod
    def quantile(self, probability: float) -> Vector:
        """(n,) the least values at which `cdf` reaches it."""

    @abstractmethod
    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        """A target for each value of the function (n, S)."""
