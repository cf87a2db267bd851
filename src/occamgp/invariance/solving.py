"""One solve on all the inputs, at fixed draws of the transformations.

Those draws define a GP in their own right, and the evidence that is reported is that GP's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import natural, shared_covariance
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.leave_one_out import cavities
from occamgp.algebra.polya_gamma import LogisticRows
from occamgp.algebra.posterior import ScalarPosterior
from occamgp.algebra.projection import Projection
from occamgp.evidence import Evidence
from occamgp.invariance.orbits import Orbits
from occamgp.kernels.averaged import Averaged
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Dataset, unmerged
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.runtime.threads import chunks, team
from occamgp.tiles import tiles_for

_CHUNK = 4096


@dataclass(frozen=True, kw_only=True, eq=False)
class Solved:
    """R functions with the prior covariance `variance` times the `Averaged` kernel of `orbits`.

    Attributes:
        posterior, weights: For a prior variance of 1. The means are k(x, inputs) @ weights (M, R).
        noise_variance: 0 under the logistic likelihood.
        discount: Of the variance that inducing points leave, a share that left-out rows showed not
            to matter, and the most of that variance that they vouch for.
    """

    orbits: Orbits
    posterior: ScalarPosterior
    weights: Tensor
    variance: float
    noise_variance: float
    evidence: Evidence
    discount: tuple[float, float] = (0.0, 0.0)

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
                    own, (share, most) = posterior.variance(tiles, points), self.discount
                    if share:
                        own -= share * (own - posterior.responsive(tiles, points)).clamp(max=most)
                    spread[rows, 0] = own.clamp(min=0)
        return means, self.variance * spread


def _data(points: Tensor, targets: Tensor) -> Dataset:
    first = targets[:, 0].contiguous().cpu().numpy()
    return replace(unmerged(np.zeros((len(points), 1)), first, points.device), inputs=points)


def _with_variance(evidence: Evidence, quadratic: float, values: int, variance: float) -> Evidence:
    """For that many target values, when the whole covariance is multiplied by `variance`."""
    change = 0.5 * (quadratic - quadratic / variance - values * math.log(variance))
    moved = {name: getattr(evidence, name) + change for name in ("lower", "upper", "estimate")}
    return replace(evidence, **moved)


def _discount(model: FiniteGP, posterior: ScalarPosterior, errors: Tensor) -> tuple[float, float]:
    """The least that is within two nats of the likeliest, for the first rows' left-out `errors`.

    The points are placed to predict the target, so most of what they leave has no bearing on it.
    """
    points = model.points[: len(errors)]
    through = posterior.responsive(model.tiles, points)
    left = (posterior.variance(model.tiles, points) - through).clamp(min=0)
    kept = torch.logspace(-6, 0, 61).to(left)
    variances = through + model.noise[: len(errors)] + kept[:, None] * left
    losses = (variances.log() + errors.square() / variances).sum(dim=1) / 2
    return 1 - float(kept[losses < losses.min() + 2].max()), float(left.max())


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
    model, scaled = (
        FiniteGP(GP(Mean(), Averaged(), Gaussian(noise)), _data(points, targets)),
        targets / unit,
    )
    if inducing is None:
        solution = shared_covariance.solve_exactly(model, scaled)
    else:
        solution = shared_covariance.solve_sparsely(model, scaled, inducing, left_out)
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
    if inducing is not None and variance is not None:
        errors = (scaled[:left_out] - solution.left_out)[:, 0]
        solved = replace(solved, discount=_discount(model, solution.posterior, errors))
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
    (posterior,) = natural.posterior_of(sweep.q, sweep.projection, rows.data, inducing).functions
    mean, spread = cavities(LogisticRows(data.sample(left_out), Averaged(), scale), posterior)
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
