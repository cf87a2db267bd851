"""Training on the inverse-free bound, in which no step factorises or solves."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import inverse_free
from occamgp.algebra.inverse_free import Relaxed, Root
from occamgp.algebra.observed import GaussianRows, Observed, observed_by
from occamgp.inference.batches import Batch
from occamgp.inference.candidate import Candidate
from occamgp.inference.elbo import Elbo, ElboState, Remembered
from occamgp.inference.ties import Ties, penalised
from occamgp.inference.variational import Variational
from occamgp.model.gp import GP
from occamgp.model.priors import Hyperprior
from occamgp.numerics.optimise import Evaluation, Optimum, maximise_many
from occamgp.parameters import Vector, flatten

_TRAINING_TOLERANCE, _FINAL_TOLERANCE = 1e-5, 1e-10  # of W - I
_NOISES = (1e-10, 1e8)  # St, in prior variances
_STEPS_PER_EVALUATION = 10  # this optimiser's, for each that the others are allowed


@dataclass(frozen=True, eq=False)
class _State:
    """mt and St, each (M, C), at these inducing rows, and each function's R."""

    inducing: Tensor
    values: Tensor
    noises: Tensor
    roots: list[Tensor | None]


class RelaxedElbo(Elbo):
    """The hyperparameters and q move together. Before each step, R is iterated to convergence."""

    optimises_q = True
    _state: _State | None = None
    _last: Remembered | None = None

    def _root(self, matrix: Tensor, start: Tensor | None, tolerance: float) -> Root:
        return inverse_free.refine(matrix, start, tolerance)

    def select(self, candidate: Candidate, count: int, rows: int) -> Tensor:
        observed = observed_by(candidate.gp, self.data.sample(rows))
        return inverse_free.spread_points(observed.tiles, observed.points, count)

    def _cost(self, candidate: Candidate, count: int, rows: int) -> float:
        return self.functions * (3 * self._unit(candidate, count, rows) + 12.0 * count**3)

    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        return 60 * self._cost(candidate, count, rows), self._cost(candidate, count, len(self.data))

    def _start(self, observed: Observed, inducing: Tensor) -> _State:
        if self._state is not None and self._state.inducing is inducing:
            return self._state
        sites = observed.first_sites() if self._last is None else self._last.sites(observed)
        if not math.isfinite(float(sites.precisions.sum() + sites.shifts.sum())):
            sites = observed.first_sites()
        values, noises = inverse_free.gathered(observed, inducing, sites)
        prior = float(observed.tiles.diag(observed.points[inducing]).max())
        noises = noises.clamp(min=_NOISES[0] * prior)
        return _State(inducing, values, noises, [None] * self.functions)

    def _relaxed(
        self, observed: Observed, state: _State, tolerance: float
    ) -> tuple[Relaxed, _State]:
        inducing = observed.points[state.inducing]
        covariance = observed.tiles.block(inducing, inducing)
        roots = [
            self._root(covariance + torch.diag(noises), start, tolerance)
            for noises, start in zip(state.noises.T, state.roots, strict=True)
        ]
        self.budget.spend(3.0 * len(inducing) ** 3 * sum(root.steps for root in roots))
        found = Relaxed(observed, state.inducing, state.values, state.noises, roots)
        return found, replace(state, roots=[root.lower for root in roots])

    def _joined(self, candidate: Candidate, observed: Observed, state: _State) -> Candidate:
        """With mt and log St after the hyperparameters, each in steps that gain about alike."""
        own, (low, high), size = candidate.point, candidate.bounds, state.values.numel()
        ties = candidate.ties or Ties(np.arange(len(own)), own)
        extra = flatten([state.values, state.noises.log()])
        prior, variance = (
            candidate.prior,
            float(observed.tiles.diag(observed.points[state.inducing]).max()),
        )
        lowest, highest = (np.full(size, math.log(variance * limit)) for limit in _NOISES)
        steps = [
            ties.steps * np.full(len(own), (size * observed.data.rows) ** -0.25),
            flatten([state.noises.clamp(max=variance).sqrt()]),
            np.full(size, 1.5),
        ]
        return Candidate(
            candidate.template,
            np.append(own, extra),
            (
                np.concatenate([low, np.full(size, -np.inf), lowest]),
                np.concatenate([high, np.full(size, np.inf), highest]),
            ),
            Ties(
                np.append(ties.labels, len(own) + np.arange(2 * size)),
                np.append(ties.offset, extra),
                np.concatenate(steps),
            ),
            prior
            and Hyperprior(
                np.append(prior.centre, extra),
                np.append(prior.spread, np.full(2 * size, np.inf)),
                np.pad(prior.levels, [(0, 2 * size), (0, 0)]),
                np.append(prior.powers, np.ones(2 * size)),
            ),
        )

    def optimise(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        observed, count = observed_by(candidate.gp, batch.data), len(candidate.point)
        self._state = self._start(observed, batch.inducing)
        joined, best = self._joined(candidate, observed, self._state), -math.inf

        def evaluate(point: Vector) -> Evaluation:
            nonlocal best
            assert self._state is not None
            observed = observed_by(candidate.gp_at(point[:count]), batch.data)
            values, logarithms = observed.offsets.new_tensor(point[count:]).view(
                2, -1, self.functions
            )
            state = replace(self._state, values=values, noises=logarithms.exp())
            relaxed, state = self._relaxed(observed, state, _TRAINING_TOLERANCE)
            own = Evaluation(relaxed.value, relaxed.gradient[:count])
            if isinstance(observed, GaussianRows):
                own = penalised(own, point[:count], observed.model)
            if (
                reached := replace(candidate, point=point[:count], value=own.value).log_posterior
            ) > best:
                best, self._state = reached, state
                self._last = Remembered.of(observed, relaxed.posterior())
                candidate.point, candidate.value = point[:count], own.value
                candidate.gradient = own.gradient
            return Evaluation(own.value, np.append(own.gradient, relaxed.gradient[count:]))

        options["most"] *= _STEPS_PER_EVALUATION
        cost = self._cost(candidate, len(batch.inducing), len(batch.data))
        return joined.maximise(evaluate, self.budget, cost=cost, optimiser=maximise_many, **options)

    def evaluate(self, candidate: Candidate, inducing: Tensor) -> ElboState:
        self.budget.spend(self._cost(candidate, len(inducing), len(self.data)))
        observed = observed_by(candidate.gp, self.data)
        found, _ = self._relaxed(observed, self._start(observed, inducing), _FINAL_TOLERANCE)
        evidence = observed.evidence(found.mean, found.variance, found.divergence, InverseFree.name)
        return ElboState(found.value, evidence, found.posterior(), jitter=0.0, slack=math.inf)


class InverseFree(Variational):
    """Van der Wilk, Artemev and Hensman (2022)."""

    name, factorises = "inverse_free", False

    def _elbo_kind(self, gp: GP) -> type[Elbo]:
        return RelaxedElbo
