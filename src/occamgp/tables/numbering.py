"""Columns of whole numbers that only name or count the rows.

Their values alone look just like those of a time index, so the name and the targets decide.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl

from occamgp.tables.table import Floats, words_of

_TIMES = {
    *("t", "time", "timestep", "timestamp", "step", "tick", "frame", "epoch", "iter", "iteration"),
    *("cycle", "period", "wave", "date", "second", "sec", "minute", "min", "hour", "day", "week"),
    *("month", "quarter", "year", "yr", "age", "trend", "round", "generation", "lag"),
}
_COUNTING = {"no", "nr", "num", "number", "#"}
_KEYS = {
    "id",
    "uid",
    "key",
    "pk",
    "rowid",
    "rowname",
    "rownames",
    "rownum",
    "rownumber",
    "serial",
    "sno",
}
_THINGS = {"row", "record", "rec", "line", "entry", "case", "subject", "patient", "participant"}
_THINGS |= {
    "customer",
    "order",
    "invoice",
    "account",
    "respondent",
    "serial",
    "student",
    "employee",
}
# These may also count the readings of a signal.
_INDICES = {"index", "idx", "obs", "observation", "sample", "run", "i", "#", "no", "nr", "number"}
_FEWEST_SORTED = 20


def names_a_time(name: str) -> bool:
    return any(word.removesuffix("s") in _TIMES for word in words_of(name))


def _is_sorted(y: Floats) -> bool:
    steps = np.diff(y)
    return bool(len(y) >= _FEWEST_SORTED and (np.all(steps >= 0) or np.all(steps <= 0)))


def _is_ragged(y: Floats) -> bool:
    """Of sorted values. This measure is 1/2 for a sorted sample, and near 0 for a rising curve."""
    steps = np.abs(np.diff(y))
    both = steps[1:] + steps[:-1]
    return bool(np.mean(np.abs(np.diff(steps)) / np.where(both > 0, both, 1)) > 0.35)


def _runs_on(y: Floats) -> bool:
    """Whether each target tells of the next: von Neumann's ratio, by three standard errors."""
    if len(y) < 3 or not np.ptp(y):
        return False
    scaled = (y - y.mean()) / np.ptp(y)
    return bool(abs(1 - np.mean(np.diff(scaled) ** 2) / (2 * scaled.var())) > 3 / np.sqrt(len(y)))


def _tells_of(column: pl.Series, y: Floats) -> bool:
    """By Kruskal and Wallis's test among its categories, or among the fifths of its values."""
    from scipy.stats import kruskal  # slow to import, and seldom needed

    if column.dtype.is_numeric() or column.dtype.is_temporal():
        column = (5 * column.to_physical().rank("min") - 1) // len(column)
    rows = pl.DataFrame({"by": column, "y": y}).drop_nans("y").sort("y")
    groups = rows.group_by("by").agg("y")["y"].to_list()
    # One that comes in unbroken runs, as phases and dates do, may only be following the rows too.
    return len(rows["by"].rle()) > len(groups) and bool(kruskal(*groups).pvalue < 1e-3)


def numbers_the_rows(
    name: str, values: Floats, others: Iterable[pl.Series], targets: Floats, *, classes: bool
) -> bool:
    """`values` (N,) and `targets` (N, T) are NaN where missing. `others` are the other inputs."""
    present, words = values[~np.isnan(values)], words_of(name)
    if len(present) < 3 or np.any(present != np.round(present)):
        return False
    # A few rows may have been pasted twice.
    if not words or len(np.unique(present)) < 0.9 * len(present):
        return False
    if "(" in name or names_a_time(name):  # a unit, or time
        return False
    *first, last = words
    if last in _KEYS or words[0] in ("id", "unnamed") or (not first and last in _THINGS):
        return True
    if first and first[-1] in {*_THINGS, "s", "sl", "sr"} and last in _COUNTING | _INDICES:
        return True
    series = [y[~np.isnan(y)] for y in targets[np.argsort(values)[: len(present)]].T]
    counts_up = np.ptp(present) < 2 * len(present) and (present.min() <= 5 or last in _COUNTING)
    if counts_up and not classes:
        for y, in_order in zip(targets.T, series, strict=True):
            # A running total is sorted and ragged too, but then it is this column that explains it.
            by_target = _is_sorted(in_order) and _is_ragged(in_order)
            if by_target and (last in _COUNTING or any(_tells_of(each, y) for each in others)):
                return True
    return {*words} <= _INDICES and not any(
        _runs_on(y) and not (classes and np.count_nonzero(np.diff(y)) < len(set(y))) for y in series
    )
