"""Inference by a dense Cholesky factorisation."""

from occamgp.auto import costs
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Method
from occamgp.gp import exact
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.posterior import ExactPosterior


class Exact(Method):
    def train(self, candidate: Candidate, data: Data) -> None:
        cost = 3 * costs.cholesky(candidate.model(data))
        stage, gain = "optimising the exact evidence", max(1e-3, 2e-5 * len(data))
        self._climb(candidate, data, exact.objective, stage=stage, cost=cost, gain=gain)

    def conclude(self, model: Model) -> Conclusion:
        self.budget.spend(costs.cholesky(model))
        evidence, weights = exact.evidence(model)
        data = model.data
        posterior = ExactPosterior(
            centre=data.centre, inputs=data.inputs, weights=weights, noise=model.noise
        )
        return Conclusion(evidence, posterior)
