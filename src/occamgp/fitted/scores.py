"""Scores beside the evidence. Leave-one-out is of the mixture, and the others are at the mode."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import ndtri, softmax
from scipy.stats import rankdata
from torch import Tensor

from occamgp import evidence
from occamgp.algebra import chain, leave_one_out
from occamgp.algebra.finite import FiniteGP, widened
from occamgp.algebra.leave_one_out import cavities
from occamgp.algebra.observed import LatentRows
from occamgp.algebra.posterior import InducingPosterior, Posterior
from occamgp.conditions import CENSORED
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.fitted.mixtures import Mixture
from occamgp.fitted.prediction import Predictive, ThroughLikelihood
from occamgp.fitted.training_rows import TrainingRows
from occamgp.inference.certificate import certified
from occamgp.inference.costs import affords_products
from occamgp.inference.elbo import Remembered
from occamgp.inference.exact import Exact
from occamgp.inference.methods import AUTO
from occamgp.inference.sizes import strata
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.tabulated import NotNormalised
from occamgp.model.dataset import Dataset, unmerged
from occamgp.model.gp import GP
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection.fixed import evidence_of
from occamgp.selection.resumption import weights_for
from occamgp.selection.solvers import is_dense
from occamgp.tables.table import Floats

INTERVALS = {0.95: (0.92, 0.98), 0.5: (0.35, 0.65)}  # the coverages that are near enough


@dataclass(frozen=True, kw_only=True, eq=False)
class RowScores:
    """How well other rows predict each training row. All are (N,), NaN where a target is missing.

    Attributes:
        mean, std: Of the predicted observation.
        residual: The error in standard deviations, which under the model is standard normal.
        log_density: Of the target in its own units, in nats.
        exact: False if each row was given only the nearest of the other rows, if the likelihood is
            not Gaussian, or if a mixture was weighed again in place of a fit without the row.
    """

    mean: Floats
    std: Floats
    residual: Floats
    log_density: Floats
    exact: bool


def verdict_on(level: float, share: float, rows: int) -> str | None:
    """Narrow or wide, if intervals of this level held too few or too many of the rows."""
    (least, most), chance = INTERVALS[level], math.sqrt(level * (1 - level) / rows)
    if share < min(least, level - 3 * chance):
        return "narrow"
    return "wide" if share > max(most, level + 3 * chance) else None


def _scores(rows: TrainingRows, errors: leave_one_out.Errors, *, exact: bool) -> RowScores:
    residuals, deviations = (each.cpu().numpy() for each in errors)
    centre = rows.centred - residuals * deviations + rows.prior_means
    mean, std = Predictive(centre, deviations**2, rows.target.warp, np.empty(0)).moments()
    density = rows.log_slopes - np.log(deviations) - 0.5 * (residuals**2 + math.log(2 * math.pi))
    return RowScores(
        mean=rows.among_all(mean),
        std=rows.among_all(std),
        residual=rows.among_all(residuals),
        log_density=rows.among_all(density),
        exact=exact,
    )


@torch.no_grad()
def cavities_of(gp: GP, posterior: Posterior, data: Dataset) -> tuple[Tensor, Tensor]:
    """(n, C) on the CPU: the functions' means and variances at training rows, each left out."""
    placed = replace(gp, likelihood=copy.deepcopy(gp.likelihood).to(data.inputs.device))
    observed = LatentRows(placed, replace(data, centre=posterior.centre))
    mean, variance = cavities(observed, posterior)
    return (mean + observed.row_offsets()).cpu(), variance.cpu()


def normal_scores(likelihood: Likelihood, y: Floats, mean: Floats, variance: Floats) -> Floats:
    """Where each target stands in its distribution, as a standard normal would; NaN if unknown.

    A count stands at an arbitrary place within its own probability (Dunn and Smyth 1996), and a
    censored target within its own tail.
    """
    # Multiples of the golden ratio are evenly spread, and ranks do not depend on the rows' order.
    below, shares = np.empty(len(y)), rankdata(mean, method="ordinal") * (5**0.5 + 1) / 2 % 1
    for span, own in likelihood.in_spans(len(y), 1024):
        each = own.observations(mean[span], variance[span])
        try:
            below[span] = each.cdf(y[span])
            if likelihood.discrete:
                below[span] -= shares[span] * (below[span] - each.cdf(y[span] - 1))
        except NotNormalised:
            below[span] = np.nan
    sides = likelihood.conditions.get(CENSORED, len(y))
    below += shares * np.where(sides > 0, 1 - below, sides * below)
    return np.asarray(ndtri(below.clip(1e-9, 1 - 1e-9)))


def _one_by_one(rows: TrainingRows) -> Dataset:
    offsets = rows.target.gp.mean.offsets(rows.inputs)
    return unmerged(rows.inputs, rows.values, rows.device, offsets, rows.conditions)


def _through_likelihood(rows: TrainingRows, means: Tensor, variances: Tensor) -> RowScores:
    """From the function's moments (n, 1) at each row, without that row."""
    target, y, conditions = rows.target, rows.values, rows.conditions
    likelihood = target.gp.likelihood.for_rows(conditions)
    centre, variance = (each[:, 0].cpu().numpy() for each in (means, variances))
    try:
        found = ThroughLikelihood(centre, variance, target.link, np.empty(0), target, conditions)
        mean, std = found.moments()
    except NotNormalised:
        mean = std = np.full(len(y), np.nan)
    given = (torch.from_numpy(each) for each in (y, centre[:, None], variance[:, None]))
    return RowScores(
        mean=rows.among_all(mean),
        std=rows.among_all(std),
        residual=rows.among_all(normal_scores(likelihood, y, centre, variance)),
        log_density=rows.among_all(likelihood.log_predictive(*given).numpy()),
        exact=False,
    )


def _check_searchable(model: FiniteGP, policy: Policy) -> None:
    if not (model.tiles.has_trees or affords_products(model, policy)):
        raise InputError(
            f"With this kernel or device, finding every row's neighbours takes too long for "
            f"{len(model):,} distinct rows; score the model on held-out rows instead."
        )


def without_each_row(weights: Sequence[float], errors: Sequence[leave_one_out.Errors]) -> Mixture:
    """Of each row's error. The weights lose what that row added to them (Gelfand 1996)."""
    residuals, deviations = np.transpose(
        [[x.cpu().numpy() for x in each] for each in errors], (1, 2, 0)
    )
    own = softmax(np.log(weights) + np.log(deviations) + residuals**2 / 2, axis=1)
    return Mixture(-residuals * deviations, deviations, own)


def _left_out_of_mixture(rows: TrainingRows) -> RowScores:
    weights, errors, warp = [], [], rows.target.warp
    for weight, each in rows.parts():
        merged = leave_one_out.exactly(each.model)
        weights.append(weight)
        errors.append(leave_one_out.of_single_rows(each.model, merged, *each.unmerged()))
    found, zeros = without_each_row(weights, errors), np.zeros(len(rows.values))
    centres = found.means + (rows.centred + rows.prior_means)[:, None]
    moments = Predictive(centres.ravel(), found.deviations.ravel() ** 2, warp, zeros).moments()
    means, deviations = (each.reshape(centres.shape) for each in moments)
    mean, std = Mixture(means, deviations, found.weights).moments().T
    return RowScores(
        mean=rows.among_all(mean),
        std=rows.among_all(std),
        residual=rows.among_all(ndtri(found.cdf(zeros).clip(1e-15, 1 - 1e-15))),
        log_density=rows.among_all(found.log_density(zeros) + rows.log_slopes),
        exact=False,
    )


def _of_some_merged(rows: TrainingRows, sample: int) -> leave_one_out.Errors:
    """NaN past the `sample`. So few rows can afford as many neighbours as a prediction has."""
    model, posterior = rows.model, rows.target.function
    if isinstance(posterior, InducingPosterior):
        found = leave_one_out.by_leverage(model, posterior, sample)
    else:
        found = leave_one_out.locally(model, sample, rows.policy.prediction_neighbours)
    absent = model.targets.new_full((len(model) - len(found.residuals),), torch.nan)
    return leave_one_out.Errors(*(torch.cat([each, absent]) for each in found))


def left_out(rows: TrainingRows, sample: int | None = None) -> RowScores:
    """Where all the rows would be dear, a `sample` of them is scored and the others are NaN."""
    if not rows.target.is_gaussian:
        rows = rows if sample is None else rows.some(sample)
        moments = cavities_of(rows.target.gp, rows.target.posterior, _one_by_one(rows))
        return _through_likelihood(rows, *moments)
    if rows.target.components:
        return _left_out_of_mixture(rows)
    model = rows.model
    if exact := model.system is not None or is_dense(model, rows.target.function, rows.policy):
        merged = leave_one_out.exactly(model)
    elif sample is not None:
        merged = _of_some_merged(rows, sample)
    else:
        _check_searchable(model, rows.policy)
        merged = leave_one_out.locally(model, len(model), rows.policy.cheap_neighbours)
    return _scores(rows, leave_one_out.of_single_rows(model, merged, *rows.unmerged()), exact=exact)


def _without_groups(model: FiniteGP, groups: Tensor, policy: Policy) -> leave_one_out.Errors:
    if len(model) <= policy.infer_exactly_up_to:
        return leave_one_out.groups_exactly(model, groups)
    _check_searchable(model, policy)
    # The neighbours of a sparser sample must be those of a random one.
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(model))).to(groups.device)
    shuffled, sizes = model.of(model.data.take(order)), (len(model), policy.cheap_neighbours)
    found = leave_one_out.groups_locally(shuffled, groups[order], *sizes, strata(model, policy))
    return leave_one_out.Errors(*(each[order.argsort()] for each in found))


def groups_left_out(rows: TrainingRows, numbers: Floats) -> RowScores:
    """At the mode, each row given those with other `numbers` (N,)."""
    target, data = rows.target, _one_by_one(rows)
    groups = torch.from_numpy(numbers[rows.present]).to(rows.device)
    if len(groups.unique()) < 2:
        raise InputError("All the rows are of one group, which leaves nothing; give several.")
    if target.is_gaussian:
        _, centred, noise = rows.unmerged()
        gp, precisions = replace(target.gp, likelihood=Gaussian(1.0)), 1 / noise
    else:  # each row's Gaussian stand-in at the fit takes its place
        gp, observed = replace(target.gp, likelihood=Gaussian(1.0)), LatentRows(target.gp, data)
        sites = Remembered.of(observed, target.posterior).sites(observed)
        precisions = sites.precisions[:, 0].clamp(min=1e-6 * float(sites.precisions.max()))
        centred = sites.shifts[:, 0] / precisions - observed.offsets
    if target.is_related:  # the other targets' rows are one more group, which always stays
        shared = rows.model
        others = shared.data.inputs[:, -1] != data.inputs[0, -1]
        inputs = torch.cat([data.inputs, shared.data.inputs[others]]).cpu().numpy()
        centred = torch.cat([centred, shared.targets[others]])
        precisions = torch.cat([precisions, 1 / shared.noise[others]])
        data = unmerged(inputs, centred.cpu().numpy(), rows.device)
        groups = torch.cat([groups, groups.new_full((int(others.sum()),), -1)])
    model = FiniteGP(gp, replace(data, targets=centred, precisions=precisions))
    errors = _without_groups(model, groups, rows.policy)
    if target.is_gaussian:
        exact = len(model) <= rows.policy.infer_exactly_up_to and not target.components
        own = leave_one_out.Errors(*(each[: len(rows.values)] for each in errors))
        return _scores(rows, own, exact=exact)
    means = centred - errors.residuals * errors.deviations + centred.new_tensor(rows.prior_means)
    variances = (errors.deviations.square() - model.noise).clamp(min=0)
    return _through_likelihood(rows, means[:, None], variances[:, None])


def _chain(rows: TrainingRows, order: Any = slice(None)) -> leave_one_out.Errors:
    """Of the rows in this order. Any related targets that come earlier are given."""
    model, code = rows.model, rows.target.features.code or 0
    given = (model.data.inputs[:, -1] < code).nonzero()[: len(model) * bool(code), 0]
    first = given, model.targets[given], model.noise[given]
    group, y, noise = (
        torch.cat([a, b[order]]) for a, b in zip(first, rows.unmerged(), strict=True)
    )
    found = chain.exactly(model, group, y, noise)
    return leave_one_out.Errors(*(each[len(given) :] for each in found))


def after_earlier_targets(rows: TrainingRows, given: Any = ()) -> float:
    """The evidence of a related target's warped rows, but for those that are `given` too."""
    order = np.append(given, np.setdiff1d(np.arange(len(rows.values)), given)).astype(np.intp)
    residuals, deviations = (each[len(given) :] for each in _chain(rows, order))
    return -float(((residuals.square() + math.log(2 * math.pi)) / 2 + deviations.log()).sum())


def rounding_of_related(rows: TrainingRows) -> float:
    """Of `after_earlier_targets`, the difference of two evidences like the whole one."""
    return 2 * rows.model.rounding(weights_for(rows.target.function, rows.model.data))


def in_turn(rows: TrainingRows) -> RowScores:
    if exact := is_dense(rows.model, rows.target.function, rows.policy):
        errors = _chain(rows)
    else:
        _check_searchable(rows.model, rows.policy)
        errors = chain.locally(rows.model, *rows.unmerged(), rows.policy.cheap_neighbours)
    found = _scores(rows, errors, exact=exact)
    found.log_density[rows.target.copies[:, 0]] = 0.0  # a copy adds nothing to the evidence
    return found


def conditional(rows: TrainingRows, given: list[np.ndarray], run: Run) -> Evidence:
    """The evidence of the other rows given some, averaged over equally large choices of those.

    Lotfi, Izmailov, Benton, Goldblum and Wilson (2022). A difference is bounded from below by a
    lower bound less an upper one.
    """
    whole, parts = rows.target.evidence, []
    of_all = after_earlier_targets(rows) if rows.target.is_related else None
    for chosen in given:
        if of_all is not None:
            value = of_all - after_earlier_targets(rows, chosen)
            part = replace(whole, lower=value, upper=value, estimate=value, stderr=0.0)
            part = widened(part, rounding_of_related(rows), len(chosen))
        else:
            data = rows.groups(chosen, run.seed).merge(rows.centred[chosen])
            part = evidence_of(
                rows.target.gp, data, Exact.name if whole.method == Exact.name else AUTO, run
            )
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
        row_marks=whole.row_marks,
    )


def certificate(rows: TrainingRows, risk: float, run: Run) -> Evidence:
    """The fit's evidence, with probable ends."""
    model, jacobian = rows.model, float(rows.log_slopes.sum())
    known = evidence.shifted_by(rows.target.evidence, -jacobian)
    weights = weights_for(rows.target.function, model.data)
    return evidence.shifted_by(certified(known, model, run, risk, weights), jacobian)
