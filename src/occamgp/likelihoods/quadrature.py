"""Nodes for expectations under a standard normal."""

from functools import cache

import numpy as np
from numpy.polynomial import hermite_e
from scipy.special import ndtri

from occamgp.parameters import Vector

# Found once, here, since finding them takes an eigendecomposition that a fit may not want.
_RULES = {count: hermite_e.hermegauss(count) for count in (8, 20, 40, 64)}


def hermite(count: int) -> tuple[Vector, Vector]:
    """Gauss-Hermite nodes, and weights that sum to 1."""
    nodes, weights = _RULES[count]
    return nodes, weights / weights.sum()


def strata(count: int) -> Vector:
    """The medians of `count` equally likely intervals."""
    return np.asarray(ndtri((np.arange(count) + 0.5) / count))


@cache
def hypercube(count: int, dimensions: int, seed: int = 0) -> Vector:
    """(2 count, dimensions) a Latin hypercube and its mirror image."""
    # NumPy never changes this generator's stream, so a saved model keeps its predictions.
    order = np.random.RandomState(seed).random_sample((count, dimensions)).argsort(axis=0)
    return np.vstack([strata(count)[order], -strata(count)[order]])
