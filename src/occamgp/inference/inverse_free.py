"""Training on the inverse-free bound, in which no step factorises or solves."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import inverse_free, probed
from occamgp.algebra.inverse_free import Relaxed, Root
from occamgp.algebra.observed import GaussianRows, Observed, observed_by
from occamgp.algebra.probed import HeldRoot
from occamgp.inference.batches import Batch
from occamgp.inference.candidate import Candidate
from occamgp.inference.elbo import Elbo, ElboState, Remembered
from occamgp.inference.ties import Ties, penalised
from occamgp.inference.variational import Variational
from occamgp.model.gp import GP
from occamgp.model.priors import Hyperprior
from occamgp.numerics.optimise import Evaluation, Optimum, ascend, maximise_many
from occamgp.parameters import Vector, flatten
from occamgp.runtime import ranks

_TRAINING_TOLERANCE, _FINAL_TOLERANCE = 1e-5, 1e-10  # of W - I
_HELD_TOLERANCE, _PROBES = 0.05, 16
_RATE = 0.25  # of Adam, in steps that each change the bound by about a nat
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
        each, evaluating = (self._cost(candidate, count, n) for n in (rows, len(self.data)))
        if self._is_probed(count, rows):
            return 2 * each + self.policy.probed_steps * self._step_cost(
                candidate, count
            ), evaluating
        return 60 * each, evaluating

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

    def _is_probed(self, count: int, rows: int) -> bool:
        return count >= self.policy.probed_from and rows > 2 * self.policy.probed_rows

    def _step_cost(self, candidate: Candidate, count: int) -> float:
        return (
            4 * self.functions * self._unit(candidate, count, 0) * self.policy.probed_rows / count
        )

    def _by_minibatches(
        self, candidate: Candidate, joined: Candidate, batch: Batch, stage: str
    ) -> Vector:
        """Adam's steps of M^2 each. R is renewed so seldom that it costs no more."""
        assert self._state is not None and joined.ties is not None
        data, ties, prior, starts = batch.data, joined.ties, joined.free_prior, self._state.roots
        own, size, rows = len(candidate.point), len(batch.inducing), self.policy.probed_rows
        generator, roots = np.random.default_rng([self._seed, 11]), list[HeldRoot]()

        def slopes(step: int, free: Vector) -> Vector | None:
            if not self.budget.take(self._step_cost(candidate, size)):
                return None
            self.budget.report(stage)
            point = ties.expand(free)
            some = data.take(
                torch.from_numpy(generator.choice(len(data), rows, replace=False)).to(
                    batch.inducing.device
                )
            )
            some = some.weighted(torch.full_like(some.targets, len(data) / rows))
            observed = observed_by(candidate.gp_at(point[:own]), some)
            values, noises = some.targets.new_tensor(point[own:]).view(2, -1, self.functions)
            inducing, noises = observed.tiles.points(data.inputs[batch.inducing]), noises.exp()
            if step % math.ceil(2 * size / rows) == 0:
                kernel, known = observed.tiles.block(inducing, inducing), [r.lower for r in roots]
                roots[:] = (
                    HeldRoot.of(self._root(kernel + torch.diag(each), start, _HELD_TOLERANCE).lower)
                    for each, start in zip(noises.T, known or starts, strict=True)
                )
            probes = values.new_tensor(generator.choice([-1.0, 1.0], (_PROBES, size)))
            found = probed.gradient(observed, inducing, values, noises, roots, probes)
            if isinstance(observed, GaussianRows):
                found[:own] = penalised(
                    Evaluation(0.0, found[:own]), point[:own], observed.model
                ).gradient
            found = ranks.agreed(
                torch.from_numpy(ties.reduce_evaluation(Evaluation(0.0, found)).gradient)
            ).numpy()
            return found if prior is None else found + prior.gradient(free)

        steps = self.policy.probed_steps
        return ties.expand(ascend(slopes, joined.free_point, joined.free_bounds, steps, _RATE))

    def optimise(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        observed, count = observed_by(candidate.gp, batch.data), len(candidate.point)
        self._state = self._start(observed, batch.inducing)
        joined, best = self._joined(candidate, observed, self._state), -math.inf
        cost = self._cost(candidate, len(batch.inducing), len(batch.data))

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

        if options["most"] > 1 and self._is_probed(len(batch.inducing), len(batch.data)):
            options["most"] = 1
            found = joined.maximise(
                evaluate, self.budget, cost=cost, optimiser=maximise_many, **options
            )
            if found is None:
                return None
            joined.point = self._by_minibatches(candidate, joined, batch, options["stage"])
            last = joined.maximise(
                evaluate, self.budget, cost=cost, optimiser=maximise_many, **options
            )
            better = last if last is not None and last.value > found.value else found
            return replace(better, start_value=found.value, converged=last is not None)
        options["most"] *= _STEPS_PER_EVALUATION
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
