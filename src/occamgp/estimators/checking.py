"""Checks of a fit against rows that are left out, for each kind of likelihood."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp.algebra import leave_one_out
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.posterior import Posterior
from occamgp.errors import NumericalError
from occamgp.estimators.blocks import blocks_left_out
from occamgp.fitted import scores
from occamgp.fitted.target import Classes
from occamgp.inference import costs
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.methods import METHODS
from occamgp.kernels.base import terms_of
from occamgp.kernels.temporal import has_time
from occamgp.likelihoods.calibration import best_power, sharpened
from occamgp.likelihoods.classes import Softmax
from occamgp.likelihoods.gaussian import NOISE_FLOOR
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.model.means import FunctionMean
from occamgp.parameters import NOISE
from occamgp.policy import Policy
from occamgp.runtime.budget import INTERRUPTED, TIME_LIMIT
from occamgp.runtime.run import Run
from occamgp.selection.averaging import shifted
from occamgp.selection.driver import Selection
from occamgp.selection.proposals import Trained
from occamgp.tables.table import counted, listed
from occamgp.tiles import tiles_for

_UNRELATED = 0.3  # a correlation, at which the nearest row explains under a tenth of the variance
_FEW_ROWS = 5  # of a class
_CONSTANT = "The target is constant, so the standard deviations mean little; check that column."
_POOR_FIT = "The targets may vary more, or less, than this likelihood allows; try another."
_OTHER_NOISE = (
    "The errors may be far from normal, or vary in a way that this model lacks; look at the "
    "report's residuals, and see the options heteroscedastic, warp and likelihood."
)


def _calibration(
    coverage: dict[float, float], rows: int, remedy: str, *, noise_free: bool = False
) -> Iterator[str]:
    for level, share in coverage.items():
        verdict = scores.verdict_on(level, share, rows)
        if verdict == "narrow" or (verdict and not noise_free):
            yield (
                f"Leave-one-out calibration is poor: {share:.1%} of rows lie in their {level:.0%} "
                f"interval, so it is too {verdict}. {remedy}"
            )
            return


@dataclass(frozen=True)
class Checked:
    """`coverage` is of the 95% intervals. A hyperparameter at its limit may be no news."""

    warnings: list[str]
    coverage: float | None = None
    limits_matter: bool = True
    unresolved: float = 0.0
    blocks: list[float] | None = None


def _coverage(model: FiniteGP, run: Run) -> tuple[dict[float, float], int]:
    """The share of left-out rows inside each interval, and how many rows were tried."""
    policy, budget = run.policy, run.budget
    exactly, some = (
        len(model) <= policy.train_exactly_up_to,
        (policy.left_out_rows, policy.left_out_neighbours),
    )
    cost = 2 * costs.cholesky(model) if exactly else costs.conditionals(model, *some)
    cost += costs.search(model, *some) if len(model) > policy.long_table else 0.0
    if model.system is not None:
        if len(model) > 1.5 * policy.series_rows:  # the latest rows
            latest = model.system.order[-policy.series_rows :]
            return _coverage(model.of(model.data.take(torch.from_numpy(latest))), run)
        exactly, cost = True, 4 * costs.filtering(model.system)
    if len(model) < 2 or not budget.take(cost, final=True):
        return {}, 0
    try:
        if exactly:
            sizes = leave_one_out.exactly(model).residuals.abs()
        else:
            sizes = leave_one_out.locally(model, *some).residuals.abs()
    except NumericalError:
        return {}, 0
    return leave_one_out.coverage(sizes), len(sizes)


def _noise(best: Trained, model: FiniteGP, floor: float, floored: int) -> Iterator[str]:
    data = model.data
    at_floor = "noise variance is at its floor, 1e-6 of the target's variance"
    repeats = data.rows - len(data)
    rounded = model.gp.noise.resolution**2 / 12 > floor
    if floored:
        rows = counted(floored, "row")
        yield f"In {rows} the known noise was too small to use; there the {at_floor}."
    elif not rounded and (
        (NOISE, -1, False) in best.at_limits or float(model.levels.min()) < 1.5 * floor
    ):
        if repeats and float(data.scatter.sum()) <= floor * repeats:
            yield (
                f"The {at_floor}: in {counted(repeats, 'case')} a row repeats another, target "
                "included, which inflates the evidence. If they are copies and not new "
                "measurements, remove the repeated rows."
            )
        else:
            yield (
                f"The {at_floor}: the model takes the targets to be free of noise. That is right "
                "for a simulation; for measurements, check that no input gives the target away."
            )


def _explanation(selection: Selection, model: FiniteGP) -> Iterator[str]:
    """With no function, there would be only a noise and a constant to pay for."""
    best, noise, rows = selection.best, model.noise, model.data.rows
    if isinstance(model.gp.mean, FunctionMean):  # which may itself explain the target
        return
    quadratic = float((model.targets**2 / noise).sum())
    only_noise = model.evidence(quadratic, float(noise.log().sum()))
    if not model.gp.noise.known:
        # At its best level, with any outliers and curves as they are.
        size = (quadratic + float((model.data.scatter / model.levels).sum())) / rows
        only_noise += 0.5 * rows * (size - 1 - math.log(max(size, 1e-300)))
    if (
        not best.cut_short
        and best.inferred.evidence.estimate + selection.average.gain < only_noise - math.log(rows)
    ):
        yield (
            "The model does little or no better than one that explains everything as noise: these "
            "inputs may say nothing of the target. Look for others, or add rows."
        )


def _mixture_coverage(selection: Selection) -> tuple[dict[float, float], int]:
    task, components = selection.task, selection.average.components
    errors = [
        leave_one_out.exactly(FiniteGP(c.gp, shifted(task.data, task.gp, c.gp))) for c in components
    ]
    found = scores.without_each_row([each.weight for each in components], errors)
    needed = np.abs(2 * found.cdf(np.zeros(len(task.data))) - 1)
    return {level: float(np.mean(needed <= level)) for level in scores.INTERVALS}, len(needed)


def _unresolved(model: FiniteGP, policy: Policy) -> float:
    """The variance of the terms that hardly relate a row to any other, and so act as noise."""
    data, found = model.data, 0.0
    if not 2 <= len(data) <= policy.infer_exactly_up_to or data.rows > 1.5 * len(data):
        return found
    if has_time(model.gp.kernel):  # whose prior keeps its terms longer than the rows' spacing
        return found
    for term in terms_of(model.gp.kernel):
        points = (tiles := tiles_for(term, data.centre)).points(data.inputs)
        variances, some = tiles.diag(points), points[:128]
        related = (
            tiles.block(some, points).abs() / (variances[:128, None] * variances + 1e-300).sqrt()
        )
        if float(related.fill_diagonal_(0.0).amax(dim=1).median()) < _UNRELATED:
            found += float(variances.mean())
    return found


def check_gaussian(selection: Selection, run: Run, floored: int) -> Checked:
    """`floored` counts the rows whose known noise was raised."""
    best, scales = selection.best, selection.task.scales
    model, floor = FiniteGP(best.inferred.gp, selection.task.data), NOISE_FLOOR * scales.target
    factorises = METHODS.get(best.inferred.evidence.method, Inference).factorises
    if selection.average.components and len(model) > 1:
        coverage, rows = _mixture_coverage(selection)
    else:
        coverage, rows = _coverage(model, run) if factorises else ({}, 0)
    of_noise = list(_noise(best, model, floor, floored))
    if not model.targets.any() and not model.data.scatter.any():
        return Checked([_CONSTANT, *of_noise], coverage.get(0.95), limits_matter=False)
    noise_free = float(model.levels.median()) < 2 * floor
    warnings = [
        *_explanation(selection, model),
        *of_noise,
        *_calibration(coverage, rows, _OTHER_NOISE, noise_free=noise_free),
    ]
    blocks = blocks_left_out(selection.task, model, run) if factorises else None
    unresolved = _unresolved(model, run.policy)
    return Checked(warnings, coverage.get(0.95), unresolved=unresolved, blocks=blocks)


def _rows_to_leave_out(run: Run) -> int:
    hurried = run.budget.refusal in (INTERRUPTED, TIME_LIMIT)
    return run.policy.left_out_rows // (10 if hurried else 1)


def check_numbers(gp: GP, posterior: Posterior, data: Dataset, run: Run) -> Checked:
    """Under a likelihood that is not Gaussian."""
    targets, some = data.targets.cpu().numpy(), data.sample(_rows_to_leave_out(run))
    if not np.ptp(targets):
        return Checked([_CONSTANT], limits_matter=False)
    mean, variance = (each[:, 0].numpy() for each in scores.cavities_of(gp, posterior, some))
    likelihood = gp.likelihood.for_rows(some.conditions)
    sizes = np.abs(scores.normal_scores(likelihood, targets[: len(some)], mean, variance))
    coverage = leave_one_out.coverage(torch.from_numpy(sizes))
    coverage = {} if np.isnan(sizes).any() else coverage
    warnings = [
        *_calibration(coverage, len(some), _POOR_FIT),
        *likelihood.warnings_for(targets, mean, variance),
    ]
    return Checked(warnings, coverage.get(0.95))


def class_warnings(found: Classes) -> Iterator[str]:
    classes, counts, truth = found.labels, found.counts, found.left_out_labels
    if (rare := counts < _FEW_ROWS).any():
        yield (
            f"Too few rows, under {_FEW_ROWS} each, to learn much of these classes: "
            f"{listed(map(str, classes[rare]))}. Add rows, or merge classes."
        )
    given = found.left_out[np.arange(len(truth)), truth].clip(min=1e-300)
    gains = np.log(given) - np.log(counts[truth] / counts.sum())
    if gains.sum() < 2 + 2 * gains.std() * len(gains) ** 0.5:
        yield (
            "The model does little or no better than the classes' frequencies: these inputs "
            "may say nothing of the class. Look for others, or add rows."
        )


@torch.no_grad()
def check_classes(
    gp: GP, inferred: Inferred, data: Dataset, labels: NDArray[Any], run: Run
) -> tuple[GP, Classes, Checked]:
    """The GP comes back with a softmax calibrated on the same left-out rows."""
    codes = data.targets.long().cpu().numpy()
    if (left_out := inferred.left_out) is not None:
        truth = codes[: len(left_out)]
    else:
        # Not the leading rows, among which rare classes are too common.
        rows = np.random.default_rng(run.seed).permutation(len(data))[: _rows_to_leave_out(run)]
        moments = scores.cavities_of(gp, inferred.posterior, data.take(torch.from_numpy(rows)))
        left_out, truth = (
            gp.likelihood.class_probabilities(*moments, len(labels)).numpy(),
            codes[rows],
        )
    if isinstance(likelihood := copy.copy(gp.likelihood), Softmax):
        likelihood.power = best_power(left_out, truth)
        gp, left_out = replace(gp, likelihood=likelihood), sharpened(left_out, likelihood.power)
    counts = np.bincount(codes, minlength=len(labels))
    found = Classes(labels=labels, counts=counts, left_out=left_out, left_out_labels=truth)
    return gp, found, Checked(list(class_warnings(found)))
