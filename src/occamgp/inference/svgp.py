"""Sparse variational GPs (Hensman et al. 2013, 2015), under any likelihood."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import bounds, natural
from occamgp.algebra.nystrom import Nystrom
from occamgp.algebra.observed import Observed, Sites, observed_by
from occamgp.algebra.projection import Projection
from occamgp.errors import NumericalError
from occamgp.evidence import Evidence
from occamgp.inference import journal
from occamgp.inference.batches import Batch
from occamgp.inference.candidate import Candidate
from occamgp.inference.elbo import Elbo, ElboState, Remembered
from occamgp.inference.variational import Variational
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation, Optimum
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.budget import Record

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


def _and_safer(sites: Sites) -> list[Sites]:
    """Negative precisions may leave no valid q."""
    return [sites, Sites(*(each * (sites.precisions > 0) for each in sites))]


class NaturalElbo(Elbo):
    """At each setting of the hyperparameters, q is converged anew, from the best sites so far."""

    _best: tuple[Observed, Tensor, Sites] | None = None  # with their inducing rows
    _last: Remembered | None = None  # their posterior, once other rows have needed it

    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        sweeps = (self.functions * self._unit(candidate, count, n) for n in (rows, len(self.data)))
        return 40 * next(sweeps), 6 * next(sweeps)

    @property
    def copies(self) -> int:
        return 2 * self.functions

    @staticmethod
    def _projection(observed: Observed, inducing: Tensor) -> Projection:
        return Projection(observed.tiles, observed.points, inducing, room=observed.data.room)

    def _posterior(self, observed: Observed, inducing: Tensor, sites: Sites) -> Remembered | None:
        projection = self._projection(observed, inducing)
        for each in _and_safer(sites):
            with suppress(NumericalError):
                q = natural.exact_for(observed, projection, each)
                return Remembered.of(
                    observed, natural.posterior_of(q, projection, observed.data, inducing)
                )
        return None

    def _sites(self, observed: Observed) -> list[Sites]:
        if self._best is None:
            return []
        if self._best[0].data is observed.data:
            return _and_safer(self._best[2])
        self._last = self._last or self._posterior(*self._best)
        return [] if self._last is None else _and_safer(self._last.sites(observed))

    def _solve(
        self,
        candidate: Candidate,
        observed: Observed,
        inducing: Tensor,
        gain: float,
        *,
        final: bool,
    ) -> tuple[natural.NaturalPass, float]:
        cost = self.functions * self._unit(candidate, len(inducing), len(observed))
        self.budget.spend(2 * cost)
        projection, sweeps = self._projection(observed, inducing), itertools.count()

        for sites in self._sites(observed):
            with suppress(NumericalError):
                start = natural.from_sites(observed, projection, sites)
                break
        else:
            start = natural.from_sites(observed, projection, observed.first_sites())
        return natural.converge(
            start, gain, lambda: self.budget.take(cost, final=final) or next(sweeps) < _ALWAYS_SWEPT
        )

    def optimise(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        best, gain = -math.inf, options["gain"] / 20

        def evaluate(point: Vector) -> Evaluation:
            nonlocal best
            observed = observed_by(gp := candidate.gp_at(point), batch.data)

            def compute() -> Record:
                sweep, _ = self._solve(candidate, observed, batch.inducing, gain, final=False)
                sites = torch.stack(sweep.sites).cpu().numpy()
                return {"found": np.append(sweep.value, sweep.gradient()), "sites": sites}

            record = journal.step(self.budget, gp, observed, compute)
            value, sites = float(record["found"][0]), observed.offsets.new_tensor(record["sites"])
            if (reached := replace(candidate, point=point, value=value).log_posterior) > best:
                best, self._best, self._last = (
                    reached,
                    (observed, batch.inducing, Sites(*sites)),
                    None,
                )
            return Evaluation(value, record["found"][1:].copy())

        cost = 1.5 * self.functions * self._unit(candidate, len(batch.inducing), len(batch.data))
        return candidate.maximise(evaluate, self.budget, cost=cost, **options)

    def evaluate(self, candidate: Candidate, inducing: Tensor) -> ElboState:
        observed, live = observed_by(candidate.gp, self.data), []

        def compute() -> Record:
            sweep, promise = self._solve(candidate, observed, inducing, self.gain / 50, final=True)
            live.append(sweep)
            return {"natural": sweep.q.natural.cpu().numpy(), "promise": np.array([promise])}

        record = journal.step(self.budget, candidate.gp, observed, compute)
        if not live:
            q = natural.Gaussians(observed.offsets.new_tensor(record["natural"]))
            live.append(natural.NaturalPass(observed, self._projection(observed, inducing), q))
        (sweep,) = live
        posterior = natural.posterior_of(sweep.q, sweep.projection, self.data, inducing)
        self._best, self._last = (
            (observed, inducing, sweep.sites),
            Remembered.of(observed, posterior),
        )
        slack = 0.5 * float(sweep.unexplained @ sweep.precisions.abs().sum(dim=1))
        return ElboState(
            value=sweep.value,
            evidence=observed.evidence(sweep.mean, sweep.variance, sweep.q.divergence, SVGP.name),
            posterior=posterior,
            jitter=sweep.projection.jitter,
            slack=ranks.agreed_float(slack),
            converged=record["promise"][0] < max(self.gain, 0.1),
        )


class SVGP(Variational):
    name = "svgp"

    def _elbo_kind(self, gp: GP) -> type[Elbo]:
        return CollapsedElbo if gp.likelihood.is_conjugate else NaturalElbo
