"""The numbers behind one target's summary and pictures, each computed when it is first wanted."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from occamgp.fitted import scores
from occamgp.fitted.relevance import KernelFindings
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import TrainingRows, training_of
from occamgp.kernels import Kernel, text
from occamgp.kernels.base import terms_of
from occamgp.policy import Policy
from occamgp.runtime import threads
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel

_LEAST_TERM = 0.02  # of the target's spread
FORECAST = 0.15  # of a lone input's range
ENDS = np.array([0.025, 0.5, 0.975])


@dataclass(frozen=True)
class Effect:
    """Along an input's `grid` (n,): the quantiles (n, 3) of the function, and of an observation.

    The function is None if it is not in the target's units, and the observation then never is.
    """

    grid: Floats
    function: Floats | None
    observation: Floats | None


class Findings(KernelFindings):
    """Attributes:
    terms: The kernels of which the model's is the sum, each with its text.
    """

    target: TargetModel

    def __init__(self, model: GPModel, index: int, policy: Policy) -> None:
        target = model.targets[index]
        self.rows = TrainingRows(training_of(model), index, target, policy)
        super().__init__(model, target, self.rows.encoded)
        self._predictor = model.predictors[index]
        self.terms = [
            (term, text.unparse(term, self._names)) for term in terms_of(target.gp.kernel)
        ]
        if (uncertain := target.gp.mean.covariance) is not None:
            self.terms.append((uncertain, f"{target.gp.mean.name} mean"))
        self.response = target.linked_name

    def _response(self, encoded: Floats) -> Floats:
        return self._predictor.mean(encoded)[:, None] / self.spread

    @cached_property
    def left_out(self) -> scores.RowScores:
        """Of all the rows, or on a long table of some."""
        with threads.team():
            return scores.left_out(self.rows, self.rows.policy.left_out_rows)

    @property
    def scored(self) -> NDArray[np.bool_]:
        """(n,) which of the `rows` were left out. None were if only the function is known."""
        return np.asarray(~np.isnan(self.left_out.residual[self.rows.present]))

    @cached_property
    def spread(self) -> float:
        """The targets' standard deviation, as the GP sees them; or else the function's."""
        if not self.target.is_gaussian:
            fitted = float(self._predictor.mean(self._sample).std())  # outliers do not swell it
            return max(fitted, self.target.gp.likelihood.target_scale.spread)
        return float((self.rows.centred + self.rows.prior_means).std()) or 1.0

    def mean_of(self, kernel: Kernel, encoded: Floats) -> Floats:
        """(n,) the share of the posterior mean that is due to one term, or to the whole kernel."""
        posterior, whole = self.target.function, self._predictor.mode.tiles
        tiles, inputs = tiles_for(kernel, posterior.centre), self._predictor.mode.inputs(encoded)
        own, x, mean = whole.points(inputs), tiles.points(inputs), inputs.new_empty(len(inputs))
        with threads.team():
            for some, part in posterior.parts(whole, own[:, None]):
                points = tiles.points(part.inputs)
                mean[some] = tiles.cross_product(x[some], points, part.weights[:, None])[:, 0]
                if (added := part.local_weights(whole, own[some])) is not None:
                    mean[some] += (tiles.block(x[some], points) * added).sum(dim=1)
        return mean.cpu().numpy()

    @cached_property
    def term_sizes(self) -> list[float]:
        """The standard deviation of each term's share of the mean, over some training rows."""
        return [float(self.mean_of(term, self._sample).std()) for term, _ in self.terms]

    @property
    def main_terms(self) -> list[Kernel]:
        """Those that move the predictions appreciably."""
        pairs = zip(self.terms, self.term_sizes, strict=True)
        return [term for (term, _), size in pairs if size > _LEAST_TERM * self.spread]

    def main_input(self, kernel: Kernel) -> int | None:
        """Of a term: the one that has a season, or else the one that moves it most."""
        for column, _ in self.periods(kernel):
            return column
        usual = self.mean_of(kernel, self._sample)
        own = [column for column in self.relevance if column in self._columns_of(kernel)]
        return max(
            own, key=lambda c: np.std(self.mean_of(kernel, self._shuffled(c)) - usual), default=None
        )

    def effect(self, column: int) -> Effect:
        """A lone input's goes on past the data, and has observations too."""
        alone = self.varying == [column]
        grid = self.grid(column, beyond=FORECAST * alone)
        encoded, own = self.along(column, grid), self.target.has_own_likelihood

        def quantiles(*, latent: bool) -> Floats:
            return self._predictor.predictive(encoded, "variance", latent=latent).quantiles(ENDS)

        function = None if own else quantiles(latent=True)
        return Effect(grid, function, quantiles(latent=False) if alone or own else None)
