"""What each input column is, as the model keeps it, and its cells as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables import categories
from occamgp.tables.cells import Cells
from occamgp.tables.number_columns import Notation
from occamgp.tables.table import (
    Floats,
    Hints,
    as_text,
    counted,
    listed,
    microseconds,
    quoted,
)

NUMBER, CATEGORY, UNUSED = "number", "category", "unused"
# Days since 1970 (in UTC if there is a zone), and hours since midnight or of a duration.
DATE, ZONED_DATE, TIME = "date without a time zone", "date with a time zone", "time"
LARGEST = 1e100  # beyond this, squares and their reciprocals leave the range of float64


@dataclass(frozen=True)
class Column(Notation):
    """An unused column is encoded as zeros, so that the others keep their positions.

    Attributes:
        reason: Why it is unused.
        spellings: How each of the categories was first written.
        zone: The name of its dates' time zone.
        west: For a longitude, where the 360 degrees begin into which its values are brought.
    """

    name: str
    kind: str = NUMBER
    categories: list[str] = field(default_factory=list)
    reason: str | None = None
    zone: str | None = None
    spellings: list[str] = field(default_factory=list, compare=False)
    west: float | None = None

    def wrapped(self, values: Floats) -> Floats:
        """Those that are already inside stay exactly as they are."""
        if self.west is None:
            return values
        return np.asarray(values - 360 * np.floor((values - self.west) / 360))

    def label(self, code: float) -> str | None:
        """A category as the user wrote it. A model does not keep the names of added ones."""
        if code >= 0:
            return (self.spellings or self.categories)[int(code)]
        return f"added {-int(code)}" if code < -1 else None


@dataclass(frozen=True)
class Layout:
    """Attributes:
    named: False if the columns came without names, and so go by position.
    missing, not_missing, number_repeats: The `Hints` that hold for later files too.
    """

    columns: list[Column]
    named: bool
    missing: list[str] = field(default_factory=list)
    not_missing: list[str] = field(default_factory=list)
    number_repeats: bool = False

    @classmethod
    def of_numbers(cls, count: int) -> "Layout":
        return cls([Column(f"x{position}") for position in range(count)], named=False)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def given_names(self) -> list[str] | None:
        return self.names if self.named else None

    @cached_property
    def is_plain(self) -> bool:
        """Whether an array of numbers is already encoded."""
        return all(c.kind == NUMBER and c.west is None for c in self.columns) and not self.missing

    def completing(self, hints: Hints) -> Hints:
        """`hints`, and those of the training file."""
        return replace(
            hints,
            missing=(*hints.missing, *self.missing),
            not_missing=(*hints.not_missing, *self.not_missing),
            number_repeats=hints.number_repeats or self.number_repeats,
        )

    def positions_in(self, cells: Cells) -> list[int | None]:
        """Where each column that is needed stands in a table with names."""
        table, remedy = cells.table, "The model needs it as an input."
        found = [
            None if column.kind == UNUSED else table.find(column.name, cells.hints, remedy)
            for column in self.columns
        ]
        used = [position for position in found if position is not None]
        if len(set(used)) < len(used):
            raise InputError(
                f"The model has inputs whose names differ only in case, and {table.source} lacks "
                f"one of them; it needs {listed(self.names)}."
            )
        return found

    def encode(self, cells: Cells, positions: Sequence[int | None]) -> Floats:
        """(N, D) values, NaN where missing, reading each column as when the layout was learned."""
        out = np.zeros((len(cells.table), len(self.columns)))
        for index, (column, position) in enumerate(zip(self.columns, positions, strict=True)):
            if position is not None and column.kind != UNUSED:
                out[:, index] = _encode(column, cells, position)
        return out


def finite_numbers(cells: Cells, position: int, like: Notation | None = None) -> Floats:
    """(N,) a column's numbers, NaN where missing."""
    values: Floats = cells.numbers(position, like).to_numpy()
    for row in np.flatnonzero(np.abs(values) > LARGEST)[:1].tolist():
        place = cells.table.place(row, position)
        if np.isfinite(values[row]):
            raise InputError(
                f"{place}: {values[row]:.3g} is too large; rescale to below {LARGEST:g}."
            )
        raise InputError(
            f"{place}: an infinity cannot be used; correct it, or leave the cell empty."
        )
    return values


def target_numbers(cells: Cells, position: int, earlier: Floats | None = None) -> Floats:
    """As `finite_numbers`, without codes for gaps, which the `earlier` targets help to tell."""
    values = finite_numbers(cells, position)
    usual = cells.usual_range(values if earlier is None else np.append(earlier, values))
    return np.where(cells.codes_for_gaps(position, values, usual), np.nan, values)


def temporal_kind(values: pl.Series) -> str | None:
    if values.dtype in (pl.Time, pl.Duration):
        return TIME
    if isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone:
        return ZONED_DATE
    return DATE if values.dtype.is_temporal() else None


def _encode(column: Column, cells: Cells, position: int) -> Floats:
    if column.kind == NUMBER:
        found = finite_numbers(cells, position, column)
        usual = column.usual if cells.table.named else None  # an array is taken as it is
        return column.wrapped(np.where(cells.codes_for_gaps(position, found, usual), np.nan, found))
    if column.kind == CATEGORY:
        return categories.encode(
            as_text(cells.plain(position, column.categories)), column.categories
        )
    values = cells.moments(position, column.convention)
    if temporal_kind(values) != column.kind:
        cells.require_empty(position, values, f"a {column.kind}, as in the training data")
        return np.full(len(values), np.nan)
    if column.kind == TIME:
        whole, rest = microseconds(values)
        return np.asarray(whole.to_numpy() / 3.6e9 + rest.to_numpy() / 3.6e12)
    return np.asarray(values.dt.epoch("us").to_numpy() / 8.64e10)


def missing_target_notices(targets: Floats, names: list[str]) -> list[str]:
    """What is left out for want of a target (N, T)."""
    return [
        f"Target {quoted(name)} is missing in {counted(missing, 'row')}, now left out."
        for name, missing in zip(names, np.isnan(targets).sum(axis=0).tolist(), strict=True)
        if missing
    ]


def target_notices(targets: Floats, names: list[str], *, sampled: bool = False) -> list[str]:
    """As `missing_target_notices`, but refuses a target that has no rows.

    `sampled` rows cannot say how many lack one; the summary does.
    """
    for index in np.flatnonzero(np.isnan(targets).all(axis=0))[:1]:
        raise InputError(
            f"Target {quoted(names[index])} is missing (NaN) in every row; give it values."
        )
    return [] if sampled else missing_target_notices(targets, names)
