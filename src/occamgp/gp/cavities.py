"""Each row's function as the other rows alone would have it, under any likelihood.

A row's Gaussian stand-in is divided out of its marginal, and nothing else is fitted again. That
approximates leaving the row out (Vehtari et al. 2016).
"""

import torch
from torch import Tensor

from occamgp.gp.observed import Observed
from occamgp.gp.posterior import Posterior, marginals

_MOST_LEVERAGE = 0.999


def cavities(observed: Observed, posteriors: list[Posterior]) -> tuple[Tensor, Tensor]:
    """Means and variances (n, C), for rows that the posteriors were fitted to."""
    tiles, points = observed.tiles, observed.points
    mean, variance = marginals(posteriors, tiles, points)
    mean += observed.offsets
    sites = observed.sites_at(mean, variance)
    moved = torch.stack([each.responsive(tiles, points) for each in posteriors], dim=1).clamp(min=0)
    widened = moved / (1 - (sites.precisions * moved).clamp(max=_MOST_LEVERAGE))
    slopes = sites.shifts - sites.precisions * mean
    return mean - slopes * widened, (variance - moved).clamp(min=0) + widened
