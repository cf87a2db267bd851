"""The collapsed bound and its posterior, on a table that is read a block at a time."""

from dataclasses import replace

from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.streamed import RowBlocks, Streamed
from occamgp.inference import costs, journal
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.inference.svgp import SVGP
from occamgp.inference.ties import penalised
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.runtime.run import Run

_MOST_EVALUATIONS = 10  # each reads the whole table twice


class StreamedSGPR(Inference):
    """The data are a sample, with the `inducing` inputs (M, D). The `blocks` hold `rows` in all.

    Unless it is `per_point`, the bound is that of SVGP.
    """

    name = "sgpr"

    def __init__(
        self,
        data: Dataset,
        run: Run,
        blocks: RowBlocks,
        rows: int,
        inducing: Tensor,
        *,
        per_point: bool,
    ) -> None:
        super().__init__(data, run)
        self._blocks, self._rows, self._inducing = blocks, rows, inducing
        self._per_point = per_point

    def _first_pass(self, model: FiniteGP) -> Streamed:
        leg = journal.legs(self.budget, model, self._inducing, len(self._blocks))
        return Streamed(self._blocks, model, self._inducing, self.policy.leg_blocks, leg)

    def _cost(self, model: FiniteGP) -> float:
        return costs.whitening(model.tiles, self.data, self._rows, len(self._inducing))

    def optimise(self, candidate: Candidate) -> None:
        def objective(point: Vector) -> Evaluation:
            model = self.model(candidate.gp_at(point))
            return penalised(self._first_pass(model).objective(), point, model, self._rows)

        share = self._rows / self.data.rows
        if candidate.curvature is not None:
            candidate.curvature = share * candidate.curvature
        found = candidate.maximise(
            objective,
            self.budget,
            stage=f"optimising with {len(self._inducing):,} inducing points on all rows",
            cost=3 * self._cost(self.model(candidate.gp)),
            gain=share * self.run.gain(len(self.data)),
            most=_MOST_EVALUATIONS,
        )
        self.cut_short = found is None or not found.converged

    def infer(self, gp: GP) -> Inferred:
        self.budget.spend(self._cost(model := self.model(gp)))
        streamed = self._first_pass(model)
        found, posterior = streamed.infer(self._rows, per_point=self._per_point)
        if self._per_point:
            found = replace(found, method=self.name)
        else:
            found = replace(found, elbo=found.lower, elbo_stderr=0.0, method=SVGP.name)
        return Inferred(
            gp=gp,
            evidence=found,
            posterior=posterior,
            inducing=len(self._inducing),
            jitter=streamed.jitter,
        )
