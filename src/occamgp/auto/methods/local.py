"""Inference from neighbours alone, in a time that is nearly linear in the rows."""

import math
from dataclasses import replace
from functools import partial

import torch

from occamgp.auto import costs, memory, sizes
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Method
from occamgp.evidence import Evidence
from occamgp.gp import neighbours
from occamgp.gp.data import Data
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.model import Model
from occamgp.gp.posterior import LocalPosterior

_SAMPLE, _NEIGHBOURS = 16_000, 63
_MOST_INDUCING, _ROWS_PER_POINT = 512, 16


class Local(Method):
    """With no product of K, only inducing points bound y'Kh^-1 y. The estimate is Vecchia's."""

    def train(self, candidate: Candidate, data: Data) -> None:
        model, self.cut_short = candidate.model(data), True
        if not self.budget.take(costs.search(model, _SAMPLE, _NEIGHBOURS)):
            return
        index = neighbours.find_neighbours(model.tiles, model.points, _NEIGHBOURS, _SAMPLE)
        self._climb(
            candidate,
            data,
            partial(neighbours.likelihood, index=index),
            stage=f"optimising with {_NEIGHBOURS} neighbours",
            cost=costs.conditionals(model, _SAMPLE, _NEIGHBOURS),
            gain=max(1.0, len(data) / _SAMPLE),
        )

    def _low_rank(self, model: Model) -> LowRank:
        count = int(min(_MOST_INDUCING, memory.most_inducing(model.data)))
        while count > 16 and not self.budget.allows(3 * costs.low_rank(model, count), final=True):
            count //= 2
        self.budget.spend(costs.low_rank(model, count))
        rows = select_points(model.of(model.data.sample(_ROWS_PER_POINT * count)), count)
        return LowRank(model, rows, model.targets[:, None])

    def _affordable(self, model: Model) -> int:
        """How many neighbours every row can be given; 0 if even the fewest cost too much."""
        for count in (_NEIGHBOURS, 31, sizes.FEWEST_NEIGHBOURS):
            cost = costs.search(model, len(model), count)
            if self.budget.take(cost + costs.conditionals(model, len(model), count), final=True):
                return count
        return 0

    def conclude(self, model: Model) -> Conclusion:
        allowed, most = self.settings.allowed(model.data), sizes.MOST_FOR_PREDICTION
        wanted = sizes.neighbour_count(model, allowed, self.budget, most, sampled=True)
        quadratic, logdet = math.nan, math.inf
        if count := self._affordable(model):
            self.budget.report(f"conditioning every row on {count} neighbours")
            quadratic, logdet = neighbours.terms_of_all(model, count)
        self.budget.report("computing the bound on all rows")
        low_rank = self._low_rank(model)
        _, residuals, above = low_rank.fitted()
        found = Evidence(
            lower=model.evidence(above, min(logdet, low_rank.logdet_above())),
            upper=model.evidence(0.0, low_rank.logdet_below()),
            method="neighbours",
        )
        found = model.with_rounding(found, residuals[:, 0] / model.noise)
        if count:
            estimate = min(max(model.evidence(quadratic, logdet), found.lower), found.upper)
            found = replace(found, estimate=estimate)
        posterior = LocalPosterior(
            centre=model.data.centre,
            inputs=model.data.inputs,
            weights=torch.zeros_like(model.targets),
            noise=model.noise,
            neighbours=min(max(wanted, sizes.CHEAP_NEIGHBOURS), most),
            residual=model.targets,
        )
        return Conclusion(found, posterior, neighbours=count)
