"""From a fit to a sample of a streamed table, to a bound and a posterior on all of its rows."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from occamgp.auto import costs, journal
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods import Conclusion, Settings
from occamgp.auto.restraints import penalised
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.streamed import Blocks, Streamed
from occamgp.optimise import Evaluation
from occamgp.parameters import Vector

_MOST_EVALUATIONS = 10


@dataclass(frozen=True)
class Stream:
    """The `blocks` hold `rows` in all, and the `inducing` inputs (M, D) are among the `sample`."""

    blocks: Blocks
    rows: int
    sample: Data
    inducing: Tensor
    settings: Settings

    def _first_pass(self, model: Model) -> Streamed:
        leg = journal.legs(self.settings.budget, model, self.inducing, len(self.blocks))
        return Streamed(self.blocks, model, self.inducing, leg)

    def _cost(self, model: Model) -> float:
        return costs.whitening(model.tiles, self.sample, self.rows, len(self.inducing))

    def train(self, candidate: Candidate) -> bool:
        """Climb SGPR's bound on all the rows. Returns whether that converged."""

        def objective(point: Vector) -> Evaluation:
            model = candidate.model(self.sample, point)
            return penalised(self._first_pass(model).objective(), point, model, self.rows)

        share = self.rows / self.sample.rows
        if candidate.curvature is not None:
            candidate.curvature = share * candidate.curvature
        found = candidate.ascend(
            objective,
            self.settings.budget,
            stage=f"optimising with {len(self.inducing):,} inducing points on all rows",
            cost=3 * self._cost(candidate.model(self.sample)),
            gain=share * self.settings.gain(self.sample),
            most=_MOST_EVALUATIONS,
        )
        return found is not None and found.converged

    def conclude(self, model: Model, method: str) -> Conclusion:
        self.settings.budget.spend(self._cost(model))
        streamed, per_point = self._first_pass(model), method == "sgpr"
        found, posterior = streamed.conclude(self.rows, per_point=per_point)
        elbo, error = (math.nan, math.nan) if per_point else (found.lower, 0.0)
        found = replace(found, elbo=elbo, elbo_stderr=error, method=method)
        return Conclusion(found, posterior, len(self.inducing), jitter=streamed.jitter)
