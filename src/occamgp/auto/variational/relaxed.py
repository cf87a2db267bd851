"""Training on the inverse-free bound, in which no step factorises or solves."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.auto.candidate import Candidate
from occamgp.auto.restraints import Ties, penalised
from occamgp.auto.variational.batches import Batch
from occamgp.auto.variational.bounds import INVERSE_FREE, Bound, Outcome, Remembered
from occamgp.gp import inverse_free
from occamgp.gp.inverse_free import Relaxed, Root
from occamgp.gp.observed import GaussianRows, Observed
from occamgp.optimise import Evaluation, Optimum, maximise_many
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


class InverseFree(Bound):
    """The hyperparameters and q climb together. Before each step, R is iterated to convergence."""

    climbs_q = True
    _state: _State | None = None
    _last: Remembered | None = None

    def _root(self, matrix: Tensor, start: Tensor | None, tolerance: float) -> Root:
        return inverse_free.refine(matrix, start, tolerance)

    def select(self, candidate: Candidate, count: int, rows: int) -> Tensor:
        observed = self.observe(candidate, self.data.sample(rows), candidate.point)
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

    def _evaluate(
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
        prior = float(observed.tiles.diag(observed.points[state.inducing]).max())
        lowest, highest = (np.full(size, math.log(prior * limit)) for limit in _NOISES)
        steps = [
            ties.steps * np.full(len(own), (size * observed.data.rows) ** -0.25),
            flatten([state.noises.clamp(max=prior).sqrt()]),
            np.full(size, 1.5),
        ]
        return Candidate(
            candidate.kernel,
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
        )

    def climb(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        observed, count = self.observe(candidate, batch.data, candidate.point), len(candidate.point)
        self._state = self._start(observed, batch.inducing)
        joined, best = self._joined(candidate, observed, self._state), -math.inf

        def evaluate(point: Vector) -> Evaluation:
            nonlocal best
            assert self._state is not None
            observed = self.observe(candidate, batch.data, point[:count])
            values, logarithms = observed.offsets.new_tensor(point[count:]).view(
                2, -1, self.functions
            )
            state = replace(self._state, values=values, noises=logarithms.exp())
            relaxed, state = self._evaluate(observed, state, _TRAINING_TOLERANCE)
            own = Evaluation(relaxed.value, relaxed.gradient[:count])
            if isinstance(observed, GaussianRows):
                own = penalised(own, point[:count], observed.model)
            if own.value > best:
                best, self._state = own.value, state
                self._last = Remembered.of(observed, relaxed.posteriors())
                candidate.point, candidate.value = point[:count], own.value
                candidate.gradient = own.gradient
            return Evaluation(own.value, np.append(own.gradient, relaxed.gradient[count:]))

        options["most"] *= _STEPS_PER_EVALUATION
        cost = self._cost(candidate, len(batch.inducing), len(batch.data))
        return joined.ascend(evaluate, self.budget, cost=cost, optimiser=maximise_many, **options)

    def conclude(self, candidate: Candidate, inducing: Tensor) -> Outcome:
        self.budget.spend(self._cost(candidate, len(inducing), len(self.data)))
        observed = self.observe(candidate, self.data, candidate.point)
        found, _ = self._evaluate(observed, self._start(observed, inducing), _FINAL_TOLERANCE)
        evidence = observed.evidence(found.mean, found.variance, found.divergence, INVERSE_FREE)
        return Outcome(found.value, evidence, found.posteriors(), jitter=0.0, slack=math.inf)
