"""One distribution over several targets that share a posterior."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from occamgp.fitted.averaged import MixturePredictive, MixturePredictor
from occamgp.fitted.prediction import Predictive, Predictor
from occamgp.likelihoods.warps import Unwarped
from occamgp.runtime import threads
from occamgp.tables.table import Floats


@dataclass(frozen=True)
class Jointly(Predictive):
    """Of T n values, a target at a time. `parts` are each target's own, with variances."""

    parts: list[Predictive]

    def unwarped(self, values: Floats) -> Floats:
        pairs = zip(self.parts, np.split(values, len(self.parts)), strict=True)
        return np.concatenate([each.unwarped(own) for each, own in pairs])

    def moments(self) -> tuple[Floats, Floats]:
        each = [Unwarped.of(p.warp, p.centre, np.sqrt(p.spread), joint=True) for p in self.parts]
        found = Unwarped(
            *map(np.concatenate, zip(*(vars(own).values() for own in each), strict=True))
        )
        scale = np.where(self._deviation > 0, self._deviation, 1.0)
        mean = np.concatenate([p.moments()[0] for p in self.parts])
        return mean, found.covariance((self.spread / np.outer(scale, scale)).clip(-1, 1))


def _jointly(predictors: list[Predictor], encoded: Floats, *, latent: bool) -> Jointly:
    parts = [each.predictive(encoded, "variance", latent=latent) for each in predictors]
    tiles, posterior = predictors[0].tiles, predictors[0].target.function
    with threads.team():
        points = tiles.points(torch.cat([each.inputs(encoded) for each in predictors]))
        covariance = posterior.covariance(tiles, points).cpu().numpy()
    np.fill_diagonal(covariance, np.concatenate([each.spread for each in parts]))  # with any noise
    return Jointly(np.concatenate([p.centre for p in parts]), covariance, None, np.empty(0), parts)


def across_targets(predictors: list[MixturePredictor], encoded: Floats, *, latent: bool) -> Any:
    """It has `moments` and `samples`. The targets' mixtures have the same components."""

    def of(number: int, _: slice) -> Predictive:
        return _jointly([each.parts[number][1] for each in predictors], encoded, latent=latent)

    return MixturePredictive(predictors[0].weights, of, len(predictors) * len(encoded), joint=True)
