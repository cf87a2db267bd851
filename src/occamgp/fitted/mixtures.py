"""Predictions that are mixtures of normals: over a GP's hyperparameters, or a deep GP's paths."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, ndtr, ndtri

from occamgp.runtime.threads import chunks
from occamgp.tables.table import Floats

SPAN, _STEPS = 8192, 60  # the first in rows


@dataclass(frozen=True)
class Mixture:
    """`means` and `deviations` are (n, K). The `weights` (K,) or (n, K) are by default equal."""

    means: Floats
    deviations: Floats
    weights: Floats | None = None

    def expectation(self, values: Floats) -> Floats:
        """(n,) of values (n, K)."""
        return np.asarray(np.average(values, axis=1, weights=self.weights))

    def moments(self) -> Floats:
        """(n, 2) the mean and the standard deviation."""
        mean = self.expectation(self.means)
        variance = self.expectation((self.means - mean[:, None]) ** 2 + self.deviations**2)
        return np.column_stack([mean, np.sqrt(variance)])

    def log_density(self, y: Floats) -> Floats:
        each = -0.5 * ((y[:, None] - self.means) / self.deviations) ** 2 - np.log(self.deviations)
        weights = 1 / each.shape[1] if self.weights is None else self.weights
        return np.asarray(logsumexp(each, axis=1, b=weights) - np.log(2 * np.pi) / 2)

    def cdf(self, y: Floats) -> Floats:
        return self.expectation(ndtr((y[:, None] - self.means) / self.deviations))

    def _quantile(self, probability: float) -> Floats:
        """By Newton's steps, or by halving where one would leave the bracket."""
        own = self.means + ndtri(probability) * self.deviations  # the mixture's lies among these
        low, high, found = own.min(axis=1), own.max(axis=1), self.expectation(own)
        rows = np.flatnonzero(low < high)
        weights = np.broadcast_to(
            1 / own.shape[1] if self.weights is None else self.weights, own.shape
        )
        for _ in range(_STEPS):
            here, deviations = found[rows], self.deviations[rows]
            z = ((here[:, None] - self.means[rows]) / deviations).clip(-40, 40)
            excess = np.sum(weights[rows] * ndtr(z), axis=1) - probability
            slope = np.sum(weights[rows] * np.exp(-(z**2) / 2) / deviations, axis=1) / np.sqrt(
                2 * np.pi
            )
            low[rows[excess < 0]], high[rows[excess >= 0]] = here[excess < 0], here[excess >= 0]
            with np.errstate(all="ignore"):
                step = here - excess / slope
            inside = (low[rows] <= step) & (step <= high[rows])
            found[rows] = np.where(inside, step, (low[rows] + high[rows]) / 2)
            if not len(rows := rows[np.abs(excess) > 1e-7 * min(probability, 1 - probability)]):
                break
        return found

    def quantiles(self, probabilities: Floats) -> Floats:
        """(n, Q)."""
        return np.column_stack([self._quantile(each) for each in probabilities])


class MixtureRows:
    """The `Distribution` at many rows, of which it holds the paths of one span at a time."""

    def __init__(self, mixture_at: Callable[[Floats], Mixture], encoded: Floats) -> None:
        self._spans, self.ignorance = chunks(len(encoded), SPAN), np.zeros(len(encoded))
        self._at = lru_cache(1)(lambda start: mixture_at(encoded[start : start + SPAN]))

    def _joined(self, wanted: Callable[[Mixture, slice], Floats]) -> Floats:
        return np.concatenate([wanted(self._at(span.start), span) for span in self._spans])

    def moments(self) -> tuple[Floats, Floats]:
        mean, std = self._joined(lambda each, _: each.moments()).T.copy()
        return mean, std

    def quantiles(self, probabilities: Floats) -> Floats:
        return self._joined(lambda each, _: each.quantiles(probabilities))

    def log_density(self, y: Floats) -> Floats:
        return self._joined(lambda each, span: each.log_density(y[span]))

    def tail_driven(self, mean: Floats) -> NDArray[np.bool_]:
        return np.zeros(len(mean), dtype=bool)
