"""A Bayesian linear model's posterior and evidence, from training alone (Lyle et al. 2020)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from occamgp import checks
from occamgp.errors import InputError
from occamgp.evidence import PREQUENTIAL, Evidence, of_targets
from occamgp.speed.ensembles import GradientSolver, Members, in_closed_form
from occamgp.tables.arrays import finite_rows
from occamgp.tables.table import Floats

GAUSSIAN, MIXTURE, LOSS = "gaussian", "mixture", "loss"
CLOSED_FORM, DESCENT = _SOLVERS = "closed_form", "descent"
_FEWEST = {GAUSSIAN: 4, MIXTURE: 1, LOSS: 1}  # members; with fewer, the first has no finite mean
_GROUPS, _MOST_ENTRIES = 20, 2.5e8
_INDEPENDENT = 1e-10  # the least singular value, over the greatest


def _deviations(given: Any, size: int) -> Floats:
    """(P,) the prior's."""
    values = [given] * size if np.ndim(given) == 0 else list(given)
    if len(values) != size:
        raise InputError(f"prior_precision must be one number, or one for each of {size} features.")
    return np.array([checks.positive("prior_precision", v, "of a weight") ** -0.5 for v in values])


def _noise(given: Any, features: Floats) -> float:
    if np.ndim(given) or given != 0:
        return checks.positive("noise_variance", given, "in y's units, squared; or 0")
    if np.linalg.matrix_rank(features, rtol=_INDEPENDENT) < len(features):
        raise InputError(
            "Without noise the weights must fit every row, which needs independent rows and at "
            "least as many features; give a noise_variance above 0."
        )
    return 0.0


def _drawn(
    features: Any, y: Any, prior_precision: Any, noise_variance: Any, count: int, random_state: Any
) -> tuple[Members, Floats, Floats]:
    """The members, the clean targets (N,), and the prior's standard deviations (P,)."""
    plain, targets = finite_rows(features, y, "features")
    if count * max(plain.shape) > _MOST_ENTRIES:
        raise InputError(f"{count:,} members of this size would not fit in memory; use fewer.")
    whitened = plain * (deviations := _deviations(prior_precision, plain.shape[1]))
    noise = _noise(noise_variance, whitened)
    # Apart, so that models of different sizes meet the same noise and compare more surely.
    of_prior, of_noise = np.random.default_rng(checks.seed_from(random_state)).spawn(2)
    starts = of_prior.standard_normal((len(deviations), count))
    noisy = targets[:, None] + noise**0.5 * of_noise.standard_normal((len(targets), count))
    return Members(whitened, starts, noisy, noise), targets, deviations


def sample_then_optimise(
    features: Any,
    y: Any,
    *,
    noise_variance: float,
    prior_precision: ArrayLike = 1.0,
    members: int = 100,
    solver: str = CLOSED_FORM,
    random_state: int | None = 0,
) -> Floats:
    """(members, P) posterior draws of w, for y (N,) = features (N, P) @ w + noise.

    Args:
        noise_variance: In y's units squared. With 0, every member fits the rows exactly.
        prior_precision: Of the weights' normal prior about 0; one number, or one for each.
        solver: "descent" trains each member by gradient descent. "closed_form" gives the same
            weights far sooner.
    """
    count, solver = (
        checks.count("members", members, least=1),
        checks.one_of("solver", solver, _SOLVERS),
    )
    drawn, y, deviations = _drawn(features, y, prior_precision, noise_variance, count, random_state)
    weights = GradientSolver(drawn).fit(len(y)) if solver == DESCENT else in_closed_form(drawn)[1]
    return weights.T * deviations


def _log_normal(errors: Floats, variance: Any) -> Floats:
    return np.asarray(-0.5 * (errors**2 / variance + np.log(2 * np.pi * variance)))


def _estimate(errors: Floats, noise: float, estimator: str) -> float:
    """From each member's error (N, k) on each row, before it was trained on that row."""
    if estimator == GAUSSIAN:
        return float(_log_normal(errors.mean(axis=1), errors.var(axis=1, ddof=1) + noise).sum())
    each = _log_normal(errors, noise)
    if estimator == LOSS:
        return float(each.mean(axis=1).sum())
    return float(logsumexp(each, axis=1).sum() - len(each) * np.log(each.shape[1]))


def _jackknife(errors: Floats, noise: float, estimator: str) -> float:
    """The standard error, from leaving out each group of members in turn."""
    if (count := errors.shape[1]) == 1:
        return np.nan
    groups = np.array_split(np.arange(count), min(count, _GROUPS))
    found = [_estimate(np.delete(errors, group, axis=1), noise, estimator) for group in groups]
    return float(np.std(found) * (len(groups) - 1) ** 0.5)


def prequential_evidence(
    features: Any,
    y: Any,
    *,
    noise_variance: float,
    prior_precision: ArrayLike = 1.0,
    members: int = 100,
    estimator: str = GAUSSIAN,
    solver: str = CLOSED_FORM,
    random_state: int | None = 0,
) -> Evidence:
    """The sum of an ensemble's scores on each row in turn, just before it trains on that row.

    The `estimate` lies below the evidence on average, but one run may exceed it. Its `stderr` is
    its spread from run to run, and leaves that shortfall out.

    Args:
        estimator: From the tightest: "gaussian" scores a row by the members' mean and variance,
            "mixture" by their mean likelihood, and "loss" by their mean log likelihood.

    The other arguments are those of `sample_then_optimise`.
    """
    estimator, solver = (
        checks.one_of("estimator", estimator, _FEWEST),
        checks.one_of("solver", solver, _SOLVERS),
    )
    count = checks.count("members", members, least=_FEWEST[estimator])
    drawn, y, _ = _drawn(features, y, prior_precision, noise_variance, count, random_state)
    if not drawn.noise_variance and estimator != GAUSSIAN:
        raise InputError(f"Without noise, {estimator!r} is infinitely low; use {GAUSSIAN!r}.")
    predictions = (
        GradientSolver(drawn).predictions() if solver == DESCENT else in_closed_form(drawn)[0]
    )
    given = y[:, None] - predictions, drawn.noise_variance, estimator
    method = f"{PREQUENTIAL} {estimator}"
    return of_targets(
        Evidence(estimate=_estimate(*given), stderr=_jackknife(*given), method=method), y
    )
