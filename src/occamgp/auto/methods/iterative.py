"""How long the methods that use conjugate gradients let them run."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from occamgp.auto import costs, journal
from occamgp.auto.methods.base import Method, Settings
from occamgp.gp.inducing import LowRank
from occamgp.gp.model import Model
from occamgp.gp.singles import in_singles
from occamgp.gp.solve import Permit, Preconditioner, Solve, certified_solve, quick_solve
from occamgp.optimise import Optimum

_TRAINING_STEPS, _FINAL_STEPS = 150, 600
_CHEAP_SOLVE = 3e11  # work, beyond which the final solve settles for less


class Iterative(Method):
    """A method with a size, whose solves by CG each start from the last, or from `weights`."""

    def __init__(self, settings: Settings, size: int, weights: Tensor | None = None) -> None:
        super().__init__(settings)
        self.size = size
        self.weights = weights
        self._last: tuple[Model, Solve] | None = None

    def _climb(self, *arguments: Any, **options: Any) -> Optimum | None:
        return super()._climb(*arguments, warm=self, **options)

    def _permit(self, model: Model, steps: int, stage: str | None = None) -> Permit:
        taken = iter(range(1, steps + 1))

        def permit(columns: int) -> bool:
            step = next(taken, None)
            if stage is not None and step is not None:
                self.budget.report(f"{stage}, step {step}")
            cost = costs.product(model, columns)
            return step is not None and self.budget.take(cost, final=stage is not None)

        return permit

    def _quick_solve(self, model: Model, guide: Preconditioner) -> Solve:
        nats = self.settings.gain(model.data) / 2
        solve = quick_solve(model, guide, self.weights, nats, self._permit(model, _TRAINING_STEPS))
        self.weights = solve.weights
        return solve

    def _allowance(self, model: Model, steps: float) -> float:
        """The nats that the final solve may leave unsettled: fewer while steps come cheap."""
        effort = steps * costs.product(model) / _CHEAP_SOLVE
        share = min(0.03, 1e-5 + 1e-3 * min(1.0, len(model) / 20000) ** 2 + 0.01 * effort**2)
        return share * min(self.settings.tolerance, 1.0) * len(model)

    def _certified_solve(
        self, model: Model, guide: Preconditioner, low_rank: LowRank, logdet: tuple[float, float]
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
        permit = self._permit(model, _FINAL_STEPS, "solving for the bound")
        seed = self.settings.seed if known is None else None
        run = partial(certified_solve, model, guide, low_rank, permit=permit)
        rough, error = in_singles(model, guide, self.settings.gain(model.data))
        multiply = journal.products(self.budget, rough)
        watching = watch if rough is model else None  # rough steps prove nothing on the way
        solve = run(self.weights, nats, seed=seed, watch=watching, multiply=multiply)
        solve = replace(solve, logdet_stderr=solve.logdet_stderr + error)
        if rough is not model and not solve.converged:  # rounding may have left the residual
            taken, multiply = solve.steps, journal.products(self.budget, model)
            rest = run(solve.weights, lambda more: nats(taken + more), seed=None, multiply=multiply)
            if rest.above < solve.above:
                known, solve = known or solve, replace(rest, steps=taken + rest.steps)
        if known is not None:
            solve = replace(solve, logdet=known.logdet, logdet_stderr=known.logdet_stderr)
        self.weights, self._last = solve.weights, (model, solve)
        return solve


def corrected_weights(solve: Solve, low_rank: LowRank) -> Tensor:
    """CG's weights, plus the inducing points' fit to what CG has left over."""
    return solve.weights.index_add(0, low_rank.rows, low_rank.weights(solve.residual))
