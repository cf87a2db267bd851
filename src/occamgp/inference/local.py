"""Inference with no product of K, in a time that is nearly linear in the rows."""

import math
from dataclasses import replace

import torch

from occamgp.algebra import vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.posterior import LocalPosterior
from occamgp.evidence import Evidence
from occamgp.inference import costs, memory, sizes
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.inducing import SGPR
from occamgp.model.gp import GP


class LocalVecchia(Inference):
    """With no product of K, only inducing points bound y'Kh^-1 y. The estimate is Vecchia's."""

    name = "neighbours"

    def optimise(self, candidate: Candidate) -> None:
        data, count = self.data, self.policy.local_neighbours
        sample = min(len(data), self.policy.local_sample)
        model, self.cut_short = candidate.model(data), True
        if not self.budget.take(costs.search(model, sample, count)):
            return
        self._maximise(
            candidate,
            vecchia.coarse_to_fine(model, count, sample, sizes.strata(model, self.policy)),
            stage=f"optimising with {count} neighbours",
            cost=costs.conditionals(model, sample, count),
            gain=max(1.0, len(data) / sample),
        )

    def _nystrom(self, model: FiniteGP) -> Nystrom:
        """A few points for a loose bound; or many, if they promise to beat the neighbours."""
        policy, run = self.policy, self.run
        count = int(min(policy.local_inducing, memory.most_inducing(model.data)))
        if sizes.last_doubling(model, policy.local_neighbours, run) > policy.screened:
            most = policy.most_inducing, policy.local_neighbours
            level = sizes.inducing_count_on_a_sample(model, run, *most) or 0
            count = max(count, min(2 * level, sizes.most_inducing(model, policy)))
        while count > 16 and not self.budget.allows(2 * costs.nystrom(model, count), final=True):
            count //= 2
        self.budget.spend(costs.nystrom(model, count))
        among = min(policy.rows_per_point * count, policy.one_batch)
        rows = select_points(model.of(model.data.sample(among)), count)
        return Nystrom(model, rows, model.targets[:, None])

    def _affordable(self, model: FiniteGP) -> int:
        """How many neighbours every row can be given; 0 if even the fewest cost too much."""
        for count in (
            self.policy.local_neighbours,
            self.policy.search_neighbours,
            self.policy.fewest_neighbours,
        ):
            cost = costs.search(model, len(model), count)
            if self.budget.take(cost + costs.conditionals(model, len(model), count), final=True):
                return count
        return 0

    def infer(self, gp: GP) -> Inferred:
        model, most = self.model(gp), self.policy.prediction_neighbours
        wanted = sizes.neighbour_count(model, self.run, most, sampled=True)
        quadratic, logdet = math.nan, math.inf
        if count := self._affordable(model):
            self.budget.report(f"conditioning every row on {count} neighbours")
            quadratic, logdet = vecchia.terms_of_all(model, count)
        self.budget.report("computing the bound on all rows")
        nystrom = self._nystrom(model)
        weights, residuals, above = nystrom.fitted()
        found = Evidence(
            lower=model.evidence(above, min(logdet, nystrom.logdet_above())),
            upper=model.evidence(0.0, nystrom.logdet_below()),
            method=self.name,
        )
        found = model.with_rounding(found, residuals[:, 0] / model.noise)
        if count and found.lower > model.evidence(quadratic, logdet):
            # The inducing points then miss less than the neighbours do, and so predict better.
            return Inferred(
                gp=gp,
                evidence=replace(found, method=SGPR.name),
                posterior=nystrom.posterior(weights[:, 0].contiguous()),
                inducing=len(nystrom.rows),
                jitter=nystrom.jitter,
            )
        if count:
            estimate = min(max(model.evidence(quadratic, logdet), found.lower), found.upper)
            found = replace(found, estimate=estimate)
        posterior = LocalPosterior(
            centre=model.data.centre,
            inputs=model.data.inputs,
            weights=torch.zeros_like(model.targets),
            noise=model.noise,
            neighbours=sizes.prediction_neighbours(wanted, self.policy),
            residual=model.targets,
            strata=sizes.strata(model, self.policy),
        )
        return Inferred(gp=gp, evidence=found, posterior=posterior, neighbours=count)
