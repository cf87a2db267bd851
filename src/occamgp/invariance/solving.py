"""One solve on all the inputs, at fixed draws of the transformations.

Those draws define a GP in their own right, and the evidence that is reported is that GP's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from occamgp.evidence import Evidence
from occamgp.gp import natural, one_hot
from occamgp.gp.cavities import cavities
from occamgp.gp.data import Data, unmerged
from occamgp.gp.model import Model
from occamgp.gp.polya_gamma import LogisticRows
from occamgp.gp.posterior import Posterior
from occamgp.gp.projection import Projection
from occamgp.invariance.orbits import Orbits
from occamgp.kernels.averaged import Averaged
from occamgp.rows import chunks, team
from occamgp.tiles import tiles_for

_CHUNK = 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class Solved:
    """R functions with the prior covariance `variance` times the `Averaged` kernel of `orbits`.

    Attributes:
        posterior, weights: For a prior variance of 1. The means are k(x, inputs) @ weights (M, R).
        noise_variance: 0 under the logistic likelihood.
    """

    orbits: Orbits
    posterior: Posterior
    weights: Tensor
    variance: float
    noise_variance: float
    evidence: Evidence

    def marginals(self, images: Tensor, *, variances: bool) -> tuple[Tensor, Tensor]:
        """Means (n, R) and, if asked for, their one variance (n, 1), on the CPU."""
        tiles, posterior = tiles_for(Averaged(), self.posterior.centre), self.posterior
        with team(), torch.no_grad():
            means = torch.zeros(len(images), self.weights.shape[1], dtype=torch.float64)
            spread = means.new_zeros(len(images), 1)
            for rows in chunks(len(images), _CHUNK):
                points = self.orbits.points(images[rows].to(tiles.device))
                means[rows] = tiles.cross_product(points, posterior.inputs, self.weights)
                if variances:
                    spread[rows, 0] = posterior.variance(tiles, points).clamp(min=0)
        return means, self.variance * spread


def _data(points: Tensor, targets: Tensor) -> Data:
    first = targets[:, 0].contiguous().cpu().numpy()
    return replace(unmerged(np.zeros((len(points), 1)), first, points.device), inputs=points)


def _with_variance(evidence: Evidence, quadratic: float, values: int, variance: float) -> Evidence:
    """For that many target values, when the whole covariance is multiplied by `variance`."""
    change = 0.5 * (quadratic - quadratic / variance - values * math.log(variance))
    moved = {name: getattr(evidence, name) + change for name in ("lower", "upper", "estimate")}
    return replace(evidence, **moved)


def gaussian(
    orbits: Orbits,
    points: Tensor,
    targets: Tensor,
    inducing: Tensor | None,
    *,
    noise: float,
    variance: float | None,
    left_out: int,
) -> tuple[Solved, Tensor]:
    """Exact without `inducing` points. Also the means (n, R) of rows predicted from the others.

    `noise` is a share of `variance`; without that, the one with the highest `lower` is taken.
    """
    # In units where the variance is about 1, so that changing it afterwards cancels few digits.
    unit = math.sqrt(variance or float(targets.square().mean()))
    model, scaled = Model(_data(points, targets), Averaged(), noise), targets / unit
    if inducing is None:
        solution = one_hot.solve_exactly(model, scaled)
    else:
        solution = one_hot.solve_sparsely(model, scaled, inducing, left_out)
    factor = 1.0 if variance else solution.quadratic / targets.numel()
    evidence = replace(solution.evidence, rows=len(targets))
    evidence = _with_variance(evidence, solution.quadratic, targets.numel(), factor)
    solved = Solved(
        orbits=orbits,
        posterior=solution.posterior,
        weights=unit * solution.weights,
        variance=unit**2 * factor,
        noise_variance=unit**2 * factor * noise,
        evidence=_with_variance(evidence, 0.0, targets.numel(), unit**2),
    )
    return solved, unit * solution.left_out


def logistic(
    orbits: Orbits,
    points: Tensor,
    signs: Tensor,
    inducing: Tensor,
    *,
    variance: float,
    left_out: int,
    permit: Callable[[], bool],
) -> tuple[Solved, tuple[Tensor, Tensor]]:
    """For signs (N, 1). Also the marginals (n, 1) of rows that are approximately left out."""
    data, scale = _data(points, signs), math.sqrt(variance)
    rows = LogisticRows(data, Averaged(), scale)
    sweep = natural.from_sites(rows, Projection(rows.tiles, points, inducing), rows.first_sites())
    sweep, _ = natural.converge(sweep, 1e-5 * len(data), permit)
    (posterior,) = sweep.posteriors(inducing)
    mean, spread = cavities(LogisticRows(data.sample(left_out), Averaged(), scale), [posterior])
    evidence = rows.evidence(sweep.mean, sweep.variance, sweep.q.divergence, "svgp")
    solved = Solved(
        orbits=orbits,
        posterior=posterior,
        weights=scale * posterior.weights[:, None],
        variance=variance,
        noise_variance=0.0,
        evidence=replace(evidence, rows=len(data)),
    )
    return solved, (scale * mean, variance * spread)
