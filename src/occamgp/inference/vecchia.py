"""Inference with the nearest-neighbour bound on the log-determinant."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch import Tensor

from occamgp.algebra import bounds, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.float32 import in_float32
from occamgp.algebra.joint import JointPreconditioner
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.posterior import NeighbourPosterior
from occamgp.algebra.projection import Projection, kept_entries
from occamgp.errors import NumericalError
from occamgp.inference import costs, memory, sizes
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.iterative import Iterative, corrected_weights
from occamgp.inference.local import LocalVecchia
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation
from occamgp.runtime.run import Run


class Vecchia(Iterative):
    """CG for the quadratic term and `size` nearest earlier rows for the log-determinant."""

    name = "neighbours"
    _found: tuple[Tensor, int, Tensor] | None = None

    @classmethod
    def supports(cls, gp: GP) -> bool:
        return super().supports(gp) or StandInVecchia.supports(gp)

    @classmethod
    def check(cls, gp: GP, data: Dataset, run: Run) -> None:
        if len(data) > run.policy.long_table and gp.likelihood.is_conjugate:
            model = FiniteGP(gp, data)
            if not (costs.affords_products(model, run.policy) or model.tiles.has_trees):
                cls._refuse_products(data)

    @classmethod
    def sized_for(cls, gp: GP, data: Dataset, run: Run, *, to_train: bool) -> Inference:
        if StandInVecchia.supports(gp):
            return StandInVecchia(data, run)
        model, policy = FiniteGP(gp, data), run.policy
        held = memory.most_neighbours(data) >= policy.fewest_neighbours
        run.allow_for(len(data))
        if len(data) > policy.long_table and not (
            held
            and costs.affords_products(model, policy)
            and run.budget.allows(4 * costs.multiplication(model), final=True)
        ):
            return LocalVecchia(data, run)
        return cls(data, run, sizes.neighbour_count(model, run, policy.cheap_neighbours))

    def index(self, model: FiniteGP) -> Tensor:
        """The neighbours, which are found again only if the metric or the size has changed."""
        metric = model.tiles.block(model.points[:16], model.points[:16])
        if self._found is None or self._found[1] != self.size or not self._found[0].equal(metric):
            self.budget.spend(costs.search(model, len(model), self.size))
            found = vecchia.find_neighbours(model.tiles, model.points, self.size)
            self._found = metric, self.size, found
        return self._found[2]

    def factor(
        self, model: FiniteGP, index: Tensor, *, gradient: bool = False
    ) -> vecchia.VecchiaFactor:
        self.budget.spend(costs.conditionals(model, len(model), self.size))
        slopes = model.noise_slopes if gradient else None
        return vecchia.VecchiaFactor(model.tiles, model.points, model.noise, index, slopes)

    def _reach(self, model: FiniteGP) -> float:
        return sizes.last_doubling(model, min(self.size, self.policy.cheap_neighbours), self.run)

    def _joint_preconditioner(
        self, model: FiniteGP, factor: Callable[[], vecchia.VecchiaFactor]
    ) -> JointPreconditioner | None:
        """Where far rows still matter, and products are dear enough to repay one."""
        policy, budget = self.policy, self.budget
        count = min(sizes.free_inducing_count(model, policy), policy.preconditioning_points)
        if len(model) < policy.vecchia_sample or 2 * count * len(model) > kept_entries(
            model.data.room
        ):
            return None
        with suppress(NumericalError):
            if self._reach(model) > policy.far_reaching and budget.take(
                3 * costs.nystrom(model, count), final=True
            ):
                rows = select_points(model.of(model.data.sample(8 * count)), count)
                return JointPreconditioner(
                    factor(), Projection(model.tiles, model.points, rows, room=0)
                )
        return None

    def optimise(self, candidate: Candidate) -> None:
        data = self.data
        model, gain = candidate.model(data), self.run.gain(len(data))
        if len(data) > self.policy.long_table or not model.products.is_exact:
            # The bound's gradient takes all of K, and is worth that only if far rows matter.
            (local := LocalVecchia(data, self.run)).optimise(candidate)
            model, self.cut_short = candidate.model(data), local.cut_short
            if self._reach(model) < self.policy.screened:
                return
        blocks, product = costs.conditionals(model, len(data), self.size), costs.product(model)
        self.cut_short = True
        if not self.budget.allows(product + blocks):
            return
        index, stage = self.index(model), f"optimising with {self.size} neighbours"
        # Where the bound itself is to follow, a sample of the rows will do to get near.
        follows = self.budget.allows(12 * product + 8 * blocks)
        stride = max(1, len(data) // self.policy.vecchia_sample) if follows else 1
        likelihood = partial(vecchia.likelihood, index=index[::stride])
        found = candidate.optimise(
            data, likelihood, self.budget, stage=stage, cost=blocks / stride, gain=gain
        )
        if not self.budget.allows(12 * product + 2 * blocks):
            return
        model = candidate.model(data)
        if len(data) > self.policy.dense_up_to and self._reach(model) < self.policy.nearly_screened:
            self.cut_short = found is None or not found.converged
            return
        preconditioner = self._joint_preconditioner(model, partial(self.factor, model, index))

        def bound(model: FiniteGP) -> Evaluation:
            factor = self.factor(model, index, gradient=True)
            rough = in_float32(model, preconditioner or factor, gain, self.policy)[0]
            solve = self._quick_solve(rough, preconditioner or factor)
            if solve.shortfall > 20 * gain:
                raise NumericalError("CG is too far from converged to trust the gradient")
            return bounds.vecchia_objective(rough, factor, solve)

        stage = "optimising the bound"
        self._maximise(candidate, bound, stage=stage, cost=2 * product, gain=gain, most=25)

    def infer(self, gp: GP) -> Inferred:
        model, policy = self.model(gp), self.policy
        if self.size == policy.cheap_neighbours and self._last is None:
            # More neighbours than training could afford also save CG steps, so choose them now.
            self.size = max(
                self.size, sizes.neighbour_count(model, self.run, policy.most_neighbours)
            )
        factor = self.factor(model, self.index(model))
        count = sizes.free_inducing_count(model, policy)
        self.budget.spend(2 * costs.nystrom(model, count))
        nystrom = Nystrom(model, select_points(model, count))
        logdet = nystrom.logdet_below(), factor.logdet
        preconditioner = self._joint_preconditioner(model, lambda: factor) or factor
        solve = self._certified_solve(model, preconditioner, nystrom, logdet)
        weights, residual = corrected_weights(solve, nystrom), None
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
            neighbours=sizes.prediction_neighbours(self.size, policy),
            residual=residual,
            strata=sizes.strata(model, policy),
        )
        evidence = bounds.bracket(self.name, nystrom, solve, logdet)
        return Inferred(
            gp=gp,
            evidence=evidence,
            posterior=posterior,
            neighbours=min(self.size, len(model) - 1),
            cg_steps=solve.steps,
        )

    def refinement_cost(self, gp: GP) -> float:
        model = self.model(gp)
        too_large = 2 * self.size + 1 > sizes.most_held(model, self.policy)
        if too_large or self.size >= min(self.policy.most_neighbours, len(model) - 1):
            return math.inf
        blocks = costs.conditionals(model, len(model), 2 * self.size + 1)
        return blocks + 3 * costs.multiplication(model)

    def refine(self, excess: float) -> None:
        self.size = sizes.more_neighbours(self.size, excess, self.policy)
