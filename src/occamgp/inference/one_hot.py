"""Inference for classes, by regression on their one-hot codes."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from occamgp.algebra import shared_covariance
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.posterior import MeansOnly
from occamgp.inference import costs, memory
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.blockwise import Blockwise
from occamgp.inference.candidate import Candidate
from occamgp.inference.sizes import DoublingGains
from occamgp.kernels.ranked import has_ranks
from occamgp.likelihoods.calibration import calibrate
from occamgp.likelihoods.one_hot import Codes, OneHot
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.runtime import ranks
from occamgp.runtime.run import Run


class CodeRegression(Inference):
    """The exact evidence of the first rows sets the hyperparameters, so the order must be random.

    The solve is exact if the rows are few. Else inducing points double, and go where it errs most.
    """

    name = OneHot.builtin_name

    def __init__(self, data: Dataset, run: Run) -> None:
        super().__init__(data, run)
        self.cut_short, self._codes = True, Codes(data.targets)
        self.targets = self._codes.targets(data.targets)
        # The rows that calibrate are never inducing points, as new rows are not.
        self._reserved = min(self.policy.codes_left_out, len(data) // 3)
        self._rows = self._reserved + np.arange(self.policy.codes_first_inducing)
        self._gains, self._generator = DoublingGains(), np.random.default_rng(run.seed)

    @classmethod
    def supports(cls, gp: GP) -> bool:
        return isinstance(gp.likelihood, OneHot)

    def optimise_on(self, candidate: Candidate, rows: int, stage: str, most: int) -> bool:
        """On the first `rows`, for at most so many evaluations. Returns whether that converged."""
        data = self.data.sample(rows)
        found = candidate.optimise(
            data,
            partial(shared_covariance.objective, targets=self.targets[:rows]),
            self.budget,
            stage=stage,
            cost=3 * costs.cholesky(candidate.model(data)),
            gain=max(0.1, self.run.gain(len(data))) * self.targets.shape[1] ** 0.5,
            most=most,
        )
        return found is not None and found.converged

    def optimise(self, candidate: Candidate) -> None:
        if has_ranks(candidate.template.kernel):
            (blocks := Blockwise(self.data, self.run, self.targets)).optimise(candidate)
            self.cut_short = blocks.cut_short
            return
        rows = self.policy.codes_training_rows
        self.cut_short = not self.optimise_on(candidate, rows, "optimising the exact evidence", 25)
        if rows < len(self.data):
            self.budget.trace.clear()  # those values were of some rows

    def _solves_exactly(self, model: FiniteGP) -> bool:
        if len(model) <= 2 * self.policy.codes_first_inducing:
            return True
        policy, rough = self.policy, has_ranks(model.gp.kernel)  # which few points cannot carry
        small = len(model) <= (policy.dense_up_to if rough else policy.infer_exactly_up_to)
        first = len(self._rows) == self.policy.codes_first_inducing
        small &= 3 * memory.of_dense(self.data) <= self.data.room
        return small and first and self.budget.take(3 * costs.cholesky(model), final=True)

    def infer(self, gp: GP) -> Inferred:
        model, inputs = self.model(gp), self.data.inputs
        if exactly := self._solves_exactly(model):
            solution = shared_covariance.solve_exactly(model, self.targets)
        else:
            self.budget.report(f"solving with {len(self._rows):,} inducing points")
            self.budget.spend(costs.nystrom(model, len(self._rows)))
            chosen = torch.from_numpy(self._rows).to(inputs.device)
            solution = shared_covariance.solve_sparsely(model, self.targets, chosen, self._reserved)
            self.budget.record_bracket(solution.evidence.lower, solution.evidence.lower)
            inputs = inputs[chosen]
        self._misfit, means = solution.misfit, self._codes.means(solution.left_out).cpu().numpy()
        calibration, loss = calibrate(means, self.data.targets[: len(means)].long().cpu().numpy())
        weights = solution.weights @ self._codes.contrasts
        return Inferred(
            gp=replace(gp, likelihood=gp.noise.replace(calibration=calibration)),
            evidence=replace(solution.evidence, method=f"{self.name} {solution.evidence.method}"),
            posterior=MeansOnly(centre=self.data.centre, inputs=inputs, weights=weights),
            inducing=0 if exactly else len(inputs),
            jitter=solution.jitter,
            left=0.0
            if exactly
            else self._gains.still_to_gain(-len(model) * ranks.agreed_float(loss)),
            left_out=np.exp(calibration.log_probabilities(means)),
        )

    def is_enough(self, inferred: Inferred) -> bool:
        """The gap is in the labels' log loss, of which a twentieth of the tolerance still shows."""
        return inferred.gap <= 0.05 * self.allowed

    @property
    def _next_count(self) -> int:
        most = int(min(self.policy.most_inducing, memory.most_inducing(self.data)))
        return min(2 * len(self._rows), most, len(self.data) - self._reserved)

    def refinement_cost(self, gp: GP) -> float:
        count = self._next_count
        return costs.nystrom(self.model(gp), count) if count > len(self._rows) else math.inf

    def refine(self, excess: float) -> None:
        chances = self._misfit.cpu().numpy() ** 2 + 1e-12
        chances[: self._reserved] = chances[self._rows] = 0.0
        count, chances = self._next_count - len(self._rows), chances / chances.sum()
        more = self._generator.choice(len(chances), count, replace=False, p=chances)
        self._rows = np.append(self._rows, ranks.agreed(torch.from_numpy(more)).numpy())
