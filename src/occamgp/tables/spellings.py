"""Whether the targets tell apart the spellings of a category, as they do the genotypes AA and aa.

This is an F test of the spellings in an additive linear model of all the columns, so that a small
difference shows beside the large effects of other inputs.
"""

import numpy as np
from scipy.special import fdtrc

from occamgp.tables.table import Floats

_LEVEL = 1e-3  # the chance that a column's mere typing variants are kept apart
_FEWEST_ROWS, _MOST_ROWS, _MOST_TERMS, _MOST_PER_COLUMN, _MOST_TARGETS = 2, 5000, 300, 8, 20


def _indicators(codes: Floats, most: int) -> Floats:
    """(N, at most `most`) for the commonest codes."""
    levels, counts = np.unique(codes, return_counts=True)
    return np.asarray(codes[:, None] == levels[np.argsort(-counts, kind="stable")[:most]], float)


def _terms(values: Floats, is_category: bool) -> Floats:
    if is_category:
        return _indicators(np.nan_to_num(values, nan=-1), _MOST_TERMS // 10)
    if np.isnan(values).all() or not (spread := np.nanmax(values) - np.nanmin(values)):
        return np.empty((len(values), 0))
    scaled = 2 * (values - np.nanmin(values)) / spread - 1
    terms = np.polynomial.legendre.legvander(scaled, _MOST_PER_COLUMN)
    return np.asarray(np.nan_to_num(terms[:, 1:]), np.float64)


def _unexplained(design: Floats, y: Floats) -> tuple[Floats, int]:
    weights, _, rank, _ = np.linalg.lstsq(design, y, rcond=1e-10)
    return y - design @ weights, int(rank)


class SpellingTest:
    """For `encoded` columns (N, D), of which some are `categorical`, and `targets` (N, T)."""

    def __init__(
        self, encoded: Floats, categorical: list[bool], targets: Floats, *, classes: bool
    ) -> None:
        rows = np.flatnonzero(~np.isnan(targets).all(axis=1))
        self._rows = rows = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
        self._encoded = encoded[rows]
        y = _indicators(targets[rows, 0], _MOST_TARGETS) if classes else targets[rows]
        y = y[:, np.nanmax(y, axis=0, initial=-np.inf) > np.nanmin(y, axis=0, initial=np.inf)]
        self._y = np.nan_to_num((y - np.nanmean(y, axis=0)) / np.nanstd(y, axis=0))
        columns = zip(self._encoded.T[:_MOST_TERMS], categorical, strict=False)
        terms = np.hstack([np.ones((len(rows), 1)), *(_terms(*each) for each in columns)])
        # Keep the terms that say most, and leave most of the rows to measure the noise.
        centred = terms - terms.mean(axis=0)
        scores = np.square(centred.T @ self._y).sum(axis=1) / (np.square(centred).sum(0) + 1e-9)
        self._others = terms[:, np.argsort(-scores)[: min(_MOST_TERMS, len(rows) // 3)]]

    def tells_apart(self, column: int, spelled: Floats, tests: int) -> bool:
        """`spelled` (N,) numbers the spellings of one category, and is NaN in the other rows."""
        spelled = spelled[self._rows]
        each = _indicators(spelled, _MOST_PER_COLUMN)
        each = each[:, each.sum(axis=0) >= _FEWEST_ROWS]
        if each.shape[1] < 2 or not self._y.size:
            return False
        own = _terms(self._encoded[:, column], True)
        merged = np.column_stack([np.ones(len(own)), self._others, own, ~np.isnan(spelled)])
        before, rank = _unexplained(merged, self._y)
        after, fuller = _unexplained(np.hstack([merged, each]), self._y)
        if fuller == rank or (spare := len(spelled) - fuller) < 1:
            return False
        left = np.square(after).sum(axis=0) + 1e-12 * len(spelled)
        ratio = np.maximum(np.square(before).sum(axis=0) / left - 1, 0) * spare / (fuller - rank)
        return bool(fdtrc(fuller - rank, spare, ratio).min() * len(ratio) * tests < _LEVEL)
