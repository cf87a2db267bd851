"""Variational inference with a Gaussian stand-in (a site) for every row, and no inducing points.

The best Gaussian q is the exact posterior given such stand-ins (Opper and Archambeau 2009). While
they are held, the ELBO depends on the kernel as their evidence does (Adam et al. 2021). So all that
serves Gaussian noise serves here.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.leave_one_out import Errors
from occamgp.algebra.observed import LatentRows, Sites
from occamgp.algebra.vecchia import AT_ONCE
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.runtime import ranks
from occamgp.runtime.threads import chunks

_LEAST_PRECISION = 1e-6  # times that of the function's spread
_LENGTHS = 1.0, 0.7, 1.0  # of a row's own steps; whole ones can swing to and fro
_INTERVALS = 4  # of the variances that a row may have, on each of which its term is bounded


class Moments(NamedTuple):
    """(N, 1) the function's means and variances."""

    mean: Tensor
    variance: Tensor

    def given(self, sites: Sites) -> "Moments":
        shrinking = 1 / (1 + sites.precisions * self.variance)
        mean = (self.mean + sites.shifts * self.variance) * shrinking
        return Moments(mean, self.variance * shrinking)


def sites_at(observed: LatentRows, at: Moments) -> Sites:
    """With the likelihood's slopes, and its precisions as far as those are positive."""
    precisions, shifts = observed.sites_at(*at)
    held = precisions.clamp(min=_LEAST_PRECISION / observed.likelihood.target_scale.spread**2)
    return Sites(held, shifts + (held - precisions) * at.mean)


def towards(observed: LatentRows, at: Moments, aim: Moments, length: float = 1.0) -> Moments:
    """A share of the way, and no farther than a step of Newton's can be trusted."""
    reach = observed.likelihood.target_scale.spread
    step = length * (aim.mean - at.mean).clamp(-reach, reach)
    return Moments(at.mean + step, at.variance.lerp(aim.variance, length))


def each_alone(observed: LatentRows, at: Moments, others: Moments) -> Moments:
    """From `at`, each row's marginals once its own site suits them, while the `others` stand."""
    for length in _LENGTHS:
        at = towards(observed, at, others.given(sites_at(observed, at)), length)
    return at


def as_gaussian(gp: GP, data: Dataset, sites: Sites) -> FiniteGP:
    """Its last parameter is a factor on the stand-ins' noises, which must stay 1."""
    precisions, shifts = (each[:, 0] for each in sites)
    targets = shifts / precisions - float(gp.mean.constant[0])
    data = replace(data, targets=targets, precisions=precisions, counts=torch.ones_like(targets))
    return FiniteGP(GP(replace(gp.mean, unit=0.0), gp.kernel, Gaussian(1.0)), data)


def cavities(model: FiniteGP, index: Tensor) -> Moments:
    """Of each row, given the stand-ins of the others in its line of `index` (N, m + 1)."""
    with ranks.divided(found := model.targets.new_zeros(2, len(model))) as mine:
        own = torch.arange(len(model), device=index.device)[mine]
        for span in chunks(len(own), AT_ONCE // index.shape[1]):
            given = model.tiles.condition(
                model.points, model.noise, model.targets, index[own[span]]
            )
            found[:, own[span]] = torch.stack(Errors.of(given))
    mean = model.targets - found[0] * found[1] + float(model.gp.mean.constant[0])
    return Moments(mean[:, None], (found[1].square() - model.noise).clamp(min=0)[:, None])


def beyond_stand_ins(observed: LatentRows, sites: Sites, at: Moments) -> float:
    """The ELBO less the stand-ins' evidence, if `at` are the marginals that they give."""
    misfit = (sites.shifts / sites.precisions - at.mean).square() + at.variance
    theirs = (sites.precisions * misfit + (2 * math.pi / sites.precisions).log()).sum() / 2
    return float(observed.expected(*at).sum() + theirs)


@torch.no_grad()
def proven_bound(
    observed: LatentRows, sites: Sites, at: Moments, weights: Tensor, logdet: float
) -> float:
    """Below the ELBO of q = N(`at.mean`, (K^-1 + W)^-1), for the sites' precisions W.

    That mean must be the prior's plus K `weights` (N,). Neither `at.variance` nor `logdet`, of
    K + W^-1, may be too small. Twice the divergence from the prior is weights' K weights
    + logdet(I + WK) - sum(w v), and each unknown variance v is taken at its worst.
    """
    ends = [at.variance * i / _INTERVALS for i in range(_INTERVALS + 1)]
    each = [
        observed.expected(at.mean, high, proven=True) + (sites.precisions * low)[:, 0] / 2
        for low, high in pairwise(ends)
    ]
    size = weights @ (at.mean - observed.offsets)[:, 0] + logdet + sites.precisions.log().sum()
    return float(torch.stack(each).amin(dim=0).sum() - size / 2)
