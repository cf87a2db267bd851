"""Conditioning each row on its nearest earlier rows (Vecchia 1988).

A log-determinant is a sum of log conditional variances, and conditioning on fewer rows can only
raise each of them. So these conditionals give a proven upper bound on logdet Kh, for any choice
of neighbours. Their quadratic term bounds nothing; it only leads the way to good hyperparameters.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.numerics.optimise import Evaluation
from occamgp.numerics.sparse import SparseTriangle
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks
from occamgp.tiles.base import Conditionals, Tiles, Wanted

AT_ONCE = 2**22  # neighbours, in a pass that keeps none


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


def in_turn(
    tiles: Tiles, points: Tensor, noise: Tensor, y: Tensor, count: int, mine: slice = slice(None)
) -> Iterator[Conditionals]:
    """Some rows at a time, each given its `count` nearest earlier ones, in bounded memory."""
    find, count = tiles.finder(points), min(count, len(points) - 1)
    own = torch.arange(len(points), device=points.device)[mine]
    for span in chunks(len(own), AT_ONCE // (count + 1)):
        found = find(points[own[span]], own[span], count)
        yield tiles.condition(points, noise, y, torch.cat([found, own[span, None].int()], dim=1))


def _terms(found: Conditionals) -> Tensor:
    """Its rows' shares of the quadratic term and of the log-determinant."""
    return torch.stack([found.residuals.square().sum(), -2 * found.rows[:, -1].log().sum()])


def terms_of_all(model: FiniteGP, count: int) -> list[float]:
    """Vecchia's quadratic term, which is no bound, and the bound on logdet Kh."""
    with ranks.divided(total := model.noise.new_zeros(2)) as mine:
        for found in in_turn(model.tiles, model.points, model.noise, model.targets, count, mine):
            total += _terms(found)
    return total.tolist()


def likelihood(model: FiniteGP, index: Tensor, *, gradient: bool = True) -> Evaluation:
    """Vecchia's approximation to the evidence, scaled up to all rows if `index` is a sample."""
    wanted: Wanted = "likelihood" if gradient else None
    size, weight = model.parameter_count, len(model) / len(index)
    with ranks.divided(sums := torch.zeros(2 + size, dtype=torch.float64)) as mine:
        found = model.tiles.condition(
            model.points, model.noise, model.targets, index[mine], wanted, model.noise_slopes
        )
        sums[:2] = _terms(found)
        if gradient:
            sums[2:] = torch.from_numpy(np.einsum("ij->j", found.scores))
    value = model.evidence(*(weight * sums[:2]).tolist())

    def information() -> Vector:
        """The scores' outer products, which estimate the Fisher information."""
        with ranks.divided(products := sums.new_zeros(size, size)):
            products += torch.from_numpy(found.scores.T @ found.scores)
        return model.with_repeats(weight * products.numpy())

    if not gradient:
        return Evaluation(value, np.empty(0))
    slope = model.evidence_gradient(2 * weight * sums[2:].numpy())
    return Evaluation(value, slope, information if model.tiles.scores_per_row else None)


class VecchiaFactor:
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
        size = 0 if noise_slopes is None else tiles.parameter_count + noise_slopes.shape[1]
        shared, scores = ranks.count() > 1, torch.zeros(size, dtype=torch.float64)
        rows = points.new_zeros(index.shape if shared else 0)
        with ranks.divided(rows, scores) as mine:
            found = tiles.condition(points, noise, noise, index[mine], wanted, noise_slopes)
            if shared:
                rows[mine] = found.rows
            if size:
                scores += torch.from_numpy(found.scores.sum(axis=0))
        rows = rows if shared else found.rows
        self.logdet, self.logdet_gradient = logdet_from(rows, len(points)), 2 * scores.numpy()
        self._noise, self._triangle = noise, SparseTriangle(index, rows)

    def precondition(self, right: Tensor) -> Tensor:
        return self._triangle.gram_product(right)

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        """(N, count) columns U^-1 z for random signs z."""
        signs = generator.choice([-1.0, 1.0], size=(len(self._noise), count))
        return self._triangle.solve(torch.from_numpy(signs).to(self._noise.device))
