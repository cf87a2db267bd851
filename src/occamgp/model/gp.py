"""A Gaussian-process model, as a value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from occamgp.errors import InputError
from occamgp.kernels.base import Kernel, Sum
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.named import name_of
from occamgp.model.means import Mean
from occamgp.parameters import Vector, flatten, trainable, with_values


@dataclass(frozen=True, eq=False)
class GP:
    """f ~ GP(mean, kernel), and y ~ likelihood(f). Nothing changes one, or its parts.

    Its hyperparameters are one vector, `theta`: the kernel's, the likelihood's, then the mean's.
    Every gradient has that order.
    """

    mean: Mean
    kernel: Kernel
    likelihood: Likelihood

    @property
    def theta(self) -> Vector:
        own = self.likelihood.free_parameters(), self.mean.free_parameters()
        return np.concatenate([flatten(trainable(self.kernel)), *own])

    @cached_property
    def _ends(self) -> tuple[int, int]:
        """Of the kernel's and the likelihood's parts of `theta`."""
        first = sum(each.numel() for each in trainable(self.kernel))
        return first, first + len(self.likelihood.free_parameters())

    def at(self, theta: Vector) -> "GP":
        """The same model with other hyperparameters."""
        first, second = self._ends
        return GP(
            self.mean.with_parameters(theta[second:]),
            with_values(self.kernel, theta[:first]),
            self.likelihood.with_parameters(theta[first:second]),
        )

    @cached_property
    def covariance(self) -> Kernel:
        """Of f: the kernel, and whatever is uncertain in the mean."""
        own = self.mean.covariance
        return self.kernel if own is None else Sum([self.kernel, own])

    @property
    def noise(self) -> Gaussian:
        """The likelihood, for algebra that needs it to be Gaussian."""
        if not isinstance(self.likelihood, Gaussian):
            raise InputError(
                "This needs Gaussian noise, and the model has the likelihood "
                f"{name_of(self.likelihood)!r}; see summary() and leave_one_out() instead."
            )
        return self.likelihood
