"""Counts that scatter more than Poisson's, and successes among known numbers of trials."""

import math
from abc import abstractmethod
from typing import Any, Self

import numpy as np
import torch
from scipy.special import betainc, expit
from torch import Tensor, nn

from occamgp.conditions import TRIALS
from occamgp.errors import InputError
from occamgp.likelihoods.base import Likelihood, spread_of
from occamgp.likelihoods.classes import Bernoulli
from occamgp.likelihoods.counts import Counts, OfRates, check_counts, clipped_exp
from occamgp.likelihoods.observations import Observations
from occamgp.likelihoods.quadrature import hermite, strata
from occamgp.likelihoods.warps import LogitWarp, Unwarped
from occamgp.parameters import OTHER, ParameterRange, Vector

_STRATA = 200  # which place a quantile to a quarter of a percent
_DISPERSION = 1e-6, 100.0


class _Mixed(Counts):
    """Counts whose distribution function is known for each value of the function."""

    @abstractmethod
    def _below(self, y: Vector, f: Vector) -> Vector:
        """(n, S) at whole y (n, 1) from 0."""

    @abstractmethod
    def _width(self, y: Vector) -> Vector:
        """(n,) the change in the function over which that falls."""

    def cdf(self, y: Vector) -> Vector:
        """Gauss's nodes suit a gentle fall, and equally likely ones a sharp one."""
        whole, deviation, found = np.floor(y).clip(min=0), np.sqrt(self.variance), np.empty(len(y))
        gentle = deviation < self._width(whole)
        even = strata(_STRATA), np.full(_STRATA, 1 / _STRATA)
        for rows, (nodes, weights) in ((gentle, hermite(20)), (~gentle, even)):
            f = self.mean[rows, None] + deviation[rows, None] * nodes
            found[rows] = self.some(rows)._below(whole[rows, None], f) @ weights
        return np.where(y < 0, 0.0, found)


class _Dispersed(_Mixed):
    def __init__(self, mean: Vector, variance: Vector, dispersion: float) -> None:
        super().__init__(mean, variance)
        self._dispersion = dispersion

    def moments(self) -> tuple[Vector, Vector]:
        rate, variance = super().moments()
        return rate, variance + self._dispersion * rate**2 * clipped_exp(self.variance)

    def _below(self, y: Vector, f: Vector) -> Vector:
        odds = f + math.log(self._dispersion)
        return np.asarray(betainc(1 / self._dispersion, y + 1, expit(-odds)))

    def _width(self, y: Vector) -> Vector:
        return np.sqrt(self._dispersion + 1 / (y + 1))

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        factors = generator.gamma(1 / self._dispersion, self._dispersion, f.shape)
        return super().draw(f + np.log(factors + 1e-300), generator)


class NegativeBinomial(OfRates):
    """The mean m is the exposure times exp(f), and the variance m + dispersion m^2."""

    builtin_name = "negative_binomial"

    def __init__(self) -> None:
        super().__init__()
        self.log_dispersion = nn.Parameter(torch.tensor(math.log(0.2), dtype=torch.float64))

    @property
    def dispersion(self) -> float:
        return float(self.log_dispersion.detach().exp())

    def log_prob(self, y: Tensor, f: Tensor, exposure: Tensor | None = None) -> Tensor:
        size, odds = torch.exp(-self.log_dispersion), f + self.log_dispersion
        odds = odds if exposure is None else odds + exposure.log()
        ways = torch.lgamma(y + size) - torch.lgamma(size) - torch.lgamma(y + 1)
        return ways + y * nn.functional.logsigmoid(odds) + size * nn.functional.logsigmoid(-odds)

    def log_prob_bound(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        """By Jensen's inequality for log(1 + exp(f))."""
        return self.log_prob_at(y, mean + variance / 2)[:, 0] - y * variance[:, 0] / 2

    def parameter_ranges(self, target_variance: float) -> list[ParameterRange]:
        low, high = np.log(_DISPERSION)[:, None]
        return [ParameterRange(OTHER, self.free_parameters(), low, high)]

    def first_sites(self, y: Tensor) -> tuple[Tensor, Tensor]:
        precisions, values = super().first_sites(y)
        return 1 / (1 / precisions + self.dispersion), values

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        return self._exposed(_Dispersed(mean, variance, self.dispersion))

    def learned_values(self) -> dict[str, Vector]:
        return {"dispersion": np.array(self.dispersion)}

    def extra_repr(self) -> str:
        return f"dispersion={self.dispersion:.4g}"


class _Successes(_Mixed):
    def __init__(self, mean: Vector, variance: Vector, trials: Vector) -> None:
        super().__init__(mean, variance)
        self.trials = trials

    def some(self, rows: Any) -> Self:
        other = super().some(rows)
        other.trials = self.trials[rows]
        return other

    def moments(self) -> tuple[Vector, Vector]:
        share, trials = Unwarped.of(LogitWarp(), self.mean, np.sqrt(self.variance)), self.trials
        within = trials * (share.mean * (1 - share.mean) - share.variance)
        return trials * share.mean, within.clip(min=0) + trials**2 * share.variance

    def _below(self, y: Vector, f: Vector) -> Vector:
        failures = self.trials[:, None] - y
        return np.where(failures > 0, betainc(failures.clip(min=1), y + 1, expit(-f)), 1.0)

    def _width(self, y: Vector) -> Vector:
        return np.asarray(np.sqrt(1 / (y + 1) + 1 / (self.trials - y).clip(min=1)))

    def draw(self, f: Vector, generator: np.random.Generator) -> Vector:
        return np.array(generator.binomial(self.trials[:, None].astype(int), expit(f)), float)


class Binomial(Likelihood):
    """Each of a row's trials succeeds with probability sigmoid(f)."""

    discrete, builtin_name = True, "binomial"
    function_is_mean, output_warp = True, LogitWarp()

    def log_prob(self, y: Tensor, f: Tensor, trials: Tensor | None = None) -> Tensor:
        failures, each = (1.0 if trials is None else trials) - y, nn.functional.logsigmoid
        return _log_ways(y, failures) + y * each(f) + failures * each(-f)

    def _by_trial(self, y: Tensor, one: Any, mean: Tensor, variance: Tensor) -> Tensor:
        """From what `one` gives for a single success and a single failure."""
        failures = self.column(TRIALS, y) - y
        success, failure = (one(torch.full_like(y, each), mean, variance) for each in (1.0, 0.0))
        found: Tensor = _log_ways(y, failures) + y * success + failures * failure
        return found

    def expected_log_prob(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._by_trial(y, Bernoulli().expected_log_prob, mean, variance)

    def log_prob_bound(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return self._by_trial(y, Bernoulli().log_prob_bound, mean, variance)

    def check_targets(self, y: Vector) -> None:
        check_counts(y, "binomial")
        trials = self.conditions.get(TRIALS, len(y))
        for row in np.flatnonzero(y > trials)[:1]:
            raise InputError(
                f"{y[row]:g} successes cannot come of {trials[row]:g} trials; give each row's "
                "number of trials as trials."
            )

    def _prior(self, y: Tensor, quantiles: Vector) -> tuple[Vector, float]:
        share = (y.sum() + 0.5) / (self.column(TRIALS, y).sum() + 1)
        logits = self.first_sites(y)[1].cpu().numpy().ravel()
        return np.array([float(share.logit())]), spread_of(logits) if np.ptp(logits) else 1.0

    def first_sites(self, y: Tensor) -> tuple[Tensor, Tensor]:
        successes, failures = y[:, None] + 0.5, (self.column(TRIALS, y) - y)[:, None] + 0.5
        return 1 / (1 / successes + 1 / failures), (successes / failures).log()

    def observations(self, mean: Vector, variance: Vector) -> Observations:
        return _Successes(mean, variance, self.conditions.get(TRIALS, len(mean)))


def _log_ways(successes: Tensor, failures: Tensor) -> Tensor:
    return (successes + failures + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
