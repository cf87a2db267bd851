"""The sizes that a memory limit allows, from the bytes of `Dataset.room`."""

import math

from occamgp.model.dataset import Dataset
from occamgp.runtime import ranks, threads


def of_dense(data: Dataset) -> float:
    return 8.0 * len(data) * (len(data) + 2048)


def most_inducing(data: Dataset, copies: int = 1) -> float:
    """A power of two. Half the room goes to M x M matrices, of which each thread has some.

    Some methods hold several `copies` of them all.
    """
    if math.isinf(data.room):
        return math.inf
    with threads.team() as workers:
        together = ranks.current()
        count = together.largest(workers.size)[0] if together else workers.size
    return 2.0 ** math.floor(math.log2(data.room / copies / 16 / (10 + 4 * count)) / 2)


def most_neighbours(data: Dataset) -> float:
    """For the factors and the vectors of conjugate gradients."""
    return (0.7 * data.room / len(data) - 800) / 28 - 1
