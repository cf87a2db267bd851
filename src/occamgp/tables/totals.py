"""Rows that are the sums of the rows above them or below them, whatever their labels.

A row is taken for a total where it would hardly match those sums by chance. That chance is gauged
from the digits that agree, from whether the row outgrows all that it sums, and from its label.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from occamgp.tables import numbers
from occamgp.tables.table import Floats, Table, counted

_TOTAL_WORD = r"(?i)\b((sub|grand)?totals?|sum)\b"
_CHANCE = 1e-4
_MOST_ROWS = 2**20  # as in a spreadsheet, which is where totals come from
_MOST_COLUMNS, _MOST_CELLS = 32, 2**22  # that are searched, from both ends of the table
_SAMPLE, _LOOKED_AT, _FIRST_WINDOW, _MOST_STARTS = 200, 2000, 256, 200


class _RunningSums:
    """Of `values` (N, C) with NaN for gaps, in rows that have these `labels`."""

    def __init__(self, values: Floats, labels: list[pl.Series]) -> None:
        self._values, self._filled = values, ~np.isnan(values)
        self._running = np.vstack([np.zeros(values.shape[1]), np.nancumsum(values, axis=0)])
        gaps = np.diff(ordered := np.sort(values[:_LOOKED_AT], axis=0), axis=0)
        # The least step between a column's values, but for the noise of arithmetic on them.
        self._steps = np.min(gaps, axis=0, where=gaps > 1e-12 * np.abs(ordered[1:]), initial=1e100)
        self._worded, self._odd = np.zeros((2, len(values)), bool)
        for label in labels:
            rare = label.is_unique() | label.is_null()
            self._odd |= rare.to_numpy() & (2 * rare.sum() < len(label))
            self._worded |= label.str.contains(_TOTAL_WORD).fill_null(False).to_numpy()
        self._odd_share = self._odd.mean()
        self.totals: list[int] = []
        self._is_data, self._removed = np.ones(len(values), bool), np.zeros(values.shape[1])
        # Where a block may start: its row, and the sum of the data above it.
        self._starts = [(0, self._removed)]

    def _matches(self, rows: slice, start: int, above: Floats) -> tuple[NDArray[np.bool_], Floats]:
        """(n, C) which cells are the sum from `start`, to within rounding; and by what error."""
        values, counts = self._values[rows], np.arange(rows.start, rows.stop)[:, None] - start
        errors = np.abs(values - (self._running[rows] - self._removed - above))
        allowed = np.minimum(self._steps * np.sqrt(counts + 1), 0.01 * np.abs(values))
        return (errors <= allowed + 1e-9 * np.abs(values)) & (values != 0), errors

    def _is_total(self, row: int, start: int, matches: NDArray[np.bool_], errors: Floats) -> bool:
        last, odd = slice(max(start, row - _LOOKED_AT), row), self._odd[row]
        block = np.nan_to_num(self._values[last][self._is_data[last]][:, matches])
        if not len(terms := np.sort(np.abs(block), axis=0)):
            return False
        most_agree = 2 * matches.sum() > self._filled[row].sum()
        if self._worded[row] and (odd or most_agree):
            return bool(len(terms) > 1 or self.totals or odd)
        if len(terms) == 1 and not (odd and self.totals):  # it may be a row that was pasted twice
            return False
        # In a series that doubles, every row is about the sum of those above.
        if len(terms) > 2 and np.allclose(block[-1], block[:-1].sum(axis=0), rtol=0.02, atol=0):
            return False
        sizes = np.abs(self._values[row, matches])
        slack = np.maximum(np.maximum(self._steps, 2 * errors)[matches], 1e-9 * sizes)
        # To repeat the one value that dwarfs the others is no sign of having added them.
        telling = np.minimum(sizes, terms[:-1].sum(axis=0)) if len(terms) > 1 else sizes
        # Columns may be multiples of one another, so no more than two count.
        chance = np.prod(np.sort(slack / np.maximum(slack, telling))[:2])
        # Few rows outgrow all those above them. Any other has had as many tries as there are rows.
        chance *= 1 / len(terms) if np.all(sizes > terms[-1]) else row - start
        chance *= (self._odd_share if odd else 1) * (1 if most_agree else self._filled[row].sum())
        return bool(chance < _CHANCE)

    def _first_in(self, rows: slice, start: int, above: Floats) -> Iterator[int]:
        matches, errors = self._matches(rows, start, above)
        agreeing = matches.sum(axis=1)
        # Beside its sums, a total may hold means, ratios or a year.
        filled = self._filled[rows].sum(axis=1)
        enough = self._odd[rows] | (agreeing >= np.maximum(filled.clip(max=2), filled / 3))
        for i in np.flatnonzero(enough & (agreeing > 0)).tolist():
            if self._is_total(rows.start + i, start, matches[i], errors[i]):
                yield rows.start + i
                return

    def _take(self, total: int) -> None:
        self.totals.append(total)
        self._is_data[total] = False
        self._removed = self._removed + np.nan_to_num(self._values[total])
        self._starts.append((total + 1, self._running[total + 1] - self._removed))

    def _lone_totals(self) -> list[int]:
        """The rows that would be totals of groups of one, if such open the present block."""
        found, row, values = [], self._starts[-1][0] + 1, self._values
        while row < len(values) and np.array_equal(values[row], values[row - 1], equal_nan=True):
            found.append(row)
            row += 2
        return found

    def search(self) -> None:
        """A block starts at the top or after a total. Totals of totals follow one another."""
        row, window, count, lone = 1, _FIRST_WINDOW, len(self._values), self._lone_totals()
        while row < count:
            rows, found, later = slice(row, min(row + window, count)), list[int](), list[int]()
            for start in (self._starts[0], *self._starts[1:][-1:]):
                found += self._first_in(rows, *start)
            if self.totals and self.totals[-1] == row - 1:
                found += [row] * self._closes_several(row)
            # Groups of one are believed once the group after them has a total too.
            if lone and (after := lone[-1] + 1) < rows.stop:
                beyond, above = (
                    slice(max(row, after), rows.stop),
                    self._running[after] - self._removed,
                )
                later += self._first_in(beyond, after, above)
            if not found + later:
                row, window = rows.stop, min(2 * window, 2**16)
                continue
            for total in [*lone * (min(found + later) not in found), min(found + later)]:
                self._take(total)
            row, window, lone = total + 1, _FIRST_WINDOW, self._lone_totals()

    def _closes_several(self, row: int) -> bool:
        starts = self._starts[-_MOST_STARTS:-1]
        sums = self._running[row] - self._removed - np.array([above for _, above in starts])
        near = np.isclose(sums, self._values[row], rtol=0.01, atol=0).any(axis=1)
        one = slice(row, row + 1)
        return any(list(self._first_in(one, *starts[i])) for i in np.flatnonzero(near))


def _numbers_and_labels(columns: list[pl.Series]) -> tuple[list[Floats], list[pl.Series]]:
    found, labels = [], []
    for column in columns:
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = column.cast(pl.String).str.strip_chars().replace("", None)
            sample = column.drop_nulls().head(_SAMPLE)
            if 2 * numbers.parse_loosely(sample).count() <= len(sample):
                labels.append(column)
                continue
            values = numbers.parse_loosely(column)
            # A year or a size may be the column in which "Total" is written.
            labels += [column] * (values.count() < column.count())
            column = values
        if column.dtype.is_numeric():
            floats = column.cast(pl.Float64).to_numpy()
            found.append(np.where(np.abs(floats) < 1e100, floats, np.nan))
    return found, labels


def total_rows(table: Table, targets: Floats | None = None) -> list[int]:
    """Of the table with any `targets` (N, T) beside it. They are mentioned in its notices."""
    if len(table) > _MOST_ROWS:
        return []
    half = min(_MOST_COLUMNS, _MOST_CELLS // len(table)) // 2
    found, labels = _numbers_and_labels(table.columns[:half] + table.columns[half:][-half:])
    if not (found := found + ([] if targets is None else list(targets.T))):
        return []
    values = np.column_stack(found)
    (sums := _RunningSums(values, labels)).search()
    totals, where = sums.totals, "above"
    if not totals:  # a pivot table may put each total before its group
        (sums := _RunningSums(values[::-1], [label.reverse() for label in labels])).search()
        totals, where = [len(values) - 1 - row for row in reversed(sums.totals)], "below"
    if totals:
        table.notices.append(
            f"{table.source}: skipped {counted(len(totals), 'row')} of totals of the rows {where}, "
            f"from row {table.row_number(totals[0])}."
        )
    return totals


def without_totals(table: Table) -> Table:
    if not (totals := total_rows(table)):
        return table
    kept = np.delete(np.arange(len(table)), totals)
    return replace(
        table,
        columns=[column.gather(kept) for column in table.columns],
        lines=None if table.lines is None else table.lines[kept],
        origins=kept,
    )
