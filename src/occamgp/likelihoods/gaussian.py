"""Gaussian noise, which may differ from row to row and be added to a warped target."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.warps import Warp
from occamgp.parameters import NOISE, OTHER, ParameterRange, Vector

NOISE_FLOOR = 1e-6  # of the target's variance
_FIRST_NOISE, _NOISE = 0.1, (NOISE_FLOOR, 10.0)  # its start and limits, likewise
# The prior's median over the start, and its logarithm's standard deviation: it must allow for a
# simulator that has no noise as well as for a survey that has little else.
_NOISE_PRIOR = 0.01, 5.5
_LARGEST_CURVE = 30.0  # coefficient in the log noise


@dataclass(frozen=True)
class NoiseForm:
    """A row's noise variance is s exp(curves @ b) + floor + gaps @ exp(w).

    Each row has features [gaps, curves], and the parameters beside s are shape = [w, b].

    Attributes:
        gaps: The input column of each leading feature, which is 1 where that input is missing.
            What the input would have explained is then noise.
        curves: How many of the other features, smooth functions of one input, each input has.
        floor: Keeps curves, or a target among several, from taking the noise to zero.
    """

    gaps: tuple[int, ...] = ()
    curves: tuple[int, ...] = ()
    floor: float = 0.0

    @property
    def size(self) -> int:
        return len(self.gaps) + sum(self.curves)

    def of_gaps(self, features: Tensor, shape: Vector) -> Tensor:
        """(N, gaps) the variance that each missing input adds."""
        return features[:, : len(self.gaps)] * features.new_tensor(shape[: len(self.gaps)]).exp()

    def levels(self, features: Tensor, variance: float, shape: Vector) -> tuple[Tensor, Tensor]:
        """Variances (N,), and their logarithms' derivatives (N, Q + 1) by `shape` and log s."""
        if not self.size:
            return features.new_full((len(features),), variance), features.new_ones(
                len(features), 1
            )
        curves, by_gaps = features[:, len(self.gaps) :], self.of_gaps(features, shape)
        exponents = curves @ features.new_tensor(shape[len(self.gaps) :])
        smooth = variance * exponents.clamp_(max=100.0).exp_()[:, None]
        levels = smooth[:, 0] + self.floor + by_gaps.sum(dim=1)
        return levels, torch.cat([by_gaps, smooth * curves, smooth], dim=1).div_(levels[:, None])


class Gaussian(Likelihood):
    """output_warp(y) = f + noise. Its free parameters are `shape`, and then log `variance`.

    Attributes:
        variance, shape: The parameters of `form`.
        known: Whether the user gave the variances.
        resolution: The step to which the targets were rounded, or 0.
        per_row: (N,) the variance of each row given to the fit, where one number will not do; NaN
            where the row lacked this target.
    """

    builtin_name, is_conjugate, function_is_mean = "gaussian", True, True

    def __init__(
        self,
        variance: float = 1.0,
        *,
        form: NoiseForm | None = None,
        shape: Vector | None = None,
        known: bool = False,
        per_row: Vector | None = None,
        output_warp: Warp | None = None,
        resolution: float = 0.0,
    ) -> None:
        super().__init__()
        self.variance, self.form = variance, form or NoiseForm()
        self.shape = np.zeros(self.form.size) if shape is None else shape
        self.resolution = resolution
        self.known, self.per_row, self.output_warp = known, per_row, output_warp

    def replace(self, **changes: Any) -> Self:
        """As for a dataclass, and quicker than making a module."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def free_parameters(self) -> Vector:
        return np.append(self.shape, math.log(self.variance))

    def with_parameters(self, values: Vector) -> Self:
        held = self.known or values[-1] == math.log(self.variance)  # and so is not rounded again
        variance = self.variance if held else math.exp(values[-1])
        return self.replace(variance=variance, shape=values[:-1].copy())

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        noise = ParameterRange.around(NOISE, target_variance, _FIRST_NOISE, _NOISE)
        gaps = [
            replace(noise, role=OTHER, columns=np.array([each]), spread=2.0)
            for each in self.form.gaps
        ]
        noise = noise.with_prior(*_NOISE_PRIOR)
        if self.resolution:  # rounding alone adds this much (Sheppard 1897)
            low = np.clip(math.log(self.resolution**2 / 12), noise.low, noise.usual)
            noise = replace(noise, low=low)
        largest = np.full(sum(self.form.curves), _LARGEST_CURVE)
        first = np.clip(self.shape[len(self.form.gaps) :], -largest, largest)
        curves = ParameterRange(OTHER, first, -largest, largest, spread=math.inf)
        known = ParameterRange.around(NOISE, self.variance, 1.0, (1.0, 1.0))
        return [*gaps, curves, known if self.known else noise]

    def levels(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """As `NoiseForm.levels`, for rows with these noise features (n, Q)."""
        return self.form.levels(features, self.variance, self.shape)

    def variances_at(self, features: Vector) -> Vector:
        return self.levels(torch.from_numpy(features))[0].numpy()

    @property
    def added_variance(self) -> float:
        return self.variance

    @property
    def typical_known_variance(self) -> float | None:
        """The training rows' mean, if each had its own known one."""
        return float(np.nanmean(self.per_row)) if self.known and self.per_row is not None else None

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return _expected_log_density(y, f, f.new_zeros(()), f.new_tensor(self.variance))


def _expected_log_density(y: Tensor, mean: Tensor, variance: Tensor, noise: Tensor) -> Tensor:
    return -0.5 * (((y - mean).square() + variance) / noise + torch.log(2 * math.pi * noise))


class TrainableGaussian(Likelihood):
    """For models that autograd trains. The noise variance is `floor` + exp(`log_excess`)."""

    builtin_name = Gaussian.builtin_name
    floor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.log_excess = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("floor", torch.zeros((), dtype=torch.float64))

    @property
    def variance(self) -> Tensor:
        return self.floor + self.log_excess.exp()

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        return self.expected_log_prob(y, mean, variance), 0.0

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return _expected_log_density(y, mean[:, 0], variance[:, 0], self.variance)
