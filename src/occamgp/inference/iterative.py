"""How long the methods that use conjugate gradients let them run."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.float32 import in_float32
from occamgp.algebra.nystrom import Nystrom
from occamgp.algebra.solve import Permit, Preconditioner, Solve, certified_solve, quick_solve
from occamgp.errors import InputError
from occamgp.inference import costs, journal
from occamgp.inference.base import Inference
from occamgp.model.dataset import Dataset
from occamgp.numerics.optimise import Optimum
from occamgp.runtime.run import Run


class Iterative(Inference):
    """A method with a size, whose solves by CG each start from the last, or from `weights`."""

    def __init__(self, data: Dataset, run: Run, size: int, weights: Tensor | None = None) -> None:
        super().__init__(data, run)
        run.allow_for(len(data))
        self.size = size
        self.weights = weights
        self._last: tuple[FiniteGP, Solve] | None = None

    @classmethod
    def _refuse_products(cls, data: Dataset) -> None:
        raise InputError(
            f"Method {cls.name!r} multiplies by all of K at each step, which takes too long for "
            f"{len(data):,} distinct rows; use method 'auto' or 'svgp', or share the fit among "
            "more processes."
        )

    def _maximise(self, *arguments: Any, **options: Any) -> Optimum | None:
        return super()._maximise(*arguments, warm=self, **options)

    def _permit(self, model: FiniteGP, steps: int, stage: str | None = None) -> Permit:
        taken = iter(range(1, steps + 1))

        def permit(columns: int) -> bool:
            step = next(taken, None)
            if stage is not None and step is not None:
                self.budget.report(f"{stage}, step {step}")
            cost = costs.multiplication(model, columns)
            return step is not None and self.budget.take(cost, final=stage is not None)

        return permit

    def _quick_solve(
        self, model: FiniteGP, preconditioner: Preconditioner, share: float = 0.0
    ) -> Solve:
        nats = self.run.gain(len(self.data)) / 2
        solve = quick_solve(
            model,
            preconditioner,
            self.weights,
            nats,
            self._permit(model, self.policy.training_cg_steps),
            share,
        )
        self.weights = solve.weights
        return solve

    def _allowance(self, model: FiniteGP, steps: float) -> float:
        """The nats that the final solve may leave unsettled: fewer while steps come cheap."""
        effort = steps * costs.multiplication(model) / self.policy.cheap_solve
        share = min(0.03, 1e-5 + 1e-3 * min(1.0, len(model) / 20000) ** 2 + 0.01 * effort**2)
        share += 0.3 * min(1.0, effort / 100) ** 2  # once they have taken minutes
        return share * min(self.run.tolerance, 1.0) * len(model)

    def _certified_solve(
        self,
        model: FiniteGP,
        preconditioner: Preconditioner,
        nystrom: Nystrom,
        logdet: tuple[float, float],
    ) -> Solve:
        """`logdet` bounds the other term from below and above."""

        def watch(below: float, above: float) -> None:
            self.budget.record_bracket(
                model.evidence(above, logdet[1]), model.evidence(below, logdet[0])
            )

        nats = partial(self._allowance, model)
        # A larger size changes the bound, but not what is being estimated.
        known = self._last[1] if self._last and self._last[0] is model else None
        if known is not None and not known.logdet_stderr < 0.005 * len(model):
            known = None
        rough, error = in_float32(model, preconditioner, self.run.gain(len(self.data)), self.policy)
        permit = self._permit(rough, self.policy.final_cg_steps, "solving for the bound")
        seed = self.run.seed if known is None else None
        solver = partial(certified_solve, model, preconditioner, nystrom, permit=permit)
        multiply = journal.products(self.budget, rough)
        watching = watch if rough is model else None  # rough steps prove nothing on the way
        solve = solver(self.weights, nats, seed=seed, watch=watching, multiply=multiply)
        solve = replace(solve, logdet_stderr=solve.logdet_stderr + error)
        if rough is not model and not solve.converged:  # rounding may have left the residual
            # A shortfall that is so large means that the probes broke down too.
            again = seed if solve.shortfall > 0.01 * len(model) else None
            taken, multiply = solve.steps, journal.products(self.budget, model)
            rest = solver(
                solve.weights, lambda more: nats(taken + more), seed=again, multiply=multiply
            )
            if rest.above < solve.above:
                known = known or (solve if math.isnan(rest.logdet) else None)
                solve = replace(rest, steps=taken + rest.steps)
        if known is not None:
            solve = replace(solve, logdet=known.logdet, logdet_stderr=known.logdet_stderr)
        self.weights, self._last = solve.weights, (model, solve)
        return solve


def corrected_weights(solve: Solve, nystrom: Nystrom) -> Tensor:
    """CG's weights, plus the inducing points' fit to what CG has left over."""
    return solve.weights.index_add(0, nystrom.rows, nystrom.weights(solve.residual))
