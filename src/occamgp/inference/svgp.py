"""Sparse variational GPs (Hensman et al. 2013, 2015), under any likelihood."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from occamgp.algebra import bounds, natural
from occamgp.algebra.nystrom import Nystrom
from occamgp.algebra.observed import Observed, Sites, observed_by
from occamgp.algebra.posterior import Posterior
from occamgp.algebra.projection import Projection
from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.inference.batches import Batch
from occamgp.inference.candidate import Candidate
from occamgp.inference.elbo import Elbo, ElboState, Remembered
from occamgp.inference.variational import Variational
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation, Optimum
from occamgp.parameters import Vector

_ALWAYS_SWEPT = 3  # whatever the budget, or q would still be a guess


class CollapsedElbo(Elbo):
    """SVGP with Gaussian noise: one natural-gradient step is exact, which gives Titsias's bound."""

    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        return 12 * self._unit(candidate, count, rows), self._unit(candidate, count, len(self.data))

    def optimise(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        objective = partial(bounds.svgp_objective, rows=batch.inducing)
        # With many points the curvature costs a third of a step; BFGS updates then do as well.
        options["curvatures"] = math.inf if len(batch.inducing) <= self.policy.first_inducing else 1
        cost = 2 * self._unit(candidate, len(batch.inducing), len(batch.data))
        return candidate.optimise(batch.data, objective, self.budget, cost=cost, **options)

    def value(self, candidate: Candidate, batch: Batch) -> float:
        self.budget.spend(self._unit(candidate, len(batch.inducing), len(batch.data)))
        model = candidate.model(batch.data)
        try:
            nystrom = Nystrom(model, batch.inducing)
        except NumericalError:
            return -math.inf
        return model.evidence(
            nystrom.quadratic(model.targets), nystrom.logdet_above(per_point=False)
        )

    def evaluate(self, candidate: Candidate, inducing: Tensor) -> ElboState:
        self.budget.spend(self._unit(candidate, len(inducing), len(self.data)))
        model = candidate.model(self.data)
        nystrom = Nystrom(model, inducing, model.targets[:, None])
        weights, residuals, quadratic = nystrom.fitted()
        value = model.evidence(quadratic, nystrom.logdet_above(per_point=False))
        evidence = Evidence(lower=value, elbo=value, elbo_stderr=0.0, method=SVGP.name)
        return ElboState(
            value=value,
            evidence=model.with_rounding(evidence, residuals[:, 0] / model.noise),
            posterior=nystrom.posterior(weights[:, 0].contiguous()),
            jitter=nystrom.jitter,
            slack=0.5 * float(nystrom.excess.sum()),
        )


class NaturalElbo(Elbo):
    """At each setting of the hyperparameters, q is converged anew."""

    _last: Remembered | None = None
    _sites: tuple[Dataset, Sites] | None = None

    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        sweeps = (self.functions * self._unit(candidate, count, n) for n in (rows, len(self.data)))
        return 40 * next(sweeps), 6 * next(sweeps)

    def _start(self, observed: Observed, projection: Projection) -> natural.NaturalPass:
        """From the best sites so far; if those give no valid q, from safer ones."""
        sites = None
        if self._sites is not None and self._sites[0] is observed.data:
            sites = self._sites[1]
        elif self._last is not None:
            sites = self._last.sites(observed)
        if sites is not None:
            for kept in (True, sites.precisions > 0):
                with suppress(NumericalError):
                    return natural.from_sites(
                        observed, projection, Sites(*(s * kept for s in sites))
                    )
        return natural.from_sites(observed, projection, observed.first_sites())

    def _solve(
        self, candidate: Candidate, point: Vector, batch: Batch, gain: float, *, final: bool
    ) -> tuple[natural.NaturalPass, float]:
        observed, sweeps = observed_by(candidate.gp_at(point), batch.data), itertools.count()
        cost = self.functions * self._unit(candidate, len(batch.inducing), len(batch.data))
        self.budget.spend(2 * cost)
        start = self._start(observed, Projection(observed.tiles, observed.points, batch.inducing))
        return natural.converge(
            start, gain, lambda: self.budget.take(cost, final=final) or next(sweeps) < _ALWAYS_SWEPT
        )

    def _remember(self, sweep: natural.NaturalPass, inducing: Tensor) -> Posterior:
        self._last = Remembered.of(sweep.observed, sweep.posterior(inducing))
        self._sites = sweep.observed.data, sweep.sites
        return self._last.posterior

    def optimise(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        best = -math.inf

        def evaluate(point: Vector) -> Evaluation:
            nonlocal best
            sweep, _ = self._solve(candidate, point, batch, options["gain"] / 20, final=False)
            if (reached := replace(candidate, point=point, value=sweep.value).log_posterior) > best:
                best = reached
                self._remember(sweep, batch.inducing)
            return Evaluation(sweep.value, sweep.gradient())

        cost = 1.5 * self.functions * self._unit(candidate, len(batch.inducing), len(batch.data))
        return candidate.maximise(evaluate, self.budget, cost=cost, **options)

    def evaluate(self, candidate: Candidate, inducing: Tensor) -> ElboState:
        batch = Batch(self.data, inducing)
        sweep, promise = self._solve(candidate, candidate.point, batch, self.gain / 50, final=True)
        return ElboState(
            value=sweep.value,
            evidence=sweep.observed.evidence(
                sweep.mean, sweep.variance, sweep.q.divergence, SVGP.name
            ),
            posterior=self._remember(sweep, inducing),
            jitter=sweep.projection.jitter,
            slack=0.5 * float(sweep.unexplained @ sweep.precisions.abs().sum(dim=1)),
            converged=promise < max(self.gain, 0.1),
        )


class SVGP(Variational):
    name = "svgp"

    def _elbo_kind(self, gp: GP) -> type[Elbo]:
        return CollapsedElbo if gp.likelihood.is_conjugate else NaturalElbo
