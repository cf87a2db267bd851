"""A table's rows as series in time, and the rows with which they go on."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from occamgp.errors import InputError
from occamgp.selection.timeline import find_timeline, series_keys
from occamgp.tables.future import Cadence
from occamgp.tables.layout import CATEGORY, UNUSED, Layout
from occamgp.tables.table import Floats, counted, listed, quoted
from occamgp.tables.times import time_hints


def _timeline(
    layout: Layout, encoded: Floats, used: list[int], time: int | None
) -> tuple[int, list[int]]:
    inputs = np.zeros(encoded.shape)
    inputs[:, used] = np.nan_to_num(encoded[:, used], nan=-1.0)
    inputs = np.unique(inputs, axis=0) if len(used) > 1 else inputs
    numeric = [each for each in used if layout.columns[each].kind != CATEGORY]
    if time is None and (found := find_timeline(inputs, numeric, time_hints(layout))):
        return found.column, found.keys
    if time is None and len(numeric) != 1:
        raise InputError(
            "A forecast needs an input that is the time, with several values: a date, or evenly "
            "spaced numbers with a name such as day or year."
        )
    time = numeric[0] if time is None else time
    return time, (series_keys(inputs, time) or []) if len(used) > 1 else []


class History:
    """Of the rows (N, D) that have a target (N,). `time` is that column, if it is known.

    Attributes:
        rows, encoded, values, times: Those that have a time too.
        keys, series: The columns that tell the series apart, and each one's rows in order of time.
        needed: The other columns that vary.
    """

    def __init__(
        self, layout: Layout, encoded: Floats, targets: Floats, time: int | None = None
    ) -> None:
        if not len(present := np.flatnonzero(~np.isnan(targets))):
            raise InputError("The target is missing in every row; give it values.")
        varies = np.ptp(np.nan_to_num(encoded[present], nan=-1.0), axis=0) > 0
        used = [i for i, each in enumerate(layout.columns) if varies[i] and each.kind != UNUSED]
        self.layout, (self.time, self.keys) = (
            layout,
            _timeline(layout, encoded[present], used, time),
        )
        self.rows = present[~np.isnan(encoded[present, self.time])]
        self.encoded, self.values = encoded[self.rows], targets[self.rows]
        self.times = self.encoded[:, self.time]
        self.needed = [column for column in used if column not in (self.time, *self.keys)]
        labels = np.nan_to_num(self.encoded[:, self.keys], nan=-1.0)
        order = np.lexsort([self.times, *labels.T[::-1]])
        self.series = np.split(
            order, 1 + np.flatnonzero(np.diff(labels[order], axis=0).any(axis=1))
        )
        self.cadence = Cadence.of(layout.columns[self.time], self.times)

    def labels(self, encoded: Floats) -> list[pl.Series]:
        """The columns that say which series each row is of."""
        return [
            pl.Series(column.name, list(map(column.label, codes)), dtype=pl.String)
            if (column := self.layout.columns[key]).kind == CATEGORY
            else pl.Series(column.name, codes, nan_to_null=True).cast(pl.Int64)
            for key, codes in zip(self.keys, encoded[:, self.keys].T, strict=True)
        ]

    def _next_rows(self, horizon: int | str) -> list[Floats]:
        found = []
        for rows in self.series:
            times = self.cadence.after(float(self.times[rows[-1]]), horizon)
            found.append(np.repeat(self.encoded[rows[-1:]], len(times), axis=0))
            found[-1][:, self.time] = times
        return found

    def future(self, horizon: int | str, given: Floats | None) -> list[Floats]:
        """Each series' next rows (n, D), with other inputs from the `given` rows at those times."""
        future = self._next_rows(horizon)
        if not self.needed:
            return future
        names = listed(self.layout.names[each] for each in self.needed)
        if given is None:
            raise InputError(
                f"The model also uses {names}, whose future values it cannot know. Give a table of "
                "them with their times (X, or --future), or fit without them."
            )

        def keys_of(rows: Floats) -> Iterator[tuple[float, ...]]:
            ticks = np.round(rows[:, self.time] / self.cadence.step * 1000)
            return map(tuple, np.c_[ticks, np.nan_to_num(rows[:, self.keys], nan=-1.0)].tolist())

        places: dict[tuple[float, ...], list[int]] = {}
        for place, key in enumerate(keys_of(given)):
            places.setdefault(key, []).append(place)
        for rows in future:
            for row, key in zip(rows, keys_of(rows), strict=True):
                if len(own := places.get(key, [])) != 1:
                    where = [self.cadence.written(row[None, self.time]), *self.labels(row[None])]
                    raise InputError(
                        f"The future values of {names} have {counted(len(own), 'row')} for "
                        f"{', '.join(f'{each.name} {quoted(str(each[0]))}' for each in where)}; "
                        "give one row for each step, or shorten the horizon."
                    )
                row[:] = given[own[0]]
        return future
