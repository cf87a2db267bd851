"""Counts whose rate has a GP for its logarithm."""

import numpy as np
import torch
from scipy.special import digamma, gammaincc, ndtr, polygamma
from torch import Tensor

from occamgp.errors import InputError
from occamgp.likelihoods.base import Likelihood, spread_of
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.quadrature import hermite
from occamgp.likelihoods.warps import LogWarp
from occamgp.parameters import Vector

_LARGEST_COUNT, _LARGEST_EXPONENT = 1e12, 100.0
_GAMMA_NODES = np.linspace(-13, 6, 58)  # in standard deviations of its logarithm


def _exp(values: Vector) -> Vector:
    return np.asarray(np.exp(values.clip(max=_LARGEST_EXPONENT)))


class _Counts(Observations):
    def moments(self) -> tuple[Vector, Vector]:
        rate = _exp(self.mean + self.variance / 2)
        return rate, rate + rate**2 * np.expm1(self.variance.clip(max=_LARGEST_EXPONENT))

    def cdf(self, y: Vector) -> Vector:
        """The chance that f < log G, for G ~ Gamma(y + 1), by quadrature over the narrower."""
        shape, found = np.floor(y).clip(min=0)[:, None] + 1, np.empty(len(y))
        mean, deviation = self.mean[:, None], np.sqrt(self.variance)[:, None]
        width = np.sqrt(polygamma(1, shape))
        narrow, (nodes, weights) = (deviation < 0.6 * width)[:, 0], hermite(20)
        rates = _exp(mean[narrow] + deviation[narrow] * nodes)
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
            reached = _Counts(self.mean[open_], self.variance[open_]).cdf(middle) >= probability
            low[open_], high[open_] = np.where(reached, a, middle), np.where(reached, middle, b)
        return np.asarray(high)

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        rates = _exp(f)  # beyond NumPy's limit, a count's own noise is lost in rounding
        return np.where(rates < 1e18, generator.poisson(rates.clip(max=1e18)), rates)


class Poisson(Likelihood):
    """The rate is exp(f)."""

    discrete, builtin_name = True, "poisson"
    function_is_mean, output_warp = True, LogWarp()

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        """Measured from f = log y, since its terms would cancel for large counts."""
        near = y.clamp(min=1)
        stirling = -0.5 * torch.log(2 * np.pi * near) - 1 / (12 * near)
        there = torch.where(y > 1e4, stirling, y * near.log() - near - torch.lgamma(y + 1))
        return there + y * (step := f - near.log()) - near * torch.expm1(step)

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self.log_prob(y, (mean + variance / 2)[:, 0]) - y * variance[:, 0] / 2

    log_prob_bound = expected_log_prob

    def accurate_log_prob(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        return self.expected_log_prob(y, mean, variance), 0.0

    def check_targets(self, y: Vector) -> None:
        for wrong, what, remedy in (
            (y < 0, "is negative", "correct it, or leave the cell empty if it marks a gap"),
            (y != np.round(y), "is not a whole number", "for rates or amounts, use a warp instead"),
            (y > _LARGEST_COUNT, "is too large", "for counts that large, use a warp instead"),
        ):
            for value in y[wrong][:1]:
                raise InputError(
                    f"{value:.12g} {what} ({wrong.sum():,} in all), and the Poisson likelihood "
                    f"takes counts; {remedy}."
                )

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        logarithms = np.log(y.cpu().numpy() + 0.5)
        centre = np.log((float(y.sum()) + 0.5) / len(y))
        return np.array([centre]), spread_of(logarithms) if np.ptp(logarithms) else 1.0

    def first_sites(self, y: Tensor) -> tuple[Tensor, Tensor]:
        softened = y[:, None] + min(0.5, float(np.exp(self.target_scale.centre[0])))
        return softened, softened.log()

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        return _Counts(mean, variance)

    def warnings_for(self, y: Vector, mean: Vector, variance: Vector) -> list[str]:
        if self.observations(mean, variance).moments()[0].mean() <= 5 * (y.mean() + 1):
            return []
        return [
            "Predicted mean counts are far above the training ones, as a few counts are far above "
            "their neighbours. Use quantiles, or a likelihood of your own that allows more scatter."
        ]
