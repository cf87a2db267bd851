"""Conditioning each row on its nearest earlier rows (Vecchia 1988).

A log-determinant is a sum of log conditional variances, and conditioning on fewer rows can only
raise each of them. So these conditionals give a proven upper bound on logdet Kh, for any choice
of neighbours. Their quadratic term bounds nothing; it only leads the way to good hyperparameters.
"""

import numpy as np
import torch
from torch import Tensor

from occamgp.gp.model import Model
from occamgp.linalg.sparse import SparseTriangle
from occamgp.optimise import Evaluation
from occamgp.parameters import Vector
from occamgp.tiles.base import Tiles, Wanted


def find_neighbours(tiles: Tiles, points: Tensor, count: int, sample: int | None = None) -> Tensor:
    """(n, m + 1) int32: each row's nearest earlier rows, then itself.

    With `sample`, only that many rows, evenly spaced, still with all earlier rows to choose from.
    """
    size = len(points)
    taken = size if sample is None else min(sample, size)
    rows = (2 * torch.arange(taken, device=points.device) + 1) * size // (2 * taken)
    found = tiles.nearest(points[rows], points, rows, min(count, size - 1))
    return torch.cat([found, rows[:, None].to(found.dtype)], dim=1)


def logdet_from(rows: Tensor, size: int) -> float:
    """The bound on logdet Kh for `size` rows; an estimate of it if `rows` are a sample."""
    return -2 * size * float(rows[:, -1].log().mean())


def likelihood(model: Model, index: Tensor, *, gradient: bool = True) -> Evaluation:
    """Vecchia's approximation to the evidence, scaled up to all rows if `index` is a sample."""
    wanted: Wanted = "likelihood" if gradient else None
    found = model.tiles.condition(
        model.points, model.noise, model.targets, index, wanted, model.noise_slopes
    )
    weight = len(model) / len(index)
    quadratic = weight * float(found.residuals.square().sum())
    value = model.evidence(quadratic, logdet_from(found.rows, len(model)))

    def information() -> Vector:
        """The scores' outer products, which estimate the Fisher information."""
        return model.with_repeats(weight * (found.scores.T @ found.scores))

    if not gradient:
        return Evaluation(value, np.empty(0))
    slope = model.evidence_gradient(2 * weight * np.einsum("ij->j", found.scores))
    return Evaluation(value, slope, information if model.tiles.scores_per_row else None)


class NeighbourFactor:
    """The sparse U with U'U close to Kh^-1, whose rows are the conditionals.

    Attributes:
        logdet: -2 logdet U, an upper bound on logdet Kh.
        logdet_gradient: Its gradient, if the model's `noise_slopes` are given.
    """

    unit_diagonal = True  # of U Kh U'

    def __init__(
        self,
        tiles: Tiles,
        points: Tensor,
        noise: Tensor,
        index: Tensor,
        noise_slopes: Tensor | None = None,
    ) -> None:
        wanted: Wanted = None if noise_slopes is None else "logdet"
        found = tiles.condition(points, noise, noise, index, wanted, noise_slopes)
        self.logdet = logdet_from(found.rows, len(points))
        self.logdet_gradient = 2 * found.scores.sum(axis=0)
        self._noise = noise
        self._triangle = SparseTriangle(index, found.rows)

    def precondition(self, right: Tensor) -> Tensor:
        return self._triangle.gram_product(right)

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        """(N, count) columns U^-1 z for random signs z."""
        signs = generator.choice([-1.0, 1.0], size=(len(self._noise), count))
        return self._triangle.solve(torch.from_numpy(signs).to(self._noise.device))
