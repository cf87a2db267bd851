"""What each input column is, learned once and kept in the model, and its cells as numbers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.tables import categories
from occamgp.tables.cells import Cells
from occamgp.tables.table import MOST_CATEGORIES, Floats, Hints, as_text, counted, listed, quoted

NUMBER, CATEGORY, UNUSED = "number", "category", "unused"
# Days since 1970 (in UTC if there is a zone), and hours since midnight or of a duration.
DATE, ZONED_DATE, TIME = "date without a time zone", "date with a time zone", "time"
_MEASUREMENT = r"^([<>≤≥~]=? ?[-+]?[.,]?\d|[-+]?[.,]?\d[\d.,]*[^\d.,])"
LARGEST = 1e100  # beyond this, squares and their reciprocals leave the range of float64


@dataclass(frozen=True)
class Column:
    """An unused column is encoded as zeros, so that the others keep their positions.

    Attributes:
        convention: The decimal mark or the order of dates with which its text was read.
        reason: Why it is unused.
    """

    name: str
    kind: str = NUMBER
    convention: str | None = None
    categories: list[str] = field(default_factory=list)
    reason: str | None = None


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

    @cached_property
    def is_plain(self) -> bool:
        """Whether an array of numbers is already encoded."""
        return all(column.kind == NUMBER for column in self.columns) and not self.missing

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


def finite_numbers(cells: Cells, position: int, convention: str | None = None) -> Floats:
    """(N,) a column's numbers, NaN where missing."""
    values: Floats = cells.numbers(position, convention).to_numpy()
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


def _temporal_kind(values: pl.Series) -> str | None:
    if values.dtype in (pl.Time, pl.Duration):
        return TIME
    if isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone:
        return ZONED_DATE
    return DATE if values.dtype.is_temporal() else None


def _encode(column: Column, cells: Cells, position: int) -> Floats:
    if column.kind == NUMBER:
        return finite_numbers(cells, position, column.convention)
    if column.kind == CATEGORY:
        return categories.encode(
            as_text(cells.plain(position, column.categories)), column.categories
        )
    values = cells.moments(position, column.convention)
    if _temporal_kind(values) != column.kind:
        cells.require_empty(position, values, f"a {column.kind}, as in the training data")
        return np.full(len(values), np.nan)
    if column.kind == TIME:
        return np.asarray(values.cast(pl.Duration("us")).dt.total_microseconds().to_numpy() / 3.6e9)
    return np.asarray(values.dt.epoch("us").to_numpy() / 8.64e10)


def _category(cells: Cells, position: int, values: pl.Series) -> Column:
    table, name, text = cells.table, cells.table.name(position), as_text(values)
    if text.n_unique() > MOST_CATEGORIES:
        raise InputError(
            f"Column {quoted(name)} of {table.source} has {text.n_unique():,} categories and the "
            f"limit is {MOST_CATEGORIES:,}; group them, or leave the column out."
        )
    return Column(name, CATEGORY, categories=list(categories.found_in(cells, position, text)))


def mostly_measurements(text: pl.Series) -> bool:
    """Whether most cells are numbers with something more, as in 5 kg or <0.1."""
    return bool(2 * text.str.contains(_MEASUREMENT).sum() > text.count())


def _infer(cells: Cells, position: int, *, categorical: bool, wanted: bool) -> Column:
    table, name, given = cells.table, cells.table.name(position), cells.table.columns[position]
    if not table.names[position] and not (wanted or categorical):
        return Column(name, UNUSED, reason="it has no name")
    if given.dtype.is_nested() or given.dtype in (pl.Binary, pl.Object):
        return Column(name, UNUSED, reason="its cells are not single values")
    if categorical:
        return _category(cells, position, cells.plain(position))
    reading = cells.guess(position)
    values = reading.values
    if values.null_count() == len(values):
        return Column(name, UNUSED, reason="it is empty")
    if kind := NUMBER if values.dtype.is_numeric() else _temporal_kind(values):
        if given.dtype == pl.String and table.lines is None:
            table.notices.append(
                f"Column {quoted(name)} holds text, each cell of which is read as a {kind}."
            )
        return Column(name, kind, reading.convention)
    if values.dtype == pl.Boolean:
        return _category(cells, position, values)
    if given.dtype == pl.String and mostly_measurements(values):
        example = quoted(values.filter(values.str.contains(_MEASUREMENT))[0])
        table.notices.append(
            f"Column {quoted(name)} holds values such as {example}, which are not plain numbers "
            "or dates, so it is read as text, without their order."
        )
    if not wanted and (instead := categories.why_no_category(values)):
        return Column(name, UNUSED, reason=f"it looks like {instead}")
    return _category(cells, position, values)


def infer_layout(
    cells: Cells, positions: Sequence[int], categorical: Collection[int], *, wanted: bool = False
) -> Layout:
    """The layout of these columns. None that is `wanted` is taken for an identifier."""
    table, columns = cells.table, []
    for position in positions:
        table.find(table.name(position), cells.hints)  # refuses a repeated name
        column = _infer(cells, position, categorical=position in categorical, wanted=wanted)
        if column.reason is not None:
            notice = f"Column {quoted(column.name)} is left out: {column.reason}."
            if "looks like" in column.reason:
                notice += f" To use it: {cells.hints.option('categorical', column.name)}."
            table.notices.append(notice)
        columns.append(column)
    if all(column.kind == UNUSED for column in columns):
        raise InputError(
            f"{table.source} has no column to use as an input; add one. "
            + " ".join(table.notices[-3:])
        )
    hints = cells.hints
    return Layout(
        columns, table.named, [*hints.missing], [*hints.not_missing], hints.number_repeats
    )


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
