"""One target's predictions, averaged over the settings of its hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occamgp.fitted.mixtures import SPAN, Mixture
from occamgp.fitted.model import Spread
from occamgp.fitted.prediction import Predictive, Predictor
from occamgp.fitted.target import TargetModel
from occamgp.tables.table import Floats


@dataclass(frozen=True, eq=False)
class MixturePredictive:
    """The `Distribution` at n rows. It holds every component's only for one span of them at a time.

    Attributes:
        of: A component's, by its number and for a span of the rows.
        joint: Whether those have a covariance, and then there is one span.
    """

    weights: Floats
    of: Callable[[int, slice], Predictive]
    rows: int
    joint: bool

    @cached_property
    def _in_span(self) -> Callable[[int], list[Predictive]]:
        count = len(self.weights)
        return lru_cache(1)(lambda at: [self.of(k, slice(at, at + SPAN)) for k in range(count)])

    def _joined(self, wanted: Callable[[list[Predictive]], Floats]) -> Floats:
        return np.concatenate(
            [wanted(self._in_span(at)) for at in range(0, max(1, self.rows), SPAN)]
        )

    @property
    def ignorance(self) -> Floats:
        return self._joined(lambda parts: self.weights @ [each.ignorance for each in parts])

    def moments(self) -> tuple[Floats, Floats]:
        if not self.joint:
            mean, std = self._joined(self._marginal_moments).T.copy()
            return mean, std
        means, within = np.empty((len(self.weights), self.rows)), np.zeros((self.rows, self.rows))
        for k, weight in enumerate(self.weights):
            means[k], covariance = self.of(k, slice(None)).moments()
            within += weight * covariance
        mean = self.weights @ means
        return mean, within + (self.weights * (means - mean).T) @ (means - mean)

    def _marginal_moments(self, parts: list[Predictive]) -> Floats:
        means, deviations = np.transpose([each.moments() for each in parts], (1, 2, 0))
        return Mixture(means, deviations, self.weights).moments()

    def quantiles(self, probabilities: Floats) -> Floats:
        def of_span(parts: list[Predictive]) -> Floats:
            means, variances = np.transpose(
                [(each.centre, each.spread) for each in parts], (1, 2, 0)
            )
            found = Mixture(means, np.sqrt(variances + 1e-300), self.weights).quantiles(
                probabilities
            )
            return parts[0].unwarped(found)

        return self._joined(of_span)

    def tail_driven(self, mean: Floats) -> NDArray[np.bool_]:
        if self.joint or self._in_span(0)[0].warp is None:
            return np.zeros(self.rows, dtype=bool)
        low, high = self.quantiles(np.array([0.1, 0.9])).T
        outside = np.maximum(low - mean, mean - high) > 1e-9 * np.abs(mean)
        return np.asarray(outside & (high > self._in_span(0)[0].least))

    def samples(self, generator: np.random.Generator, count: int) -> Floats:
        chosen, found = (
            generator.choice(len(self.weights), count, p=self.weights),
            np.empty((self.rows, count)),
        )
        for k, times in zip(*np.unique(chosen, return_counts=True), strict=True):
            found[:, chosen == k] = self.of(k, slice(None)).samples(generator, times)
        return found


class MixturePredictor:
    """As `Predictor`, which each of its `parts` is; `mode` is that of the fitted values."""

    def __init__(self, target: TargetModel) -> None:
        self.target, self.mode = target, Predictor(target)
        found = target.parts() if target.components else []
        self.parts = [(weight, Predictor(each)) for weight, each in found] or [(1.0, self.mode)]
        self.weights = np.array([weight for weight, _ in self.parts])

    def mean(self, encoded: Floats) -> Floats:
        """Before any warp is undone."""
        return np.asarray(sum(weight * each.mean(encoded) for weight, each in self.parts))

    def one_row(self, row: Floats, *, std: bool, latent: bool) -> Any:
        found = [each.one_row(row, std=std, latent=latent) for _, each in self.parts]
        if len(found) == 1 or any(each is None for each in found):
            return found[0] if len(found) == 1 else None
        if not std:
            return self.weights @ found
        means, deviations = np.transpose(found, (1, 2, 0))
        return tuple(Mixture(means, deviations, self.weights).moments().T)

    def predictive(
        self, encoded: Floats, spread: Spread, *, latent: bool, known: Floats | None = None
    ) -> Predictive | MixturePredictive:
        def of(number: int, span: slice) -> Predictive:
            given = None if known is None else known[span]
            return self.parts[number][1].predictive(
                encoded[span], spread, latent=latent, known=given
            )

        if len(self.parts) == 1:
            return of(0, slice(None))
        return MixturePredictive(self.weights, of, len(encoded), joint=spread == "covariance")
