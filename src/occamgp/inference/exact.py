"""Inference by a dense Cholesky factorisation."""

from torch import Tensor

from occamgp.algebra import exact
from occamgp.algebra.posterior import ExactPosterior
from occamgp.errors import InputError
from occamgp.inference import costs, memory
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.runtime import machine
from occamgp.runtime.run import Run


class Exact(Inference):
    """`leading` is the first rows' Cholesky factor, for the first GP that is inferred."""

    name = "exact"

    def __init__(self, data: Dataset, run: Run, leading: Tensor | None = None) -> None:
        super().__init__(data, run)
        self._leading = leading

    @classmethod
    def check(cls, gp: GP, data: Dataset, run: Run) -> None:
        needed, left = memory.of_dense(data), min(data.room, 0.9 * machine.installed())
        if data.inputs.device.type == "cpu" and needed > left:
            whose = "the memory limit leaves" if left == data.room else "this machine can spare"
            others = "'auto' or 'svgp'" if len(data) > run.policy.long_table else "'auto'"
            raise InputError(
                f"Method 'exact' needs {machine.in_words(needed)} for {len(data):,} distinct rows, "
                f"and {whose} {machine.in_words(left)}; use method {others}."
            )

    def optimise(self, candidate: Candidate) -> None:
        cost = 3 * costs.cholesky(candidate.model(self.data))
        stage, gain = "optimising the exact evidence", max(1e-3, 2e-5 * len(self.data))
        self._maximise(candidate, exact.objective, stage=stage, cost=cost, gain=gain)

    def infer(self, gp: GP) -> Inferred:
        model, data = self.model(gp), self.data
        self.budget.spend(costs.cholesky(model))
        leading, self._leading, factor = self._leading, None, None
        if leading is not None:
            factor = exact.extend(leading, model.tiles, model.points, model.noise)
        elif gp.noise.output_warp is not None:  # even a mean will need it
            factor = exact.factorise(model.tiles, model.points, model.noise)
        evidence, weights = exact.evidence(model, factor)
        posterior = ExactPosterior(
            centre=data.centre, inputs=data.inputs, weights=weights, noise=model.noise
        )
        if factor is not None:
            posterior.cholesky(model.tiles, factor)
        return Inferred(gp=gp, evidence=evidence, posterior=posterior)

    def is_enough(self, inferred: Inferred) -> bool:
        return True
