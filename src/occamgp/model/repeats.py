"""What equal targets say: the step to which they were rounded, and which rows are mere copies."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import erf

from occamgp.model.dataset import sorted_rows
from occamgp.parameters import Vector

_FEWEST_ROWS, _MANY_VALUES = 10, 10  # below which a common step may be the design's, or chance
_FEWEST_INPUTS = (
    20  # distinct values of a column, from which the noise can be learned without repeats
)


def resolution_of(targets: Vector) -> float:
    """The largest of ..., 0.1, 0.2, 0.5, 1, 2, ... that divides every target; 0 if none does."""
    values = np.unique(targets[:: 1 + len(targets) // 100_000])
    if len(targets) < _FEWEST_ROWS or len(values) < 4:
        return 0.0
    gap = float(np.diff(values).min())
    gap = gap if len(values) >= _MANY_VALUES else min(gap, 1.0)
    for step in np.outer(
        10.0 ** (math.floor(math.log10(gap) + 1e-6) - np.arange(4)), [5, 2, 1]
    ).ravel():
        ratios = values / step
        if (
            step < 1.001 * gap
            and np.abs(ratios).max() < 1e9
            and np.abs(ratios - ratios.round()).max() < 1e-4
        ):
            return float(step)
    return 0.0


def _ties_by_chance(differences: Vector, groups: NDArray[np.intp], step: float) -> float:
    """How many replicates would tie, beside those that differ so from their groups' first."""
    if not len(differences):
        return 0.0
    pooled = math.sqrt(np.mean(np.square(differences)))
    if pooled < 1.5 * step:  # the noise may be far below the step, and then nearly all would
        return math.inf
    _, firsts, which, counts = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    # Noise often grows with the target, so a group with a few values speaks for itself.
    own = np.sqrt(np.bincount(which, np.square(differences)) / counts)
    chance = erf(step / np.where(counts > 2, own, pooled) / 8**0.5)[which]
    # The more values a group has, the more there are to tie with.
    chance = (chance * (1 + np.arange(len(groups)) - firsts[which])).clip(max=0.9)
    return float(np.sum(chance / (1 - chance)))


def copies_in(encoded: Vector, targets: Vector) -> NDArray[np.intp]:
    """(K, 2) each row that is a copy, and the row that it copies. Missing targets are NaN.

    Rows that agree in every input and in the target are copies, unless replicates tie that often
    by chance, or there are so many that the target must simply have no noise.
    """
    rows, none = np.flatnonzero(~np.isnan(targets)), np.empty((0, 2), np.intp)
    if len(np.unique(targets[rows])) == len(rows):
        return none
    keys = np.column_stack([np.nan_to_num(encoded[rows], nan=1e200), targets[rows]])
    order, is_first = sorted_rows(keys)
    keys, copied = keys[order], np.flatnonzero(~is_first)
    replicate = is_first[1:] & (keys[1:, :-1] == keys[:-1, :-1]).all(axis=1)
    # Sorted neighbours are closer than pairs at random, so each is set against its group's first.
    starts = np.flatnonzero(np.append(True, (keys[1:, :-1] != keys[:-1, :-1]).any(axis=1)))
    others = 1 + np.flatnonzero(replicate)
    groups = starts[np.searchsorted(starts, others) - 1]
    differences = keys[others, -1] - keys[groups, -1]
    step = float(np.diff(np.unique(keys[:, -1])).min(initial=np.inf))
    expected = _ties_by_chance(differences, groups, step)
    if not len(copied) or math.isinf(step) or len(copied) <= 3 * (expected + math.sqrt(expected)):
        return none
    if len(rows) > 3 * is_first.sum():
        most = max(len(np.unique(column)) for column in keys[is_first, :-1].T)
        whole = (keys[:, :-1] % 1 == 0).all()  # as the codes of categories are
        if whole or most < _FEWEST_INPUTS:
            return none
    firsts = np.flatnonzero(is_first)
    return np.column_stack(
        [rows[order[copied]], rows[order[firsts[np.searchsorted(firsts, copied) - 1]]]]
    )
