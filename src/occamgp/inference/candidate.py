"""A GP whose hyperparameters are on their way to an optimum."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from occamgp import parameters
from occamgp.algebra.finite import FiniteGP
from occamgp.inference import costs, journal
from occamgp.inference.ties import Ties, penalised
from occamgp.kernels import Stationary
from occamgp.kernels.geometry import Compression
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.model.priors import Hyperprior
from occamgp.numerics.optimise import Evaluation, Optimum
from occamgp.numerics.optimise import maximise as trust_region
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.budget import Budget


def _agreed(found: Evaluation) -> Evaluation:
    """So that every rank's optimiser takes the same steps."""
    numbers = ranks.agreed(torch.from_numpy(np.append(found.gradient, found.value))).numpy()
    return replace(found, value=float(numbers[-1]), gradient=numbers[:-1])


def _with_prior(found: Evaluation, prior: Hyperprior, free: Vector) -> Evaluation:
    curvature, pull = found.curvature, prior.gradient(free)
    # The evidence is nearly linear in a power of an idle input's parameter. An information matrix
    # misses the curvature that this gives the logarithm: the power times the slope, which the prior
    # balances.
    missed = np.diag((prior.powers * pull).clip(min=0))
    return Evaluation(
        found.value + float(prior.log_ratio(free)),
        found.gradient + pull,
        None if curvature is None else lambda: curvature() + prior.precision() + missed,
    )


@dataclass
class Candidate:
    """Attributes:
    template: The GP, but for the values of its hyperparameters.
    point: Its `theta` at present.
    bounds: The lowest and highest `point`.
    ties: The parameters that move together, if any do.
    prior: Of `point`. With one, the optimum is the posterior's mode.
    value: The last objective's at `point`, without the prior.
    curvature: Minus the Hessian of the two together, by the free parameters.
    gradient: Its gradient there, by every entry of `point`.
    """

    template: GP
    point: Vector
    bounds: tuple[Vector, Vector]
    ties: Ties | None = None
    prior: Hyperprior | None = field(default=None, repr=False)
    value: float = -math.inf
    curvature: Vector | None = field(default=None, repr=False)
    gradient: Vector | None = field(default=None, repr=False)
    _last: tuple[bytes, GP] | None = field(default=None, init=False, repr=False)

    @property
    def gp(self) -> GP:
        if self._last is None or self._last[0] != self.point.tobytes():
            self._last = self.point.tobytes(), self.template.at(self.point)
        return self._last[1]

    def gp_at(self, point: Vector) -> GP:
        return self.gp if np.array_equal(point, self.point) else self.template.at(point)

    def moved_to(self, point: Vector) -> "Candidate":
        return Candidate(
            self.template, np.clip(point, *self.bounds), self.bounds, self.ties, self.prior
        )

    # The free parameters are those that the optimiser moves: one for each group of tied ones.

    @property
    def free_point(self) -> Vector:
        return self.point if self.ties is None else self.ties.reduce(self.point)

    @property
    def free_bounds(self) -> tuple[Vector, Vector]:
        return self.bounds if self.ties is None else self.ties.reduce_bounds(*self.bounds)

    @property
    def free_prior(self) -> Hyperprior | None:
        if self.prior is None or self.ties is None:
            return self.prior
        return self.ties.reduce_prior(self.prior)

    @property
    def log_prior(self) -> float:
        """At `point`, less that at the prior's centre."""
        prior = self.free_prior
        return 0.0 if prior is None else float(prior.log_ratio(self.free_point))

    @property
    def log_posterior(self) -> float:
        """Up to a constant."""
        return self.value + self.log_prior

    @property
    def free_in_kernel(self) -> int:
        """How many of the kernel's parameters move by themselves."""
        count = sum(each.numel() for each in parameters.trainable(self.template.kernel))
        labels = np.arange(count) if self.ties is None else self.ties.labels[:count]
        return len(np.unique(labels[(self.bounds[0] < self.bounds[1])[:count]]))

    @property
    def compressed(self) -> tuple[Compression, ...]:
        kernel = self.template.kernel
        return kernel.geometry.compressed if isinstance(kernel, Stationary) else ()

    def compressing(self, compressed: Iterable[Compression]) -> "Candidate":
        """A copy whose kernel, if stationary, compresses just these inputs."""
        other, kernel = self.moved_to(self.point), self.template.kernel
        if isinstance(kernel, Stationary):
            other.template = replace(self.template, kernel=kernel.compressing(compressed))
        return other

    def add_noise(self) -> bool:
        """Hold Gaussian noise above ten times its present variance, if its limit allows more."""
        low, high = self.bounds
        if not self.template.likelihood.is_conjugate or self.point[-1] >= high[-1]:
            return False
        least = min(self.point[-1] + math.log(10), high[-1])
        self.point = np.append(self.point[:-1], least)
        self.bounds = np.append(low[:-1], least), high
        return True

    def model(self, data: Dataset) -> FiniteGP:
        return FiniteGP(self.gp, data)

    def optimise(
        self,
        data: Dataset,
        objective: Callable[[FiniteGP], Evaluation],
        budget: Budget,
        *,
        warm: journal.WarmStart | None = None,
        curvatures: float = math.inf,
        **options: Any,
    ) -> Optimum | None:
        """`maximise` an objective of the model of these data, with only its first `curvatures`.

        It may be replayed from a journal, so it must change nothing but the budget and `warm`.
        """
        calls = itertools.count()

        def at(point: Vector) -> Evaluation:
            model = FiniteGP(self.gp_at(point), data)
            found = penalised(journal.evaluation(budget, objective, model, warm), point, model)
            return found if next(calls) < curvatures else replace(found, curvature=None)

        return self.maximise(at, budget, **options)

    def maximise(
        self,
        objective: Callable[[Vector], Evaluation],
        budget: Budget,
        *,
        stage: str,
        cost: float,
        gain: float,
        most: int = 200,
        radius: float = 1.0,
        optimiser: Callable[..., Optimum] = trust_region,
    ) -> Optimum | None:
        """Maximise `objective`, which costs `cost` beyond what it charges to `budget` itself.

        Every improvement is kept at once, so an interrupt loses none. Returns None, and changes
        nothing, if the budget does not allow a start.
        """
        ties = self.ties
        start, prior = self.free_point, self.free_prior
        cost += costs.optimiser_step(len(start) if optimiser is trust_region else 0)
        last_cost, last_gradient = cost, self.gradient

        def evaluate(free: Vector) -> Evaluation:
            nonlocal last_cost, last_gradient
            ranks.agreed(torch.from_numpy(free))
            before, point = budget.spent, free if ties is None else ties.expand(free)
            budget.spend(cost)
            try:
                found = _agreed(objective(point))
                last_gradient = found.gradient
            finally:
                last_cost = budget.spent - before
            found = found if ties is None else ties.reduce_evaluation(found)
            return found if prior is None else _with_prior(found, prior, free)

        def log_prior(free: Vector) -> float:
            return 0.0 if prior is None else float(prior.log_ratio(free))

        def improved(free: Vector, value: float) -> None:
            self.point = free if ties is None else ties.expand(free)
            self.value, self.gradient = value - log_prior(free), last_gradient
            budget.report(stage, self.value)

        if not budget.allows(cost):
            return None
        optimum = optimiser(
            evaluate,
            start,
            self.free_bounds,
            gain=gain,
            most=most,
            curvature=self.curvature,
            radius=radius,
            proceed=lambda: budget.allows(last_cost),
            improved=improved,
        )
        optimum = replace(
            optimum,
            value=optimum.value - log_prior(optimum.point),
            start_value=optimum.start_value - log_prior(start),
        )
        self.value, self.curvature = optimum.value, optimum.curvature
        return optimum if ties is None else replace(optimum, point=ties.expand(optimum.point))
