"""Inference with the nearest-neighbour bound on the log-determinant."""

import math
from functools import partial

from torch import Tensor

from occamgp.auto import costs, memory, sizes
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Settings
from occamgp.auto.methods.iterative import Iterative, corrected_weights
from occamgp.errors import NumericalError
from occamgp.gp import bounds, neighbours
from occamgp.gp.data import Data
from occamgp.gp.inducing import LowRank, select_points
from occamgp.gp.model import Model
from occamgp.gp.posterior import NeighbourPosterior
from occamgp.optimise import Evaluation


class Neighbours(Iterative):
    """CG for the quadratic term and `size` nearest earlier rows for the log-determinant."""

    def __init__(self, settings: Settings, size: int, weights: Tensor | None = None) -> None:
        super().__init__(settings, size, weights)
        self._found: tuple[Tensor, int, Tensor] | None = None

    def index(self, model: Model) -> Tensor:
        """The neighbours, which are found again only if the metric or the size has changed."""
        metric = model.tiles.block(model.points[:16], model.points[:16])
        if self._found is None or self._found[1] != self.size or not self._found[0].equal(metric):
            self.budget.spend(costs.search(model, len(model), self.size))
            found = neighbours.find_neighbours(model.tiles, model.points, self.size)
            self._found = metric, self.size, found
        return self._found[2]

    def factor(
        self, model: Model, index: Tensor, *, gradient: bool = False
    ) -> neighbours.NeighbourFactor:
        self.budget.spend(costs.conditionals(model, len(model), self.size))
        slopes = model.noise_slopes if gradient else None
        return neighbours.NeighbourFactor(model.tiles, model.points, model.noise, index, slopes)

    def train(self, candidate: Candidate, data: Data) -> None:
        model, gain = candidate.model(data), self.settings.gain(data)
        blocks, product = costs.conditionals(model, len(data), self.size), costs.product(model)
        self.cut_short = True
        if not self.budget.allows(product + blocks):
            return
        index = self.index(model)

        def bound(model: Model) -> Evaluation:
            factor = self.factor(model, index, gradient=True)
            solve = self._quick_solve(model, factor)
            if solve.shortfall > 20 * gain:
                raise NumericalError("CG is too far from converged to trust the gradient")
            return bounds.neighbours_objective(model, factor, solve)

        likelihood = partial(neighbours.likelihood, index=index)
        stage = f"optimising with {self.size} neighbours"
        candidate.climb(data, likelihood, self.budget, stage=stage, cost=blocks, gain=gain)
        if self.budget.allows(12 * product + 2 * blocks):
            stage = "optimising the bound"
            self._climb(candidate, data, bound, stage=stage, cost=2 * product, gain=gain, most=25)

    def conclude(self, model: Model) -> Conclusion:
        if self.size == sizes.CHEAP_NEIGHBOURS and self._last is None:
            # More neighbours than training could afford also save CG steps, so choose them now.
            allowed, most = self.settings.allowed(model.data), sizes.MOST_NEIGHBOURS
            self.size = max(self.size, sizes.neighbour_count(model, allowed, self.budget, most))
        factor = self.factor(model, self.index(model))
        count = sizes.free_inducing_count(model)
        self.budget.spend(2 * costs.low_rank(model, count))
        low_rank = LowRank(model, select_points(model, count))
        logdet = low_rank.logdet_below(), factor.logdet
        solve = self._certified_solve(model, factor, low_rank, logdet)
        weights, residual = corrected_weights(solve, low_rank), None
        if not solve.converged:
            # Early CG iterates overshoot, and then neighbours alone predict better.
            useful = solve.shortfall < 0.01 * len(model)
            weights = solve.weights if useful else 0 * solve.weights
            residual = solve.residual if useful else model.targets
        posterior = NeighbourPosterior(
            centre=model.data.centre,
            inputs=model.data.inputs,
            weights=weights,
            noise=model.noise,
            neighbours=min(max(self.size, sizes.CHEAP_NEIGHBOURS), sizes.MOST_FOR_PREDICTION),
            residual=residual,
        )
        evidence = bounds.bracket("neighbours", low_rank, solve, logdet)
        return Conclusion(evidence, posterior, 0, min(self.size, len(model) - 1), solve.steps)

    def growth_cost(self, model: Model) -> float:
        too_large = 2 * self.size + 1 > memory.most_neighbours(model.data)
        if too_large or self.size >= min(sizes.MOST_NEIGHBOURS, len(model) - 1):
            return math.inf
        return costs.conditionals(model, len(model), 2 * self.size + 1) + 3 * costs.product(model)

    def grow(self, excess: float) -> None:
        self.size = sizes.more_neighbours(self.size, excess)
