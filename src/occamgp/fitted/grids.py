"""An even grid over two inputs, for a map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from occamgp import checks
from occamgp.errors import InputError
from occamgp.fitted.model import TableModel
from occamgp.selection.periods import in_bulk
from occamgp.tables.layout import CATEGORY, UNUSED
from occamgp.tables.places import place_of
from occamgp.tables.table import Floats, quoted


def _varying_numbers(model: TableModel) -> list[int]:
    constant, columns = model.target_features[0].constant, model.layout.columns
    return [
        i for i, c in enumerate(columns) if c.kind not in (CATEGORY, UNUSED) and not constant[i]
    ]


def map_columns(model: TableModel) -> tuple[int, int] | None:
    """Those that are named as a place, or else the only two numbers."""
    numbers = _varying_numbers(model)
    found = place_of(model.layout) or numbers
    return (found[0], found[1]) if len(found) == 2 and set(found) <= set(numbers) else None


@dataclass(frozen=True)
class Grid:
    """Attributes:
    across, up: The values of the two `columns`.
    typical: (D,) what the others are held at: their medians, or their commonest categories.
    """

    columns: tuple[int, int]
    across: Floats
    up: Floats
    typical: Floats

    @classmethod
    def over(cls, model: TableModel, chosen: Sequence[Any] | None, shape: tuple[int, int]) -> Self:
        """The training rows' range, without wild values, in the `chosen` names or positions."""
        names, features = model.layout.names, model.target_features[0]
        if chosen is None:
            chosen = map_columns(model) or ()
        columns = [checks.position("column", each, names) for each in chosen]
        if len(columns) != 2 or columns[0] == columns[1]:
            raise InputError("A map needs two different inputs; name those that it is to be over.")
        for column in set(columns) - set(_varying_numbers(model)):
            raise InputError(
                f"{quoted(names[column])} is a category or does not vary; name two numbers."
            )
        seen = features.knots.T if model.training is None else model.training.encoded
        values = (own[~np.isnan(own)] for own in seen[:, columns].T)
        ranges = [(own[in_bulk(own)].min(), own[in_bulk(own)].max()) for own in values]
        across, up = (np.linspace(*ends, count) for ends, count in zip(ranges, shape, strict=True))
        return cls((columns[0], columns[1]), across, up, features.typical)

    def __len__(self) -> int:
        return len(self.across) * len(self.up)

    def encoded(self, some: slice) -> Floats:
        """Rows (n, D), along which the first column changes fastest."""
        up, across = np.divmod(np.arange(*some.indices(len(self))), len(self.across))
        found = np.tile(self.typical, (len(up), 1))
        found[:, list(self.columns)] = np.column_stack([self.across[across], self.up[up]])
        return found
