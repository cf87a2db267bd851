"""Counted work, in floating-point operations of a large matrix product that take as long.

The figures need only rank the options and bound the total. Two cores do about 1e11 per second.
"""

from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.tiles import Tiles
from occamgp.tiles.finders import TREES_ABOVE, most_compared

_OVERHEAD = 3e7  # of the Python around one pass


def _entry_of(tiles: Tiles, inputs: int) -> float:
    return (40 + 4 * inputs) * tiles.slowdown


def _entry(model: Model) -> float:
    return _entry_of(model.tiles, model.points.shape[1])


def _whitening(entry: float, rows: int, inducing: int) -> float:
    return _OVERHEAD + (rows + inducing) * inducing * (2.5 * inducing + entry)


def whitening(tiles: Tiles, data: Data, rows: int, inducing: int) -> float:
    """`low_rank`, for that many rows like those of `data`."""
    return _whitening(_entry_of(tiles, data.inputs.shape[1]), rows, inducing)


def product(model: Model, columns: int = 1) -> float:
    """One product with K."""
    return _OVERHEAD + len(model) ** 2 / 2 * (_entry(model) + (24 if columns > 1 else 0))


def search(model: Model, rows: int, neighbours: int) -> float:
    """For that many rows' neighbours. By brute force, all of them cost about one product."""
    brute = product(model) * rows / len(model)
    if not model.tiles.has_trees or len(model) <= TREES_ABOVE:
        return brute
    return min(brute, (1000 * len(model) + rows * most_compared(neighbours)) * _entry(model))


def conditionals(model: Model, rows: int, neighbours: int) -> float:
    size = min(neighbours + 1, len(model))
    return _OVERHEAD + rows * size**2 * (0.75 * _entry(model) + 0.45 * size)


def low_rank(model: Model, inducing: int) -> float:
    """The whitened statistics. Selecting the points costs as much, and the gradient twice that."""
    return _whitening(_entry(model), len(model), inducing)


def cholesky(model: Model) -> float:
    """The exact evidence. Its gradient costs twice that."""
    return product(model) + len(model) ** 3 / 2


def optimiser_step(parameters: int) -> float:
    return _OVERHEAD + 20.0 * parameters**3
