"""Which rows are outliers, and so get a noise of their own (after Ament et al. 2024).

A long tail is part of the noise, and new rows will have it too. So the others' errors may follow
Student's t, and a row is set apart only if it lies beyond what even that explains.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, gammaln

from occamgp.parameters import Vector
from occamgp.policy import Policy

_FREEDOMS = np.array([3.0, 4.0, 6.0, 10.0, 20.0, 100.0])[:, None]
_LEAST = 4.5  # robust deviations, within which a few of 100,000 ordinary rows lie
_DECADES = 2.0  # over which an outlier's size is spread evenly, around any given size
_SUMMARY = 2000  # quantiles that stand for the bulk of a long table


def robust_scale(errors: Vector) -> float:
    """The standard deviation, were they normal. It takes a high quantile, as many may be zero."""
    return float(np.quantile(np.abs(errors), 0.8)) / 1.2816 + 1e-150


def _student(sizes: Vector, weights: Vector) -> float:
    """The log likelihood of the best Student's t, for errors of these sizes and weights."""
    squares, variances, rows = sizes**2, np.ones_like(_FREEDOMS), weights.sum()
    for _ in range(8):
        trust = (_FREEDOMS + 1) / (_FREEDOMS + squares / variances)
        variances = ((trust * squares) @ weights / (trust @ weights))[:, None] + 1e-12
    constant = gammaln((_FREEDOMS + 1) / 2) - gammaln(_FREEDOMS / 2)
    constant -= np.log(math.pi * _FREEDOMS * variances) / 2
    tails = (_FREEDOMS + 1) / 2 * np.log1p(squares / (_FREEDOMS * variances))
    return float(np.max(rows * constant[:, 0] - tails @ weights))


def recur(inputs: Vector, apart: NDArray[np.bool_]) -> bool:
    """Whether the rows set `apart` (n,) come at even steps of an input (n, D), as a season does."""
    for column in inputs.T:
        places = np.unique(column[apart])
        if 3 < len(places) < len(np.unique(column)) / 3:
            gaps = np.diff(places)
            if np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.05) > 0.7:
                return True
    return False


def log_prior_of_outliers(count: int, rows: int) -> float:
    """Of just these rows being the outliers, if their share is a priori around one in twenty."""
    return float(betaln(count + 0.5, rows - count + 10) - betaln(0.5, rows + 10))


def outliers_among(scores: Vector, policy: Policy) -> Vector:
    """(n,) the size of each outlier's score in robust deviations, and 0 for the other rows."""
    sizes, rows = np.abs(scores) / robust_scale(scores), len(scores)
    ordered, found = np.sort(sizes)[::-1], np.zeros(rows)
    most = min(int(np.sum(sizes > _LEAST)), int(policy.most_outliers * rows))
    if not most:
        return found
    bulk = ordered[most:][:: 1 + rows // _SUMMARY]
    values = np.append(ordered[:most], bulk)
    weights = np.append(np.ones(most), np.full(len(bulk), (rows - most) / len(bulk)))
    apart = np.append(0.0, -np.cumsum(np.log(2 * _DECADES * math.log(10) * ordered[:most])))
    # The best count is at a wide gap between sizes, so only those are tried.
    gaps = 1 + np.argsort(ordered[1 : most + 1] / ordered[:most], kind="stable")[:8]
    worth = {
        count: _student(values[count:], weights[count:])
        + apart[count]
        + log_prior_of_outliers(count, rows)
        - policy.observation_margin * (count > 0)
        for count in {0, most, *gaps.tolist()}
    }
    count = max(sorted(worth), key=worth.__getitem__)
    return np.where(sizes >= ordered[count - 1], sizes, 0.0) if count else found
