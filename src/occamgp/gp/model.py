"""A GP regression model of some rows, at one setting of the hyperparameters."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from occamgp.evidence import Evidence
from occamgp.gp.data import Data
from occamgp.kernels import Kernel
from occamgp.parameters import Vector
from occamgp.tiles import tiles_for


def with_rounding(evidence: Evidence, prior: Tensor, sensitivity: Tensor, rows: int) -> Evidence:
    """Widen the bounds where rounding may exceed the 1e-6 (|evidence| + N) that they state.

    K's entries are rounded in proportion to the `prior` variances (N,), which to first order moves
    the evidence by their `sensitivity`. It matters once they pass about 1e10 times the noise.
    """
    return widened(evidence, float(prior @ sensitivity), rows)


def widened(evidence: Evidence, rounding: float, rows: int) -> Evidence:
    """For a `rounding` in units of the last place."""
    extra = max(0.0, 2.0**-52 * rounding - 1e-6 * (abs(evidence.lower) + rows))
    return replace(evidence, lower=evidence.lower - extra, upper=evidence.upper + extra)


class Model:
    """Data, kernel and noise, ready for algebra. Valid until the kernel changes.

    Gradients are by the kernel's parameters, then `noise_shape`, then the log noise variance.

    Attributes:
        noise: (N,) each merged row's noise variance.
        noise_slopes: (N, Q + 1) the derivatives of its logarithm.
    """

    def __init__(
        self, data: Data, kernel: Kernel, noise_variance: float, noise_shape: Vector | None = None
    ) -> None:
        self.data = data
        self.noise_variance = noise_variance
        self.noise_shape = np.empty(0) if noise_shape is None else noise_shape
        self.tiles = tiles_for(kernel, data.centre)
        self.points = self.tiles.points(data.inputs)
        self.targets = data.targets
        self.levels, self.noise_slopes = data.noise_form.levels(
            data.noise_features, noise_variance, self.noise_shape
        )
        self.noise = self.levels / data.precisions

    def __len__(self) -> int:
        return len(self.points)

    def of(self, data: Data) -> "Model":
        """With the same hyperparameters."""
        return Model(data, self.tiles.kernel, self.noise_variance, self.noise_shape)

    @property
    def parameter_count(self) -> int:
        return self.tiles.parameter_count + self.noise_slopes.shape[1]

    def multiply(self, right: Tensor) -> Tensor:
        """Kh @ right, for right (N, R)."""
        return self.tiles.product(self.points, right).addcmul_(self.noise[:, None], right)

    def by_noise(self, by_log_noise: Tensor) -> Vector:
        """The gradient by the noise parameters, from that (N,) by each row's log noise."""
        return (by_log_noise @ self.noise_slopes).cpu().numpy()

    def derivatives(
        self, u: Tensor, v: Tensor, invert: Callable[[Tensor], Tensor]
    ) -> tuple[Vector, Callable[[], Vector] | None]:
        """The gradient of u'Kh v, and the evidence's curvature if v is Kh^-1 y.

        The curvature is the average information (dKh v)' Kh^-1 (dKh v) / 2 of Gilmour et al.
        (1995); `invert` stands in for Kh^-1. It is None where the tiles cannot give it cheaply.
        """
        by_kernel, products = self.tiles.product_derivatives(self.points, u, v)
        gradient = np.append(by_kernel, self.by_noise(u * self.noise * v))
        if products is None:
            return gradient, None

        def information() -> Vector:
            changes = self.changes(v, products)
            matrix = changes.numpy().T @ invert(changes).numpy()
            return self.with_repeats(0.25 * (matrix + matrix.T))

        return gradient, information

    def changes(self, v: Tensor, by_kernel: Tensor) -> Tensor:
        """(N, P) dKh v for all the parameters, from the columns of the kernel's."""
        return torch.cat([by_kernel, (self.noise * v)[:, None] * self.noise_slopes], dim=1)

    def with_repeats(self, information: Vector) -> Vector:
        """Add what the merged rows' scatter says about the noise to a curvature."""
        slopes, count = self.noise_slopes, self.noise_slopes.shape[1]
        weighted = slopes * (0.5 * self.data.scatter / self.levels)[:, None]
        information[-count:, -count:] += (slopes.T @ weighted).cpu().numpy()
        return information

    def evidence(self, quadratic: float, logdet: float) -> float:
        """The evidence of all the rows, from the two terms for the merged ones."""
        data = self.data
        each = (data.counts - 1) * self.levels.log() + data.log_volume + data.scatter / self.levels
        return -0.5 * (data.rows * math.log(2 * math.pi) + quadratic + logdet + float(each.sum()))

    def rounding(self, weights: Tensor) -> float:
        """K moves logdet through Kh^-1 <= S^-1, and the quadratic term through its Kh^-1 y."""
        return float(self.tiles.rounding(self.points) @ (1 / self.noise + 2 * weights.square()))

    def with_rounding(self, evidence: Evidence, weights: Tensor) -> Evidence:
        return widened(evidence, self.rounding(weights), self.data.rows)

    def evidence_gradient(self, of_terms: Vector) -> Vector:
        """The gradient of `evidence`, from that of quadratic + logdet."""
        gradient = -0.5 * of_terms
        repeats = self.by_noise(self.data.counts - 1 - self.data.scatter / self.levels)
        gradient[-len(repeats) :] -= 0.5 * repeats
        return gradient
