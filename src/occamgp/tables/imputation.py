"""Filling a row's gaps from its other columns, as if their normal scores were jointly Gaussian.

Scores come from ranks, so skew and outliers do not matter. With unrelated columns a gap becomes
the median.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from occamgp.tables.table import Floats

MOST_COLUMNS = 300  # beyond this, gaps become medians
_SAMPLE, _ROUNDS, _TAIL = 2000, 6, 0.01


def _rank_corners(knots: Floats) -> tuple[Floats, Floats]:
    distinct, which = np.unique(knots, return_inverse=True)
    return distinct, np.bincount(which, np.linspace(0, 1, len(knots))) / np.bincount(which)


def ranks(values: Floats, knots: Floats) -> Floats:
    """From 0 to 1, given a column's evenly spaced quantiles; NaN stays NaN."""
    return np.where(np.isnan(values), np.nan, np.interp(values, *_rank_corners(knots)))


def rank_slopes(values: Floats, knots: Floats) -> Floats:
    """The derivative of `ranks`; at a corner, that to its right."""
    corners, levels = _rank_corners(knots)
    return np.pad(np.diff(levels) / np.diff(corners), 1)[np.searchsorted(corners, values, "right")]


def _scores(values: Floats, knots: Floats) -> Floats:
    found = np.column_stack([ranks(*pair) for pair in zip(values.T, knots, strict=True)])
    return np.asarray(ndtri(found.clip(_TAIL, 1 - _TAIL)))


def _conditioned(scores: Floats, precision: Floats) -> tuple[Floats, Floats]:
    """The scores with each gap at its conditional mean, and the sum of the gaps' covariances."""
    missing = np.isnan(scores)
    filled, unexplained = np.where(missing, 0.0, scores), np.zeros_like(precision)
    patterns: dict[bytes, list[int]] = {}
    for row in np.flatnonzero(missing.any(axis=1)).tolist():
        patterns.setdefault(missing[row].tobytes(), []).append(row)
    for rows in map(np.array, patterns.values()):
        gaps = np.flatnonzero(missing[rows[0]])
        covariance = np.linalg.inv(precision[np.ix_(gaps, gaps)])
        filled[np.ix_(rows, gaps)] = -filled[rows] @ precision[:, gaps] @ covariance
        unexplained[np.ix_(gaps, gaps)] += len(rows) * covariance
    return filled, unexplained


def learn_precision(values: Floats, knots: Floats) -> Floats:
    """(C, C) for numeric columns (N, C), by EM, shrunk as if C more rows showed no correlation."""
    columns = values.shape[1]
    if len(values) > _SAMPLE:  # sorted first, so that the rows' order does not matter
        values = values[np.lexsort(values.T)[:: -(-len(values) // _SAMPLE)]]
    scores, precision = _scores(values, knots), np.eye(columns)
    for _ in range(_ROUNDS):
        filled, unexplained = _conditioned(scores, precision)
        scatter = filled.T @ filled + unexplained + columns * np.eye(columns)
        precision = np.linalg.inv(scatter / (len(values) + columns))
    return precision


def impute(values: Floats, knots: Floats, precision: Floats) -> Floats:
    """(N, C) with the gaps filled."""
    found = ndtr(_conditioned(_scores(values, knots), precision)[0])
    # The outer knots are the extremes, which may be wild.
    levels, inner = np.linspace(0, 1, knots.shape[1])[1:-1], knots[:, 1:-1]
    guesses = [np.interp(rank, levels, own) for rank, own in zip(found.T, inner, strict=True)]
    return np.where(np.isnan(values), np.column_stack(guesses), values)
