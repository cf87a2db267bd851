"""A few fixed draws of a chain's noise, spread far more evenly than random ones."""

import numpy as np
from scipy.stats import qmc

from occamgp.parameters import Vector

_TRIES = 32


def _mirrored_midpoints(half: Vector) -> Vector:
    """Each column becomes a midpoint grid on (-1, 1), in the order that `half` suggests."""
    ranks = np.vstack([half, -half]).argsort(axis=0).argsort(axis=0)
    return np.asarray((2 * ranks + 1) / len(ranks) - 1)


def even_draws(count: int, main: list[bool]) -> Vector:
    """(count, Q) noise. `count` is 1 or a power of 2, and line i + count / 2 is minus line i.

    The `main` columns are the least correlated of several scrambled Sobol sets.
    """
    if count == 1:
        return np.zeros((1, len(main)))
    generator = np.random.default_rng(0)
    draws = _mirrored_midpoints(generator.uniform(-1, 1, (count // 2, len(main))))
    if any(main):
        sets = (qmc.Sobol(sum(main), seed=seed).random(count // 2) for seed in range(_TRIES))
        candidates = (_mirrored_midpoints(2 * each - 1) for each in sets)
        draws[:, main] = min(candidates, key=lambda each: float(np.sum((each.T @ each) ** 4)))
    return draws
