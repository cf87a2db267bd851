"""A few fixed draws of a chain's noise, spread far more evenly than random ones.

They form a mirrored Latin hypercube with nearly orthogonal columns (Ye 1998). Sobol points will
not do: sixteen of them in six dimensions correlate by 0.75, which ties one range to another.
"""

import numpy as np

from occamgp.parameters import Vector

_TRIES = 2000


def _columns(count: int, size: int, generator: np.random.Generator) -> Vector:
    """(count, size) midpoint grids on (-1, 1), in random orders with mirrored halves."""
    half = generator.uniform(-1, 1, (count // 2, size))
    ranks = np.vstack([half, -half]).argsort(axis=0).argsort(axis=0)
    return np.asarray((2 * ranks + 1) / count - 1)


def even_draws(count: int, main: list[bool]) -> Vector:
    """(count, Q) noise. `count` is 1 or even, and line i + count / 2 is minus line i.

    Each of the `main` columns is the least like those before it, and so are its squares.
    """
    if count == 1:
        return np.zeros((1, len(main)))
    generator = np.random.default_rng(0)
    draws, tried = _columns(count, len(main), generator), _columns(count, _TRIES, generator)
    likeness, squares = np.zeros(_TRIES), tried**2 - np.mean(tried**2)
    for column in np.flatnonzero(main):
        best = int(likeness.argmin())
        draws[:, column] = tried[:, best]
        likeness += (tried[:, best] @ tried) ** 2 + (squares[:, best] @ squares) ** 2
    return draws
