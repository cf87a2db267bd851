"""Conditioning each row on its nearest earlier rows (Vecchia 1988).

A log-determinant is a sum of log conditional variances, and conditioning on fewer rows can only
raise each of them. So these conditionals give a proven upper bound on logdet Kh, for any choice
of neighbours. Their quadratic term bounds nothing; it only leads the way to good hyperparameters.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.numerics.optimise import Evaluation
from occamgp.numerics.sparse import SparseTriangle
from occamgp.parameters import Vector
from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks
from occamgp.tiles.base import Conditionals, Find, Tiles, Wanted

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


def near_and_far(find: Find, queries: Tensor, limits: Tensor, count: int, strata: int) -> Tensor:
    """As `find`, but with several `strata` half of them come from ever sparser samples.

    Each is the first eighth of the last. A row that is found twice leaves a place absent.
    """
    if strata == 1:
        return find(queries, limits, count)
    far = [count // 2 // (strata - 1)] * (strata - 1)
    each = (find(queries, limits // 8**i, n) for i, n in enumerate([count - sum(far), *far]))
    found = torch.cat(list(each), dim=1).sort(dim=1).values
    found[:, 1:].masked_fill_(found[:, 1:] == found[:, :-1], -1)
    return found


def all_around(tiles: Tiles, points: Tensor, count: int, strata: int) -> Tensor:
    """(N, m + 1) int32: about `count` of the other rows, `near_and_far`, and then itself."""
    size, find = len(points), tiles.finder(points)
    count, own = min(count + 1, size), torch.arange(size, device=points.device)
    with ranks.divided(found := own.new_zeros(size, count, dtype=torch.int32)) as mine:
        for rows in own[mine].split(AT_ONCE // count):
            near = near_and_far(find, points[rows], torch.full_like(rows, size), count, strata)
            found[rows] = without_itself(near, rows)
    return found


def without_itself(found: Tensor, rows: Tensor) -> Tensor:
    """Each row (n,) moves from its place among its neighbours (n, m + 1) to the end."""
    own = rows[:, None].int()
    return torch.cat([found.masked_fill(found == own, -1).sort(dim=1).values[:, 1:], own], dim=1)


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


def _terms(found: Conditionals, weights: Tensor | float = 1.0) -> Tensor:
    """Its rows' shares of the quadratic term and of the log-determinant."""
    each = torch.stack([found.residuals.square(), -2 * found.rows[:, -1].log()])
    return (each * weights).sum(dim=1)


def terms_of_all(model: FiniteGP, count: int) -> list[float]:
    """Vecchia's quadratic term, which is no bound, and the bound on logdet Kh."""
    with ranks.divided(total := model.noise.new_zeros(2)) as mine:
        for found in in_turn(model.tiles, model.points, model.noise, model.targets, count, mine):
            total += _terms(found)
    return total.tolist()


def likelihood(
    model: FiniteGP, index: Tensor, *, gradient: bool = True, shares: Vector | None = None
) -> Evaluation:
    """Vecchia's approximation to the evidence, scaled up to all rows if `index` is a sample.

    `shares` (n,) are how many rows each stands for, over the average.
    """
    wanted: Wanted = "likelihood" if gradient else None
    size, weight = model.parameter_count, len(model) / len(index)
    with ranks.divided(sums := torch.zeros(2 + size, dtype=torch.float64)) as mine:
        found = model.tiles.condition(
            model.points, model.noise, model.targets, index[mine], wanted, model.noise_slopes
        )
        scores = found.scores if shares is None else shares[mine, None] * found.scores
        sums[:2] = _terms(found, 1.0 if shares is None else torch.from_numpy(shares[mine]))
        if gradient:
            sums[2:] = torch.from_numpy(np.einsum("ij->j", scores))
    value = model.evidence(*(weight * sums[:2]).tolist())

    def information() -> Vector:
        """The scores' outer products, which estimate the Fisher information."""
        with ranks.divided(products := sums.new_zeros(size, size)):
            products += torch.from_numpy(found.scores.T @ scores)
        return model.with_repeats(weight * products.numpy())

    if not gradient:
        return Evaluation(value, np.empty(0))
    slope = model.evidence_gradient(2 * weight * sums[2:].numpy())
    return Evaluation(value, slope, information if model.tiles.scores_per_row else None)


def coarse_to_fine(
    model: FiniteGP, count: int, sample: int, strata: int
) -> Callable[[FiniteGP], Evaluation]:
    """The `likelihood` of about `sample` rows, with `count` neighbours in this model's metric.

    The rows are in random order, so the early ones have far neighbours, and show the long range.
    The sample holds all the earliest, and ever fewer of the later. Given only their nearest, the
    later would each take a trend for a slope of their own, so they get several `strata`.
    """
    size, tiles, points = len(model), model.tiles, model.points
    if not tiles.scores_per_row:
        return partial(likelihood, index=find_neighbours(tiles, points, count, sample))
    ends = np.arange(size + 1)
    if sample < size:
        ends = np.unique(np.round(size * np.linspace(0, 1, sample + 1) ** 3).astype(np.int64))
    rows = torch.from_numpy((ends[:-1] + ends[1:]) // 2)
    found = near_and_far(tiles.finder(points), points[rows], rows, min(count, size - 1), strata)
    index = torch.cat([found, rows[:, None].int()], dim=1)
    return partial(likelihood, index=index, shares=np.diff(ends) * len(rows) / size)


def log_determinant(model: FiniteGP, index: Tensor) -> Evaluation:
    """The bound on logdet Kh and its gradient; estimates of them if `index` is a sample."""
    with ranks.divided(sums := torch.zeros(1 + model.parameter_count, dtype=torch.float64)) as mine:
        found = model.tiles.condition(
            model.points, model.noise, model.noise, index[mine], "logdet", model.noise_slopes
        )
        sums[0], sums[1:] = _terms(found)[1], torch.from_numpy(2 * found.scores.sum(axis=0))
    scaled = sums.numpy() * len(model) / len(index)
    return Evaluation(float(scaled[0]), scaled[1:])


class VecchiaFactor:
    """The sparse U with U'U close to Kh^-1, whose rows are the conditionals.

    Attributes:
        logdet: -2 logdet U, an upper bound on logdet Kh.
    """

    unit_diagonal = True  # of U Kh U'

    def __init__(self, tiles: Tiles, points: Tensor, noise: Tensor, index: Tensor) -> None:
        shared = ranks.count() > 1
        with ranks.divided(rows := points.new_zeros(index.shape if shared else 0)) as mine:
            found = tiles.condition(points, noise, noise, index[mine])
            if shared:
                rows[mine] = found.rows
        rows = rows if shared else found.rows
        self.logdet = logdet_from(rows, len(points))
        self._noise, self._triangle = noise, SparseTriangle(index, rows)

    def precondition(self, right: Tensor) -> Tensor:
        return self._triangle.gram_product(right)

    def probes(self, generator: np.random.Generator, count: int) -> Tensor:
        """(N, count) columns U^-1 z for random signs z."""
        return self.coloured(generator.choice([-1.0, 1.0], size=(len(self._noise), count)))

    def coloured(self, white: Vector) -> Tensor:
        """U^-1 white, for (N, R)."""
        return self._triangle.solve(torch.from_numpy(white).to(self._noise.device))
