"""The numbers behind one target's pictures, each computed when it is first wanted."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from occamgp import rows
from occamgp.auto.periods import in_bulk
from occamgp.fitted import scores
from occamgp.fitted.prediction import Predictor
from occamgp.fitted.summary import constant_columns
from occamgp.fitted.training_rows import TrainingRows, training_of
from occamgp.kernels import Kernel, Periodic, Stationary, text
from occamgp.kernels.base import parts_of, terms_of
from occamgp.storage.model import Regression
from occamgp.tables.layout import UNUSED
from occamgp.tables.table import Floats
from occamgp.tiles import tiles_for

_SAMPLE, _MOST_RANKED, MOST_LEVELS = 400, 40, 12
_FORECAST = 0.15  # of a lone input's range
_ENDS = np.array([0.025, 0.5, 0.975])


@dataclass(frozen=True)
class Effect:
    """Along an input's `grid` (n,): the quantiles (n, 3) of the function, and of an observation."""

    grid: Floats
    function: Floats
    observation: Floats | None


class Findings:
    """Attributes:
    varying: The columns that the model can use.
    terms: The kernels of which the model's is the sum, each with its text.
    """

    def __init__(self, model: Regression, index: int) -> None:
        self.layout, self.target = model.layout, model.targets[index]
        self.rows = TrainingRows(training_of(model), index, self.target)
        self._predictor, features = Predictor(self.target), self.target.features
        self._names = features.input_names(self.layout)
        self.terms = [
            (term, text.unparse(term, self._names)) for term in terms_of(self.target.kernel)
        ]
        constant = constant_columns(model, self.target)
        self.varying = [
            column
            for column in self._columns_of(self.target.kernel)
            if self.layout.columns[column].kind != UNUSED and not constant[column]
        ]
        order = np.random.default_rng(0).permutation(len(self.rows.values))
        self._sample = self.rows.encoded[order[:_SAMPLE]]

    def _parts(self, kernel: Kernel) -> list[tuple[Kernel, list[int]]]:
        return list(parts_of(kernel, list(range(len(self._names)))))

    def _columns_of(self, kernel: Kernel) -> list[int]:
        seen = {column for _, columns in self._parts(kernel) for column in columns}
        return sorted(seen.intersection(range(len(self.layout.columns))))

    def periods(self, kernel: Kernel) -> list[tuple[int, float]]:
        """The input and period of each season."""
        return [
            (column, float(period))
            for part, columns in self._parts(kernel)
            if isinstance(part, Periodic)
            for column, period in np.broadcast(columns, part.period)
            if column in self.varying
        ]

    @cached_property
    def left_out(self) -> scores.RowScores:
        with rows.team():
            return scores.left_out(self.rows)

    @cached_property
    def spread(self) -> float:
        """The targets' standard deviation, as the GP sees them."""
        return float(self.rows.centred.std()) or 1.0

    def mean_of(self, kernel: Kernel, encoded: Floats) -> Floats:
        """(n,) the share of the posterior mean that is due to one term, or to the whole kernel."""
        posterior, whole = self.target.posterior, self._predictor.tiles
        tiles, inputs = tiles_for(kernel, posterior.centre), self._predictor.inputs(encoded)
        with rows.team():
            x, points = tiles.points(inputs), tiles.points(posterior.inputs)
            mean = tiles.cross_product(x, points, posterior.weights[:, None])[:, 0]
            if (added := posterior.local_weights(whole, whole.points(inputs))) is not None:
                mean += (tiles.block(x, points) * added).sum(dim=1)
        return mean.cpu().numpy()

    def _worth_ranking(self) -> list[int]:
        kernel = self.target.kernel
        if len(self.varying) <= _MOST_RANKED or not isinstance(kernel, Stationary):
            return self.varying[: 5 * _MOST_RANKED]
        lengths = kernel.lengthscale / self.rows.scales().inputs
        return sorted(self.varying, key=lambda column: lengths[column])[:_MOST_RANKED]

    @cached_property
    def relevance(self) -> dict[int, float]:
        """By column, largest first: the spread that it gives the mean, over the target's own.

        That is the root of Jansen's (1999) total effect, from shuffling the column among some rows.
        """
        mean = self._predictor.mean
        usual, found = mean(self._sample), {}
        for column in self._worth_ranking():
            shuffled = self._sample.copy()
            shuffled[:, column] = np.roll(shuffled[:, column], 1)
            found[column] = float(
                np.sqrt(np.mean(((mean(shuffled) - usual) / self.spread) ** 2) / 2)
            )
        return dict(sorted(found.items(), key=lambda pair: -pair[1]))

    def term_sizes(self) -> list[float]:
        """The standard deviation of each term's share of the mean, over some training rows."""
        return [float(self.mean_of(term, self._sample).std()) for term, _ in self.terms]

    def main_input(self, kernel: Kernel) -> int | None:
        """Of a term: the one that has a season, or else the most relevant."""
        own = self._columns_of(kernel)
        ranked = [column for column, _ in self.periods(kernel)] + list(self.relevance)
        return next((column for column in ranked if column in own), None)

    def observed(self, column: int) -> Floats:
        """The training values of an input, without gaps and wild ones."""
        values = self.rows.encoded[:, column]
        values = values[~np.isnan(values)]
        return values if self.target.features.categorical[column] else values[in_bulk(values)]

    def grid(self, column: int, *, beyond: float = 0.0) -> Floats:
        """A category's commonest codes, or even steps that are fine enough for any season."""
        values = self.observed(column)
        if self.target.features.categorical[column]:
            codes, counts = np.unique(values[values >= 0], return_counts=True)
            return np.sort(codes[np.argsort(-counts, kind="stable")[:MOST_LEVELS]])
        if len(self.varying) > 1 and np.ptp(bulk := np.quantile(values, [0.005, 0.995])):
            values = bulk  # the thin tails' wide bands would hide the rest
        span = float(np.ptp(values)) * (1 + beyond)
        cycles = [span / period for c, period in self.periods(self.target.kernel) if c == column]
        count = np.clip(16 * max(cycles, default=0), 600 if beyond else 120, 3000)
        return float(values.min()) + np.linspace(0, span, int(count))

    def along(self, column: int, grid: Floats) -> Floats:
        """Encoded rows with the other inputs at their medians, or their commonest categories."""
        encoded = np.tile(self.target.features.typical, (len(grid), 1))
        encoded[:, column] = grid
        return encoded

    def effect(self, column: int) -> Effect:
        """A lone input's goes on past the data, and has observations too."""
        alone = self.varying == [column]
        grid = self.grid(column, beyond=_FORECAST * alone)
        function, *observation = (
            self._predictor.predictive(
                self.along(column, grid), "variance", latent=latent
            ).quantiles(_ENDS)
            for latent in [True, *[False] * alone]
        )
        return Effect(grid, function, observation[0] if alone else None)
