"""Inference by a dense Cholesky factorisation."""

from torch import Tensor

from occamgp.auto import costs
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Method, Settings
from occamgp.gp import exact
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.posterior import ExactPosterior


class Exact(Method):
    """`leading` is the first rows' Cholesky factor, for the first model that is concluded."""

    def __init__(self, settings: Settings, leading: Tensor | None = None) -> None:
        super().__init__(settings)
        self._leading = leading

    def train(self, candidate: Candidate, data: Data) -> None:
        cost = 3 * costs.cholesky(candidate.model(data))
        stage, gain = "optimising the exact evidence", max(1e-3, 2e-5 * len(data))
        self._climb(candidate, data, exact.objective, stage=stage, cost=cost, gain=gain)

    def conclude(self, model: Model) -> Conclusion:
        self.budget.spend(costs.cholesky(model))
        leading, self._leading, factor = self._leading, None, None
        if leading is not None:
            factor = exact.extend(leading, model.tiles, model.points, model.noise)
        evidence, weights = exact.evidence(model, factor)
        data = model.data
        posterior = ExactPosterior(
            centre=data.centre, inputs=data.inputs, weights=weights, noise=model.noise
        )
        if factor is not None:
            posterior.cholesky(model.tiles, factor)
        return Conclusion(evidence, posterior)
