"""Scores beside the evidence, all at the fitted hyperparameters."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import rankdata

from occamgp import evidence
from occamgp.auto import sizes
from occamgp.auto.fixed import conclude
from occamgp.auto.inference import affords_products
from occamgp.auto.methods import Settings
from occamgp.auto.solvers import is_dense
from occamgp.auto.variational.latent import Latent
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.fitted.prediction import Predictive, ThroughLikelihood
from occamgp.fitted.training_rows import TrainingRows
from occamgp.gp import chain, leave_one_out
from occamgp.gp.cavities import cavities
from occamgp.gp.data import Data, unmerged
from occamgp.gp.model import Model
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.tabulated import NotNormalised
from occamgp.rows import chunks
from occamgp.tables.table import Floats


@dataclass(frozen=True, kw_only=True, eq=False)
class RowScores:
    """How well other rows predict each training row. All are (N,), NaN where a target is missing.

    Attributes:
        mean, std: Of the predicted observation.
        residual: The error in standard deviations, which under the model is standard normal.
        log_density: Of the target in its own units, in nats.
        exact: False if each row was given only the nearest of the other rows, or if the likelihood
            is not Gaussian.
    """

    mean: Floats
    std: Floats
    residual: Floats
    log_density: Floats
    exact: bool


def _scores(rows: TrainingRows, errors: leave_one_out.Errors, *, exact: bool) -> RowScores:
    residuals, deviations = (each.cpu().numpy() for each in errors)
    centre = rows.centred - residuals * deviations + rows.target.mean
    mean, std = Predictive(centre, deviations**2, rows.target.warp, np.empty(0)).moments()
    density = rows.log_slopes - np.log(deviations) - 0.5 * (residuals**2 + math.log(2 * math.pi))
    return RowScores(
        mean=rows.among_all(mean),
        std=rows.among_all(std),
        residual=rows.among_all(residuals),
        log_density=rows.among_all(density),
        exact=exact,
    )


def cavities_of(latent: Latent, kernel: Kernel, data: Data) -> tuple[Floats, Floats]:
    mean, variance = cavities(latent.rows(kernel, data), latent.posteriors)
    return mean[:, 0].cpu().numpy(), variance[:, 0].cpu().numpy()


def normal_scores(likelihood: Likelihood, y: Floats, mean: Floats, variance: Floats) -> Floats:
    """Where each target stands in its distribution, as a standard normal would; NaN if unknown.

    A count stands at an arbitrary place within its own probability (Dunn and Smyth 1996).
    """
    # Multiples of the golden ratio are evenly spread, and ranks do not depend on the rows' order.
    below, shares = np.empty(len(y)), rankdata(mean, method="ordinal") * (5**0.5 + 1) / 2 % 1
    for span in chunks(len(y), 1024):
        each = likelihood._observations(mean[span], variance[span])
        try:
            below[span] = each.cdf(y[span])
            if likelihood.discrete:
                below[span] -= shares[span] * (below[span] - each.cdf(y[span] - 1))
        except NotNormalised:
            below[span] = np.nan
    return np.asarray(ndtri(below.clip(1e-9, 1 - 1e-9)))


def _left_out_by_cavities(rows: TrainingRows) -> RowScores:
    target, y, latent = rows.target, rows.values, rows.target.latent
    centre, variance = cavities_of(latent, target.kernel, unmerged(rows.inputs, y, rows.device))
    try:
        mean, std = ThroughLikelihood(centre, variance, target.link, np.empty(0), target).moments()
    except NotNormalised:
        mean = std = np.full(len(y), np.nan)
    given = (torch.from_numpy(each) for each in (y, centre[:, None], variance[:, None]))
    return RowScores(
        mean=rows.among_all(mean),
        std=rows.among_all(std),
        residual=rows.among_all(normal_scores(latent.likelihood, y, centre, variance)),
        log_density=rows.among_all(latent.likelihood._log_predictive(*given).numpy()),
        exact=False,
    )


def _check_searchable(model: Model) -> None:
    if not (model.tiles.has_trees or affords_products(model)):
        raise InputError(
            f"With this kernel or device, finding every row's neighbours takes too long for "
            f"{len(model):,} distinct rows; score the model on held-out rows instead."
        )


def left_out(rows: TrainingRows) -> RowScores:
    if rows.target.likelihood is not None:
        return _left_out_by_cavities(rows)
    _check_searchable(model := rows.model)
    if exact := is_dense(model, rows.target.posterior):
        merged = leave_one_out.exactly(model)
    else:
        merged = leave_one_out.locally(model, len(model), sizes.CHEAP_NEIGHBOURS)
    return _scores(rows, leave_one_out.of_single_rows(model, merged, *rows.unmerged()), exact=exact)


def in_turn(rows: TrainingRows) -> RowScores:
    if is_dense(rows.model, rows.target.posterior):
        return _scores(rows, chain.exactly(rows.model, *rows.unmerged()), exact=True)
    _check_searchable(rows.model)
    errors = chain.locally(rows.model, *rows.unmerged(), sizes.CHEAP_NEIGHBOURS)
    return _scores(rows, errors, exact=False)


def conditional(rows: TrainingRows, given: list[np.ndarray], settings: Settings) -> Evidence:
    """The evidence of the other rows given some, averaged over equally large choices of those.

    Lotfi, Izmailov, Benton, Goldblum and Wilson (2022). A difference is bounded from below by a
    lower bound less an upper one.
    """
    whole, parts = rows.target.evidence, []
    for chosen in given:
        model = rows.model_of(rows.groups(chosen, settings.seed).merge(rows.centred[chosen]))
        part = conclude(model, "exact" if whole.method == "exact" else "auto", settings)
        parts.append(evidence.of_targets(part, rows.values[chosen], rows.log_slopes[chosen].sum()))
    summed, count = evidence.total(parts), len(parts)
    return Evidence(
        lower=whole.lower - summed.upper / count,
        upper=whole.upper - summed.lower / count,
        estimate=whole.estimate - summed.estimate / count,
        stderr=math.hypot(whole.stderr, summed.stderr / count),
        method=evidence.total([whole, *parts]).method,
        rows=whole.rows - len(given[0]),
        targets=evidence.total([whole, summed]).targets,
    )
