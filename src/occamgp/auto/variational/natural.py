"""Training on the SVGP bound under any likelihood."""

import itertools
import math
from contextlib import suppress
from typing import Any

from torch import Tensor

from occamgp.auto.candidate import Candidate
from occamgp.auto.variational.batches import Batch
from occamgp.auto.variational.bounds import SVGP, Bound, Outcome, Remembered
from occamgp.errors import NumericalError
from occamgp.gp import natural
from occamgp.gp.data import Data
from occamgp.gp.observed import Observed, Sites
from occamgp.gp.posterior import Posterior
from occamgp.gp.projection import Projection
from occamgp.optimise import Evaluation, Optimum
from occamgp.parameters import Vector

_ALWAYS_SWEPT = 3  # whatever the budget, or q would still be a guess


class Natural(Bound):
    """At each setting of the hyperparameters, q is converged anew."""

    _last: Remembered | None = None
    _sites: tuple[Data, Sites] | None = None

    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        sweeps = (self.functions * self._unit(candidate, count, n) for n in (rows, len(self.data)))
        return 40 * next(sweeps), 6 * next(sweeps)

    def _start(self, observed: Observed, projection: Projection) -> natural.Sweep:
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
    ) -> tuple[natural.Sweep, float]:
        observed, sweeps = self.observe(candidate, batch.data, point), itertools.count()
        cost = self.functions * self._unit(candidate, len(batch.inducing), len(batch.data))
        self.budget.spend(2 * cost)
        start = self._start(observed, Projection(observed.tiles, observed.points, batch.inducing))
        return natural.converge(
            start, gain, lambda: self.budget.take(cost, final=final) or next(sweeps) < _ALWAYS_SWEPT
        )

    def _remember(self, sweep: natural.Sweep, inducing: Tensor) -> list[Posterior]:
        self._last = Remembered.of(sweep.observed, sweep.posteriors(inducing))
        self._sites = sweep.observed.data, sweep.sites
        return self._last.posteriors

    def climb(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        best = -math.inf

        def evaluate(point: Vector) -> Evaluation:
            nonlocal best
            sweep, _ = self._solve(candidate, point, batch, options["gain"] / 20, final=False)
            if sweep.value > best:
                best = sweep.value
                self._remember(sweep, batch.inducing)
            return Evaluation(sweep.value, sweep.gradient())

        cost = 1.5 * self.functions * self._unit(candidate, len(batch.inducing), len(batch.data))
        return candidate.ascend(evaluate, self.budget, cost=cost, **options)

    def conclude(self, candidate: Candidate, inducing: Tensor) -> Outcome:
        batch = Batch(self.data, inducing)
        sweep, promise = self._solve(candidate, candidate.point, batch, self.gain / 50, final=True)
        return Outcome(
            value=sweep.value,
            evidence=sweep.observed.evidence(sweep.mean, sweep.variance, sweep.q.divergence, SVGP),
            posteriors=self._remember(sweep, inducing),
            jitter=sweep.projection.jitter,
            slack=0.5 * float(sweep.unexplained @ sweep.precisions.abs().sum(dim=1)),
            converged=promise < max(self.gain, 0.1),
        )
