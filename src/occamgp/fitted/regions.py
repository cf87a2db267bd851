"""Where an experiment may be run: each input's range or choices, and rows from within them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.stats import qmc

from occamgp.errors import InputError
from occamgp.tables import inputs
from occamgp.tables.layout import CATEGORY, DATE, NUMBER, TIME, UNUSED, ZONED_DATE, Column, Layout
from occamgp.tables.table import Floats, listed, quoted

_MICROSECONDS = {DATE: 8.64e10, ZONED_DATE: 8.64e10, TIME: 3.6e9}  # in a day, and in an hour


@dataclass(frozen=True, eq=False)
class Region:
    """For each input, equally likely encoded `values`; where it is `continuous`, its quantiles."""

    values: list[Floats]
    continuous: NDArray[np.bool_]

    def rows_at(self, units: Floats) -> Floats:
        """Encoded rows (n, D), from points of the unit cube."""
        found = np.empty_like(units)
        for i, values in enumerate(self.values):
            if self.continuous[i]:
                found[:, i] = np.interp(units[:, i], np.linspace(0, 1, len(values)), values)
            else:
                found[:, i] = values[
                    np.minimum((units[:, i] * len(values)).astype(int), len(values) - 1)
                ]
        return found

    def units_of(self, rows: Floats) -> Floats:
        """The points of the unit cube that are nearest to encoded rows (n, D)."""
        found = np.empty_like(rows)
        for i, values in enumerate(self.values):
            own = np.where(np.isnan(rows[:, i]), values[0], rows[:, i])
            if self.continuous[i]:
                found[:, i] = np.interp(own, values, np.linspace(0, 1, len(values)))
            else:
                found[:, i] = (np.abs(own[:, None] - values).argmin(axis=1) + 0.5) / len(values)
        return found

    @property
    def varying(self) -> list[int]:
        return [i for i, values in enumerate(self.values) if np.ptp(values) > 0]


def spread_evenly(count: int, size: int, generator: np.random.Generator) -> Floats:
    """(count, size) scrambled Sobol points in the unit cube. The count is a power of two."""
    if size > qmc.Sobol.MAXDIM:
        return generator.random((count, size))
    return np.asarray(qmc.Sobol(size, seed=generator).random(count))


def _encoded(column: Column, given: Sequence[Any]) -> Floats:
    found = inputs.encode(
        Layout([column], named=True), pl.DataFrame({column.name: list(given)}, strict=False)
    )
    if np.isnan(found).any() or not len(found):
        raise InputError(f"The bounds of {quoted(column.name)} lack a value; got {given!r}.")
    return found[:, 0]


def _by_position(layout: Layout, bounds: Any) -> dict[int, Any]:
    if bounds is None:
        return {}
    if isinstance(bounds, Mapping):
        return {inputs.position_in(layout, name): each for name, each in bounds.items()}
    pairs = np.asarray(bounds, dtype=object)
    if pairs.shape != (len(layout.columns), 2):
        raise InputError(
            f"bounds must be a dict by the inputs' names, or (low, high) for each of the "
            f"{len(layout.columns)} inputs; got the shape {pairs.shape}."
        )
    return dict(enumerate(map(tuple, pairs)))


def _are_codes(values: Floats) -> bool:
    """Whether they repeat, and are all the whole numbers from 0 or 1 up, as a switch's are."""
    levels = np.unique(values)
    in_turn = np.array_equal(levels, np.arange(len(levels)) + (levels[0] == 1))
    return in_turn and len(values) >= 2 * len(levels)


def region_of(layout: Layout, seen: Floats, bounds: Any, *, as_seen: bool) -> Region:
    """An input that has no `bounds` covers what was `seen` (N, D): evenly, or else `as_seen`.

    A tuple (low, high) is a range, a list holds the choices, and any other value is held fixed.
    """
    given, values, continuous = _by_position(layout, bounds), [], []
    for i, column in enumerate(layout.columns):
        own, ordered = given.get(i), column.kind not in (CATEGORY, UNUSED)
        if own is None:
            found = np.sort(seen[~np.isnan(seen[:, i]), i])
            found = found[found >= 0] if column.kind == CATEGORY else found
            found = found if len(found) else np.zeros(1)
            ordered &= as_seen or not _are_codes(found)
            found = found if as_seen else found[[0, -1]] if ordered else np.unique(found)
        else:
            several = isinstance(own, Iterable) and not isinstance(own, str)
            found = _encoded(column, list(own) if several else [own])
            ordered &= isinstance(own, tuple)
            if ordered and not (len(found) == 2 and found[0] <= found[1]):
                raise InputError(
                    f"The range of {quoted(column.name)} must be (low, high); got {own!r}."
                )
            if column.kind == CATEGORY and (found < 0).any():
                raise InputError(
                    f"The model knows only these categories of {quoted(column.name)}: "
                    f"{listed(column.spellings or column.categories)}; choose among them."
                )
        values.append(found)
        continuous.append(ordered)
    return Region(values, np.array(continuous))


def decoded(layout: Layout, encoded: Floats) -> pl.DataFrame:
    """As a user would write the rows, without the columns that the model leaves out."""

    def series(column: Column, values: Floats) -> pl.Series:
        if column.kind == CATEGORY:
            return pl.Series(column.name, list(map(column.label, values)), dtype=pl.String)
        if column.kind == NUMBER:
            return pl.Series(column.name, values)
        ticks = pl.Series(column.name, (values * _MICROSECONDS[column.kind] / 1e6).round() * 1e6)
        zone = "UTC" if column.kind == ZONED_DATE else None
        return ticks.cast(pl.Int64).cast(
            pl.Duration("us") if column.kind == TIME else pl.Datetime("us", zone)
        )

    pairs = zip(layout.columns, encoded.T, strict=True)
    return pl.DataFrame([series(*each) for each in pairs if each[0].kind != UNUSED])
