"""Each row's surprise when it is predicted from the others, at fixed hyperparameters.

Rasmussen and Williams (2006), section 5.4.2.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from occamgp.algebra import exact, state_space
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.observed import Observed
from occamgp.algebra.posterior import InducingPosterior, Posterior
from occamgp.algebra.systems import System
from occamgp.algebra.vecchia import AT_ONCE, near_and_far, without_itself
from occamgp.numerics import dense
from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks
from occamgp.tiles.base import Conditionals

_MOST_LEVERAGE = 0.999
_HALF_WIDTHS = {0.95: 1.959964, 0.5: 0.674490}  # of central intervals, in standard deviations


class Errors(NamedTuple):
    """(n,) errors in predicted standard deviations, and those deviations."""

    residuals: Tensor
    deviations: Tensor

    @classmethod
    def of(cls, given: Conditionals) -> "Errors":
        return cls(given.residuals, 1 / given.rows[:, -1])

    @classmethod
    def joined(cls, parts: Iterable["Errors"]) -> "Errors":
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def coverage(residuals: Tensor) -> dict[float, float]:
    """By level, the share of the rows that lie in their central interval."""
    return {k: float((residuals.abs() <= each).double().mean()) for k, each in _HALF_WIDTHS.items()}


def in_time(model: FiniteGP, system: System) -> Errors:
    """As `exactly`, by a Kalman smoother (de Jong 1989)."""
    found = state_space.smoother_of(model, system).run()
    deviations = torch.from_numpy(found.diagonal).rsqrt()
    return Errors(torch.from_numpy(found.solved[:, 0]) * deviations, deviations)


def exactly(model: FiniteGP) -> Errors:
    """Of each merged row, so that rows with equal inputs are left out together."""
    if model.system is not None:
        return in_time(model, model.system)
    factor = exact.factorise(model.tiles, model.points, model.noise)
    weights = dense.cholesky_solve(factor, model.targets[:, None])[:, 0]
    deviations = dense.inverse_lower(factor).diagonal().rsqrt()
    return Errors(weights * deviations, deviations)


def locally(model: FiniteGP, sample: int, neighbours: int) -> Errors:
    """As `exactly` for `sample` rows, each given only its nearest others.

    Under the model the residuals are still standard normal.
    """
    points, size = model.points, len(model)
    find, count = model.tiles.finder(points), min(neighbours + 1, size)

    own = torch.arange(min(sample, size), device=points.device)
    with ranks.divided(found := model.targets.new_zeros(2, len(own))) as mine:
        for rows in own[mine].split(AT_ONCE // count):
            index = without_itself(find(points[rows], torch.full_like(rows, size), count), rows)
            given = model.tiles.condition(points, model.noise, model.targets, index)
            found[:, rows] = torch.stack(Errors.of(given))
    return Errors(*found)


def by_leverage(model: FiniteGP, posterior: InducingPosterior, sample: int) -> Errors:
    """As `exactly` for `sample` rows, from how far each moves its own mean in this posterior.

    For a variational mean that is exact at fixed inducing points. An exact mean also follows what
    those leave unexplained, which is taken to be independent from row to row.
    """
    tiles, points, noise = model.tiles, model.points[:sample], model.noise[:sample]
    mean, variance = posterior.marginal(tiles, points)
    moved = posterior.responsive(tiles, points)
    unexplained = (variance - moved).clamp(min=0)
    own = noise + unexplained * (len(posterior.inputs) != len(posterior.inducing))
    spread = own / (1 - (moved / own).clamp(max=_MOST_LEVERAGE))
    deviations = (spread + noise + unexplained - own).sqrt()
    return Errors((model.targets[:sample] - mean) * spread / noise / deviations, deviations)


def _members(groups: Tensor) -> list[Tensor]:
    return list(groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()))


def groups_exactly(model: FiniteGP, groups: Tensor) -> Errors:
    """Of each merged row, given all those that have another number among the `groups` (N,)."""
    factor = exact.factorise(model.tiles, model.points, model.noise)
    weights = dense.cholesky_solve(factor, model.targets[:, None])[:, 0]
    inverse = dense.mirrored(dense.inverse_lower(factor))
    errors, deviations = torch.empty_like(weights), torch.empty_like(weights)
    for rows in _members(groups):
        covariance = torch.cholesky_inverse(dense.cholesky(inverse[rows[:, None], rows]))
        errors[rows], deviations[rows] = covariance @ weights[rows], covariance.diagonal().sqrt()
    return Errors(errors / deviations, deviations)


def groups_locally(
    model: FiniteGP, groups: Tensor, sample: int, neighbours: int, strata: int
) -> Errors:
    """As `groups_exactly` for the first `sample` rows, each given only some of those others."""
    size, points = len(model), model.points
    found = model.targets.new_empty(2, min(sample, size))

    def condition(rows: Tensor, among: Tensor, count: int) -> None:
        find, limits = model.tiles.finder(points[among]), torch.full_like(rows, len(among))
        for span in chunks(len(rows), AT_ONCE // count):
            own = rows[span]
            near = near_and_far(find, points[own], limits[span], min(count, len(among)), strata)
            named = among[near.long()]
            absent = (near < 0) | (groups[named] == groups[own, None])
            index = torch.cat([named.masked_fill(absent, -1), own[:, None]], dim=1).int()
            given = model.tiles.condition(points, model.noise, model.targets, index)
            found[:, own] = torch.stack(Errors.of(given))

    # Small groups share one search, from which their own rows are struck out.
    _, which, counts = groups.unique(return_inverse=True, return_counts=True)
    is_small = (counts <= neighbours)[which][:sample]
    if is_small.any():
        most = int(counts[which[:sample][is_small]].max())
        condition(
            is_small.nonzero()[:, 0], torch.arange(size, device=points.device), neighbours + most
        )
    for group in groups[:sample][~is_small].unique():
        rows, others = groups[:sample] == group, groups != group
        condition(rows.nonzero()[:, 0], others.nonzero()[:, 0], neighbours)
    return Errors(*found)


def of_single_rows(
    model: FiniteGP, merged: Errors, group: Tensor, y: Tensor, noise: Tensor
) -> Errors:
    """From the `merged` errors, those of rows (n,) that also see the others in their `group`."""
    mean = (model.targets - merged.residuals * merged.deviations)[group]
    variance = (merged.deviations.square() - model.noise).clamp(min=0)[group]
    repeated = model.data.counts[group] > 1
    precision = (1 / model.noise[group] - 1 / noise).clamp(min=0) * repeated
    pull = ((model.targets[group] - mean) / model.noise[group] - (y - mean) / noise) * repeated
    variance = variance / (1 + variance * precision)
    deviations = (variance + noise).sqrt()
    return Errors((y - mean - variance * pull) / deviations, deviations)


def cavities(observed: Observed, posterior: Posterior) -> tuple[Tensor, Tensor]:
    """Under any likelihood, the means and variances (n, C) at rows that were fitted, each left out.

    A row's Gaussian stand-in is divided out of its marginal, and nothing else is fitted again. That
    is an approximation (Vehtari et al. 2016).
    """
    tiles, points = observed.tiles, observed.points
    mean, variance = posterior.marginals(tiles, points)
    mean += observed.offsets
    sites = observed.sites_at(mean, variance)
    moved = torch.stack([f.responsive(tiles, points) for f in posterior.functions], 1).clamp(min=0)
    widened = moved / (1 - (sites.precisions * moved).clamp(max=_MOST_LEVERAGE))
    slopes = sites.shifts - sites.precisions * mean
    return mean - slopes * widened, (variance - moved).clamp(min=0) + widened
