"""Which inputs matter to a target's model, and the rows along each at which to show it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from occamgp.fitted.target import TargetModel
from occamgp.kernels import Kernel, Periodic, Season, Stationary
from occamgp.kernels.base import parts_of
from occamgp.model.means import FunctionMean
from occamgp.model.scales import robust_deviation
from occamgp.selection.periods import in_bulk
from occamgp.tables.features import Features
from occamgp.tables.layout import UNUSED, Layout
from occamgp.tables.table import Floats

if TYPE_CHECKING:
    from occamgp.fitted.gp_model import GPModel

SHUFFLED, _MOST_RANKED, MOST_LEVELS = 400, 40, 12
LEAST_RELEVANCE = 0.03  # below which an input is said to have little effect


class InputFindings(ABC):
    """Attributes:
    encoded: (n, D) training rows.
    varying: The columns that the model can use.
    trained_on: How many rows the fit had, of which `encoded` may be a sample.
    response: What `relevance` is of, with {} for the target's name.
    """

    response: str
    trained_on: int

    def __init__(
        self, layout: Layout, name: str, features: Features, encoded: Floats, varying: list[int]
    ) -> None:
        self.layout, self.target_name, self.features, self.encoded = layout, name, features, encoded
        self.varying = [column for column in varying if layout.columns[column].kind != UNUSED]
        self._sample = encoded[np.random.default_rng(0).permutation(len(encoded))[:SHUFFLED]]

    @abstractmethod
    def _response(self, encoded: Floats) -> Floats:
        """(n, R) predictions, scaled so that the targets' own variances would sum to 1."""

    def _worth_ranking(self) -> list[int]:
        return self.varying[:_MOST_RANKED]

    def _seasons(self, column: int) -> list[float]:
        return []

    @cached_property
    def relevance(self) -> dict[int, float]:
        """By column, largest first: the spread that it gives the mean, over the target's own.

        That is the root of Jansen's (1999) total effect, from shuffling the column among some rows.
        """
        usual, found = self._response(self._sample), {}
        for column in self._worth_ranking():
            found[column] = float(
                np.linalg.norm(self._response(self._shuffled(column)) - usual)
                / np.sqrt(2 * len(usual))
            )
        return dict(sorted(found.items(), key=lambda pair: -pair[1]))

    def _shuffled(self, column: int) -> Floats:
        found = self._sample.copy()
        found[:, column] = np.roll(found[:, column], 1)
        return found

    def observed(self, column: int) -> Floats:
        """The training values of an input, without gaps and wild ones."""
        values = self.encoded[:, column]
        values = values[~np.isnan(values)]
        return values if self.features.categorical[column] else values[in_bulk(values)]

    def grid(self, column: int, *, beyond: float = 0.0) -> Floats:
        """A category's commonest codes, or even steps that are fine enough for any season."""
        values = self.observed(column)
        if self.features.categorical[column]:
            codes, counts = np.unique(values[values >= 0], return_counts=True)
            return np.sort(codes[np.argsort(-counts, kind="stable")[:MOST_LEVELS]])
        if len(self.varying) > 1 and np.ptp(bulk := np.quantile(values, [0.005, 0.995])):
            values = bulk  # the thin tails' wide bands would hide the rest
        span = float(np.ptp(values)) * (1 + beyond)
        cycles = [span / period for period in self._seasons(column)]
        count = np.clip(16 * max(cycles, default=0), 600 if beyond else 120, 3000)
        return float(values.min()) + np.linspace(0, span, int(count))

    def along(self, column: int, grid: Floats) -> Floats:
        """Encoded rows with the other inputs at their medians, or their commonest categories."""
        encoded = np.tile(self.features.typical, (len(grid), 1))
        encoded[:, column] = grid
        return encoded


class KernelFindings(InputFindings):
    """Of a model that has one kernel."""

    def __init__(self, model: GPModel, target: TargetModel, encoded: Floats) -> None:
        self.layout, self.target, constant = model.layout, target, model.constant_columns(target)
        self.trained_on = target.evidence.rows
        self._names = target.features.input_names(model.layout)
        seen: Iterable[int] = self._columns_of(target.gp.covariance)
        if isinstance(target.gp.mean, FunctionMean):  # which may use any input
            seen = range(len(constant))
        varying = [column for column in seen if not constant[column]]
        super().__init__(model.layout, target.name, target.features, encoded, varying)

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
            if isinstance(part, Periodic | Season)
            for column, period in np.broadcast(columns, part.period)
            if column in self.varying
        ]

    def _worth_ranking(self) -> list[int]:
        kernel = self.target.gp.kernel
        if len(self.varying) <= _MOST_RANKED or not isinstance(kernel, Stationary):
            return self.varying[: 5 * _MOST_RANKED]
        inputs = self.target.features.inputs(self._sample).T
        spreads = np.array([robust_deviation(each) if np.ptp(each) else 0.0 for each in inputs])
        reach = spreads / kernel.lengthscale
        return sorted(self.varying, key=lambda column: -reach[column])[:_MOST_RANKED]

    def _seasons(self, column: int) -> list[float]:
        return [period for c, period in self.periods(self.target.gp.kernel) if c == column]
