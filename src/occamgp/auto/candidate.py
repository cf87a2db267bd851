"""A kernel with hyperparameters on their way to an optimum."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from occamgp import parameters, ranks
from occamgp.auto import costs, journal
from occamgp.auto.budget import Budget
from occamgp.auto.restraints import Ties, penalised
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.geometry import Compression
from occamgp.optimise import Evaluation, Optimum, maximise
from occamgp.parameters import Vector


def _agreed(found: Evaluation) -> Evaluation:
    """So that every rank's optimiser takes the same steps."""
    numbers = ranks.agreed(torch.from_numpy(np.append(found.gradient, found.value))).numpy()
    return replace(found, value=float(numbers[-1]), gradient=numbers[:-1])


@dataclass
class Candidate:
    """Attributes:
    point: The kernel's trainable parameters, the noise's shape, then its log variance.
    bounds: The lowest and highest `point`.
    ties: The parameters that move together, if any do.
    value, curvature: The last objective's value at `point`, and minus its Hessian by the free
        parameters.
    gradient: Its gradient there, by every entry of `point`.
    """

    kernel: Kernel
    point: Vector
    bounds: tuple[Vector, Vector]
    ties: Ties | None = None
    value: float = -math.inf
    curvature: Vector | None = field(default=None, repr=False)
    gradient: Vector | None = field(default=None, repr=False)

    def moved_to(self, point: Vector) -> "Candidate":
        kernel = copy.deepcopy(self.kernel)
        return Candidate(kernel, np.clip(point, *self.bounds), self.bounds, self.ties)

    @property
    def free_in_kernel(self) -> int:
        """How many of the kernel's parameters move by themselves."""
        count = sum(each.numel() for each in parameters.trainable(self.kernel))
        labels = np.arange(count) if self.ties is None else self.ties.labels[:count]
        return len(np.unique(labels[(self.bounds[0] < self.bounds[1])[:count]]))

    @property
    def compressed(self) -> tuple[Compression, ...]:
        return self.kernel._geometry.compressed if isinstance(self.kernel, Stationary) else ()

    def compressing(self, compressed: Iterable[Compression]) -> "Candidate":
        """A copy whose kernel, if stationary, compresses just these inputs."""
        other = self.moved_to(self.point)
        if isinstance(other.kernel, Stationary):
            in_order = tuple(sorted(compressed, key=lambda each: each.column))
            other.kernel._geometry = replace(other.kernel._geometry, compressed=in_order)
        return other

    def model(self, data: Data, point: Vector | None = None) -> Model:
        point = self.point if point is None else point
        parameters.assign(self.kernel, point)
        shape = point[len(point) - 1 - data.noise_form.size : -1]
        return Model(data, self.kernel, math.exp(point[-1]), shape)

    def climb(
        self,
        data: Data,
        objective: Callable[[Model], Evaluation],
        budget: Budget,
        *,
        warm: journal.WarmStart | None = None,
        curvatures: float = math.inf,
        **options: Any,
    ) -> Optimum | None:
        """`ascend` an objective of the model of these data, with only its first `curvatures`.

        It may be replayed from a journal, so it must change nothing but the budget and `warm`.
        """
        calls = itertools.count()

        def at(point: Vector) -> Evaluation:
            model = self.model(data, point)
            found = penalised(journal.evaluation(budget, objective, model, warm), point, model)
            return found if next(calls) < curvatures else replace(found, curvature=None)

        return self.ascend(at, budget, **options)

    def ascend(
        self,
        objective: Callable[[Vector], Evaluation],
        budget: Budget,
        *,
        stage: str,
        cost: float,
        gain: float,
        most: int = 200,
        radius: float = 1.0,
        optimiser: Callable[..., Optimum] = maximise,
    ) -> Optimum | None:
        """Maximise `objective`, which costs `cost` beyond what it charges to `budget` itself.

        Every improvement is kept at once, so an interrupt loses none. Returns None, and changes
        nothing, if the budget does not allow a start.
        """
        ties = self.ties
        start = self.point if ties is None else ties.reduce(self.point)
        cost += costs.optimiser_step(len(start) if optimiser is maximise else 0)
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
            return found if ties is None else ties.reduce_evaluation(found)

        def improved(free: Vector, value: float) -> None:
            self.point, self.value = free if ties is None else ties.expand(free), value
            self.gradient = last_gradient
            budget.report(stage, value)

        if not budget.allows(cost):
            return None
        optimum = optimiser(
            evaluate,
            start,
            self.bounds if ties is None else ties.reduce_bounds(*self.bounds),
            gain=gain,
            most=most,
            curvature=self.curvature,
            radius=radius,
            proceed=lambda: budget.allows(last_cost),
            improved=improved,
        )
        self.value, self.curvature = optimum.value, optimum.curvature
        return optimum if ties is None else replace(optimum, point=ties.expand(optimum.point))
