"""Counts whose rate has a GP for its logarithm."""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from scipy.special import digamma, gammaincc, ndtr, polygamma
from torch import Tensor

from occamgp.conditions import EXPOSURE
from occamgp.errors import InputError
from occamgp.likelihoods.base import Likelihood, spread_of
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.quadrature import hermite
from occamgp.likelihoods.warps import LogWarp
from occamgp.parameters import Vector

_LARGEST_COUNT, _LARGEST_EXPONENT = 1e12, 100.0
_GAMMA_NODES = np.linspace(-13, 6, 58)  # in standard deviations of its logarithm


def clipped_exp(values: Vector) -> Vector:
    return np.asarray(np.exp(values.clip(max=_LARGEST_EXPONENT)))


class Counts(Observations):
    """Poisson's, unless a subclass says otherwise.

    Attributes:
        offsets: (n,) the log exposures, which are part of `mean` but not of the f given to `draw`.
    """

    def __init__(self, mean: Vector, variance: Vector) -> None:
        super().__init__(mean, variance)
        self.offsets = np.zeros(len(mean))

    def some(self, rows: Any) -> Self:
        other = copy.copy(self)
        other.mean, other.variance = self.mean[rows], self.variance[rows]
        return other

    def moments(self) -> tuple[Vector, Vector]:
        rate = clipped_exp(self.mean + self.variance / 2)
        return rate, rate + rate**2 * np.expm1(self.variance.clip(max=_LARGEST_EXPONENT))

    def cdf(self, y: Vector) -> Vector:
        """The chance that f < log G, for G ~ Gamma(y + 1), by quadrature over the narrower."""
        shape, found = np.floor(y).clip(min=0)[:, None] + 1, np.empty(len(y))
        mean, deviation = self.mean[:, None], np.sqrt(self.variance)[:, None]
        width = np.sqrt(polygamma(1, shape))
        narrow, (nodes, weights) = (deviation < 0.6 * width)[:, 0], hermite(20)
        rates = clipped_exp(mean[narrow] + deviation[narrow] * nodes)
        found[narrow] = gammaincc(shape[narrow], rates) @ weights
        shape, mean, deviation, width = (each[~narrow] for each in (shape, mean, deviation, width))
        steps = digamma(shape) - np.log(shape) + width * _GAMMA_NODES
        density = np.exp(shape * (steps - np.expm1(steps)))
        inside = ndtr((np.log(shape) + steps - mean) / deviation)
        found[~narrow] = (density * inside).sum(axis=1) / density.sum(axis=1)
        return np.where(y < 0, 0.0, found)

    def quantile(self, probability: float) -> Vector:
        mean, variance = self.moments()
        # Cantelli's inequality gives the upper end.
        high = np.ceil(mean + np.sqrt(variance / (1 - probability)))
        low = np.full(len(high), -1.0)
        while (open_ := high - low > np.maximum(1.0, 1e-9 * high)).any():
            a, b = low[open_], high[open_]
            middle = np.maximum(np.floor(np.sqrt(a + 2) * np.sqrt(b + 2) - 2), a + 1)
            reached = self.some(open_).cdf(middle) >= probability
            low[open_], high[open_] = np.where(reached, a, middle), np.where(reached, middle, b)
        return np.asarray(high)

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        rates = clipped_exp(f + self.offsets[:, None])
        # Beyond NumPy's limit, a count's own noise is lost in rounding.
        return np.where(rates < 1e18, generator.poisson(rates.clip(max=1e18)), rates)


def check_counts(y: Vector, likelihood: str) -> None:
    for wrong, what, remedy in (
        (y < 0, "is negative", "correct it, or leave the cell empty if it marks a gap"),
        (y != np.round(y), "is not a whole number", "for rates or amounts, use a warp instead"),
        (y > _LARGEST_COUNT, "is too large", "for counts that large, use a warp instead"),
    ):
        for value in y[wrong][:1]:
            raise InputError(
                f"{value:.12g} {what} ({wrong.sum():,} in all), and the {likelihood} likelihood "
                f"takes counts; {remedy}."
            )


class OfRates(Likelihood):
    """Counts whose mean is their exposure times the rate exp(f)."""

    discrete, function_is_mean, output_warp = True, True, LogWarp()

    def check_targets(self, y: Vector) -> None:
        check_counts(y, self.builtin_name.replace("_", " ").replace("poisson", "Poisson"))

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        exposure = self.column(EXPOSURE, y)
        logarithms = ((y + 0.5 * exposure / exposure.mean()) / exposure).log().cpu().numpy()
        centre = np.log((float(y.sum()) + 0.5) / float(exposure.sum()))
        return np.array([centre]), spread_of(logarithms) if np.ptp(logarithms) > 1e-9 else 1.0

    def first_sites(self, y: Tensor) -> tuple[Tensor, Tensor]:
        exposure = self.column(EXPOSURE, y)
        softened = y + (exposure * math.exp(self.target_scale.centre[0])).clamp(max=0.5)
        return softened[:, None], (softened / exposure).log()[:, None]

    def _exposed(self, found: Counts) -> Counts:
        found.offsets = np.log(self.conditions.get(EXPOSURE, len(found.mean)))
        found.mean = found.mean + found.offsets
        return found


class Poisson(OfRates):
    builtin_name = "poisson"

    def log_prob(self, y: Tensor, f: Tensor, exposure: Tensor | None = None) -> Tensor:
        """Measured from a mean of y, since its terms would cancel for large counts."""
        near, f = y.clamp(min=1), f if exposure is None else f + exposure.log()
        stirling = -0.5 * torch.log(2 * np.pi * near) - 1 / (12 * near)
        there = torch.where(y > 1e4, stirling, y * near.log() - near - torch.lgamma(y + 1))
        return there + y * (step := f - near.log()) - near * torch.expm1(step)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_prob_at(y, mean + variance / 2)[:, 0] - y * variance[:, 0] / 2

    log_prob_bound = expected_log_prob

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        return self.expected_log_prob(y, mean, variance), 0.0

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        return self._exposed(Counts(mean, variance))

    def warnings_for(self, y: Vector, mean: Vector, variance: Vector) -> list[str]:
        if self.observations(mean, variance).moments()[0].mean() <= 5 * (y.mean() + 1):
            return []
        return [
            "Predicted mean counts are far above the training ones, as a few counts are far above "
            "their neighbours. Use quantiles, or the likelihood 'negative_binomial'."
        ]
