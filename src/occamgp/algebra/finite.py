"""A GP with Gaussian noise at a dataset's rows: the normal distribution of their targets."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.systems import System, terms_in_time
from occamgp.evidence import Evidence
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.parameters import Vector
from occamgp.tiles import Tiles, tiles_for
from occamgp.tiles.base import Products
from occamgp.tiles.compiled import CompiledTiles

_DISTORTION = 1e-4  # which costs each bound about as many nats per row
_ROUGH = 1e7  # times that, as an interpolant's errors are far below their limit, and cancel


def quick_products(tiles: Tiles, points: Tensor, noise: Tensor, slack: float = 1.0) -> Products:
    """With an error that is far below every row's noise (N,)."""
    return tiles.products(points, _DISTORTION * float(noise.min()), slack)


def with_rounding(evidence: Evidence, prior: Tensor, sensitivity: Tensor, rows: int) -> Evidence:
    """Widen the bounds where rounding may exceed the 1e-6 (|evidence| + N) that they state.

    K's entries are rounded in proportion to `prior` (N,), as `Tiles.rounding` gives it, which to
    first order moves the evidence by their `sensitivity`. It matters from 1e10 times the noise.
    """
    return widened(evidence, float(prior @ sensitivity), rows)


def widened(evidence: Evidence, rounding: float, rows: int) -> Evidence:
    """For a `rounding` in units of the last place."""
    extra = max(0.0, 2.0**-52 * rounding - 1e-6 * (abs(evidence.lower) + rows))
    lower, upper = evidence.lower - extra, evidence.upper + extra
    return replace(evidence, lower=lower, upper=upper, stderr=evidence.stderr + extra)


def of_repeats(data: Dataset, levels: Tensor) -> Tensor:
    """Minus twice what the evidence has beside its two terms, for noise `levels` (..., N)."""
    each = (data.counts - 1) * levels.log() + data.log_volume + data.scatter / levels
    return each.sum(dim=-1) + data.rows * math.log(2 * math.pi)


class FiniteGP:
    """Ready for algebra. The data's targets must be less the mean; gradients are by `gp.theta`.

    Attributes:
        noise: (N,) each merged row's noise variance.
        noise_slopes: (N, Q + 1) the derivatives of its logarithm.
    """

    def __init__(self, gp: GP, data: Dataset) -> None:
        self.gp, self.data, self.targets = gp, data, data.targets
        self.levels, self.noise_slopes = gp.noise.levels(data.noise_features)
        self.noise = self.levels / data.precisions

    def __len__(self) -> int:
        return len(self.data)

    @cached_property
    def tiles(self) -> Tiles:
        return tiles_for(self.gp.covariance, self.data.centre)

    @cached_property
    def points(self) -> Tensor:
        if isinstance(tiles := self.tiles, CompiledTiles):
            return torch.from_numpy(tiles.placed(self.data.coordinates(tiles.geometry).numpy()))
        return tiles.points(self.data.inputs)

    @cached_property
    def system(self) -> System | None:
        """The kernel's states in time, if it has any, and few enough to beat dense algebra."""
        kernel, inputs = self.gp.covariance, self.data.inputs
        if inputs.device.type != "cpu" or not terms_in_time(kernel, inputs.shape[1]):
            return None
        found = System(kernel, inputs.numpy())
        return found if found.size <= max(128, len(self) / 12) else None

    def of(self, data: Dataset) -> "FiniteGP":
        """With the same hyperparameters."""
        return FiniteGP(self.gp, data)

    @property
    def parameter_count(self) -> int:
        return self.tiles.parameter_count + self.noise_slopes.shape[1]

    @cached_property
    def products(self) -> Products:
        return quick_products(self.tiles, self.points, self.noise)

    @property
    def distortion(self) -> float:
        """d for which `multiply` uses a matrix between (1 - d) Kh and (1 + d) Kh."""
        return 0.0 if self.products.is_exact else _DISTORTION

    def multiply(self, right: Tensor) -> Tensor:
        """Kh @ right, for right (N, R), up to the `distortion`."""
        return self.products.multiply(right).addcmul_(self.noise[:, None], right)

    def multiply_exactly(self, right: Tensor) -> Tensor:
        found = self.tiles.products(self.points, 0.0).multiply(right)
        return found.addcmul_(self.noise[:, None], right)

    def roughened(self, tiles: Tiles) -> "FiniteGP":
        """With these tiles for the same points, and products on which no bound may rest."""
        other = copy.copy(self)
        other.tiles, other.products = tiles, quick_products(tiles, self.points, self.noise, _ROUGH)
        return other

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
        return -0.5 * (quadratic + logdet + float(of_repeats(self.data, self.levels)))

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
