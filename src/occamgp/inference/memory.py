"""The sizes that a memory limit allows, from the bytes of `Dataset.room`."""

import math

from occamgp.model.dataset import Dataset
from occamgp.runtime import ranks, threads


def of_dense(data: Dataset) -> float:
    return 8.0 * len(data) * (len(data) + 2048)


def _threads() -> int:
    with threads.team() as workers:
        together = ranks.current()
        return together.largest(workers.size) if together else workers.size


def most_inducing(data: Dataset, copies: int = 1) -> float:
    """A power of two. Half the room goes to M x M matrices, of which each thread has some.

    Some methods hold several `copies` of them all.
    """
    if math.isinf(data.room):
        return math.inf
    return 2.0 ** math.floor(math.log2(data.room / copies / 16 / (10 + 4 * _threads())) / 2)


def largest_supernode(data: Dataset) -> float:
    """Each thread factorises a block of up to five times as many rows, in a quarter of the room."""
    if math.isinf(data.room):
        return math.inf
    return math.sqrt(data.room / 4 / 8 / _threads()) / 5 - 1


def most_neighbours(data: Dataset) -> float:
    """For the factors and the vectors of conjugate gradients."""
    return (0.7 * data.room / len(data) - 800) / 32 - 1
