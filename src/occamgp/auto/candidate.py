"""A kernel with hyperparameters on their way to an optimum."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from occamgp import parameters
from occamgp.auto import costs
from occamgp.auto.budget import Budget
from occamgp.gp.model import Data, Model
from occamgp.kernels import Kernel
from occamgp.optimise import Evaluation, Optimum, maximise
from occamgp.parameters import Vector


@dataclass
class Candidate:
    """Attributes:
    point: The kernel's trainable parameters, then the log noise variance.
    bounds: The lowest and highest `point`.
    value, curvature: The last objective's value at `point`, and minus its Hessian.
    """

    kernel: Kernel
    point: Vector
    bounds: tuple[Vector, Vector]
    value: float = -math.inf
    curvature: Vector | None = field(default=None, repr=False)

    def moved_to(self, point: Vector) -> "Candidate":
        return Candidate(copy.deepcopy(self.kernel), np.clip(point, *self.bounds), self.bounds)

    def model(self, data: Data, point: Vector | None = None) -> Model:
        point = self.point if point is None else point
        parameters.assign(self.kernel, point)
        return Model(data, self.kernel, math.exp(point[-1]))

    def climb(
        self,
        data: Data,
        objective: Callable[[Model], Evaluation],
        budget: Budget,
        *,
        stage: str,
        cost: float,
        gain: float,
        most: int = 200,
        radius: float = 1.0,
    ) -> Optimum | None:
        """Maximise `objective`, which costs `cost` beyond what it charges to `budget` itself.

        Every improvement is kept at once, so an interrupt loses none. Returns None, and changes
        nothing, if the budget does not allow a start.
        """
        last_cost = cost = cost + costs.optimiser_step(self.model(data))

        def evaluate(point: Vector) -> Evaluation:
            nonlocal last_cost
            before = budget.spent
            budget.spend(cost)
            try:
                return objective(self.model(data, point))
            finally:
                last_cost = budget.spent - before

        def improved(point: Vector, value: float) -> None:
            self.point, self.value = point, value
            budget.report(stage, value)

        if not budget.allows(cost):
            return None
        optimum = maximise(
            evaluate,
            self.point,
            self.bounds,
            gain=gain,
            most=most,
            curvature=self.curvature,
            radius=radius,
            proceed=lambda: budget.allows(last_cost),
            improved=improved,
        )
        self.value, self.curvature = optimum.value, optimum.curvature
        return optimum
