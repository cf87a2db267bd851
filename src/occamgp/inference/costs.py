"""Counted work, in floating-point operations of a large matrix product that take as long.

The figures need only rank the options and bound the total. Two cores do about 1e11 per second.
"""

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.systems import System
from occamgp.model.dataset import Dataset
from occamgp.policy import Policy
from occamgp.runtime import ranks
from occamgp.tiles import Tiles
from occamgp.tiles.finders import most_compared, trees_above

_OVERHEAD = 3e7  # of the Python around one pass


def _entry_of(tiles: Tiles, inputs: int) -> float:
    return (40 + 4 * inputs) * tiles.slowdown


def _entry(model: FiniteGP) -> float:
    return _entry_of(model.tiles, model.points.shape[1])


def _whitening(entry: float, rows: int, inducing: int) -> float:
    return _OVERHEAD + (rows + inducing) * inducing * (2.5 * inducing + entry)


def whitening(tiles: Tiles, data: Dataset, rows: int, inducing: int) -> float:
    """`nystrom`, for that many rows like those of `data`."""
    return _whitening(_entry_of(tiles, data.inputs.shape[1]), rows, inducing)


def product(model: FiniteGP, columns: int = 1) -> float:
    """One product with K."""
    by_columns = 3 * max(columns, 8) if columns > 1 else 0
    return _OVERHEAD + len(model) ** 2 / 2 * (_entry(model) + by_columns)


def multiplication(model: FiniteGP, columns: int = 1) -> float:
    """One `FiniteGP.multiply`, which in few inputs is far less."""
    return _OVERHEAD + (product(model, columns) - _OVERHEAD) * model.products.share


def search(model: FiniteGP, rows: int, neighbours: int) -> float:
    """For that many rows' neighbours. By brute force, all of them cost about one product."""
    brute = product(model) * rows / len(model)
    if not model.tiles.has_trees or len(model) <= trees_above(model.data.inputs.shape[1]):
        return brute
    return min(brute, (1000 * len(model) + rows * most_compared(neighbours)) * _entry(model))


def conditionals(model: FiniteGP, rows: int, neighbours: int) -> float:
    size = min(neighbours + 1, len(model))
    return _OVERHEAD + rows * size**2 * (0.75 * _entry(model) + 0.45 * size)


def supernodes(model: FiniteGP, size: int) -> float:
    """Their factor. A block has about four times as many rows as members."""
    return _OVERHEAD + len(model) * (size + 1) * (8 * _entry(model) + 30 * (size + 1))


def nystrom(model: FiniteGP, inducing: int) -> float:
    """The whitened statistics. Selecting the points costs as much, and the gradient twice that."""
    return _whitening(_entry(model), len(model), inducing)


def cholesky(model: FiniteGP) -> float:
    """The exact evidence. Its gradient costs twice that."""
    return product(model) + len(model) ** 3 / 2


def cholesky_with(model: FiniteGP, inputs: int) -> float:
    """The same, as if it had so many inputs."""
    return cholesky(model) + len(model) ** 2 / 2 * (_entry_of(model.tiles, inputs) - _entry(model))


def filtering(system: System) -> float:
    """One pass of the Kalman filter, without the Python around it. A gradient costs about six."""
    return len(system) * (30 * system.size**2 + 300 * system.size + 2000)


def optimiser_step(parameters: int) -> float:
    return _OVERHEAD + 20.0 * parameters**3


def affords_products(model: FiniteGP, policy: Policy, *, exactly: bool = False) -> bool:
    """Whether conjugate gradients could get anywhere, within the bound on effort."""
    if len(model) <= policy.long_table:
        return True
    cost = product(model) if exactly else multiplication(model)
    return policy.fewest_products * cost <= 2 * policy.effort_for(len(model)) * ranks.count()
