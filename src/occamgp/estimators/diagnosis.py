"""What to worry about in a fit, in plain words."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from occamgp.auto import costs, ranges
from occamgp.auto.budget import TOLERANCE, Budget
from occamgp.auto.fit import Fit, Fitted
from occamgp.auto.inference import TRAIN_EXACTLY, is_large
from occamgp.auto.methods import Settings
from occamgp.auto.problem import NOISE_FLOOR, Scales
from occamgp.auto.variational.bounds import INVERSE_FREE
from occamgp.auto.variational.latent import Learned
from occamgp.errors import NumericalError
from occamgp.gp import leave_one_out
from occamgp.gp.model import Model
from occamgp.gp.projection import JITTERS
from occamgp.kernels.base import parts_of
from occamgp.kernels.text import unparse
from occamgp.storage.model import Account
from occamgp.tables.features import Features
from occamgp.tables.layout import Layout
from occamgp.tables.table import counted, listed

_LEFT_OUT, _NEIGHBOURS = 2000, 63  # for tables too large to leave every row out exactly
_MOST_RECORDED = 300
_OTHER_NOISE = (
    "The noise may vary with the inputs, or have outliers; see the options heteroscedastic, warp "
    "and likelihood."
)
# Half-widths in standard deviations, and the coverage of each that passes without a warning.
INTERVALS = {0.95: (1.959964, 0.92, 0.98), 0.5: (0.674490, 0.35, 0.65)}


def _coverage(model: Model, budget: Budget) -> tuple[dict[float, float], int]:
    """The share of left-out rows inside each interval, and how many rows were tried."""
    exactly = len(model) <= TRAIN_EXACTLY
    cost = (
        2 * costs.cholesky(model) if exactly else costs.conditionals(model, _LEFT_OUT, _NEIGHBOURS)
    )
    cost += costs.search(model, _LEFT_OUT, _NEIGHBOURS) if is_large(model) else 0.0
    if len(model) < 2 or not budget.take(cost, final=True):
        return {}, 0
    try:
        if exactly:
            sizes = leave_one_out.exactly(model).residuals.abs()
        else:
            sizes = leave_one_out.locally(model, _LEFT_OUT, _NEIGHBOURS).residuals.abs()
    except NumericalError:
        return {}, 0
    inside = {level: (sizes <= limits[0]).double().mean() for level, limits in INTERVALS.items()}
    return {level: float(share) for level, share in inside.items()}, len(sizes)


def calibration_warnings(
    coverage: dict[float, float], rows: int, remedy: str, *, noise_free: bool = False
) -> Iterator[str]:
    for level, share in coverage.items():
        _, least, most = INTERVALS[level]
        chance = math.sqrt(level * (1 - level) / rows)
        narrow = share < min(least, level - 3 * chance)
        if narrow or (share > max(most, level + 3 * chance) and not noise_free):
            yield (
                f"Leave-one-out calibration is poor: {share:.1%} of rows lie in their {level:.0%} "
                f"interval, so it is too {'narrow' if narrow else 'wide'}. {remedy}"
            )
            return


def _explanation(best: Fitted) -> Iterator[str]:
    if not best.cut_short and best.conclusion.evidence.estimate < best.only_noise + best.luck:
        yield (
            "The model does little or no better than one that explains everything as noise: these "
            "inputs may say nothing of the target."
        )


def _noise(best: Fitted, model: Model, floor: float, floored: int) -> Iterator[str]:
    data = model.data
    at_floor = "noise variance is at its floor, 1e-6 of the target's variance"
    repeats = data.rows - len(data)
    if floored:
        rows = counted(floored, "row")
        yield f"In {rows} the known noise was too small to use; there the {at_floor}."
    elif (ranges.NOISE, -1, False) in best.at_limits or float(model.levels.min()) < 1.5 * floor:
        if repeats and float(data.scatter.sum()) <= floor * repeats:
            yield (
                f"The {at_floor}: {counted(repeats, 'row')} repeat another exactly, target "
                "included, which inflates the evidence. If they are copies and not new "
                "measurements, remove the repeated rows."
            )
        else:
            yield f"The {at_floor}: the model takes the targets to be free of noise."


def _limits(best: Fitted | Learned, names: list[str], flags: int) -> Iterator[str]:
    meanings = {
        (ranges.LENGTHSCALE, False): "the model relates only equal values",
        (ranges.LENGTHSCALE, True): "the model sees no effect",
        (ranges.VARIANCE, False): "the kernel explains nothing",
        (ranges.VARIANCE, True): "the target is close to a trend or a sum of separate effects; "
        "far from the data, the standard deviations mean little",
        (ranges.NOISE, True): "the kernel may be fixed at values that do not suit the data",
    }
    if len(list(parts_of(best.kernel, list(range(len(names)))))) > 1:
        del meanings[ranges.LENGTHSCALE, True]  # another part may well see that input
        meanings[ranges.VARIANCE, False] = "one of the kernel's parts explains nothing"
    for (role, upper), meaning in meanings.items():
        columns = [column for r, column, u in best.at_limits if (r, u) == (role, upper)]
        # That a flag, or an input with a shared lengthscale, has no effect is no worry.
        expected = {*best.tied, *range(len(names) - flags, len(names))} if upper else set()
        if columns := [column for column in columns if column not in expected]:
            inputs = listed(names[column] for column in columns if column >= 0)
            subject = f"For {inputs}, the {role}" if inputs else f"The {role}"
            yield f"{subject} is at its {'upper' if upper else 'lower'} limit: {meaning}."


def _inference(best: Fitted, settings: Settings, model: Model) -> Iterator[str]:
    if best.noise_raised:
        yield (
            f"The noise variance was held above {best.noise_variance:.3g} or so, because the "
            "covariance matrix could not be factorised with less."
        )
    within = best.conclusion.gap <= settings.allowed(model.data)
    yield from _shortfalls(best.conclusion.jitter, within, best.cut_short, settings)


def _shortfalls(jitter: float, within: bool, cut_short: bool, settings: Settings) -> Iterator[str]:
    if jitter > JITTERS[0]:
        yield "The inducing points needed extra jitter; the bounds still hold."
    if not within:
        yield (
            f"The tolerance of {settings.tolerance:g} nats per row was not reached, so the model "
            "may be further from the exact GP than you asked; the bounds still hold."
        )
    if cut_short:
        yield "Training ended before it converged; better hyperparameters may exist."


def _thinned(record: list[Any]) -> list[Any]:
    """Evenly, and with its last entry."""
    return record[:: -(len(record) // _MOST_RECORDED + 1)][::-1]


def _how_it_ran(best: Fitted, model: Model, settings: Settings) -> dict[str, Any]:
    sizes = ("inducing", "neighbours", "cg_steps", "jitter")
    return {name: getattr(best.conclusion, name) for name in sizes} | {
        "tolerance": settings.tolerance,
        "path": best.path,
        "distinct_rows": len(model),
        "climbed": _thinned(settings.budget.climbed),
        "brackets": _thinned(best.brackets),
    }


def account_after_update(
    old: Account, fit: Fit, model: Model, settings: Settings, added: int
) -> Account:
    """What was said of the hyperparameters still holds, since they have not changed."""
    best, stop_reason = fit.best(), fit.stop_reason()
    return replace(
        old,
        **_how_it_ran(best, model, settings),
        stop_reason=old.stop_reason if stop_reason == TOLERANCE else stop_reason,
        tried=[],
        added_rows=old.added_rows + added,
        warnings=list(dict.fromkeys([*old.warnings, *_inference(best, settings, model)])),
    )


def account_of(
    fit: Fit,
    model: Model,
    scales: Scales,
    settings: Settings,
    *,
    names: list[str],
    flags: int,
    floored: int,
) -> Account:
    """`names` are the kernel's inputs, of which the last `flags` mark gaps.

    `floored` counts the rows whose known noise was raised.
    """
    best, stop_reason, floor = fit.best(), fit.stop_reason(), NOISE_FLOOR * scales.target
    factorises = best.conclusion.evidence.method != INVERSE_FREE
    coverage, left_out = _coverage(model, settings.budget) if factorises else ({}, 0)
    noise_free = float(model.levels.median()) < 2 * floor
    warnings = [
        *_explanation(best),
        *_noise(best, model, floor, floored),
        *_limits(best, names, flags),
        *calibration_warnings(coverage, left_out, _OTHER_NOISE, noise_free=noise_free),
    ]
    if not model.targets.any() and not model.data.scatter.any():  # which explains all of those
        warnings = ["The target is constant, so the standard deviations mean little."]
        warnings += _noise(best, model, floor, floored)
    return Account(
        stop_reason=stop_reason,
        **_how_it_ran(best, model, settings),
        structure=best.structure,
        noise_floor=floor,
        tried=[(unparse(result.kernel, names), result.score) for result in fit.results.values()],
        tied=best.tied,
        coverage=coverage.get(0.95),
        warnings=[*warnings, *_inference(best, settings, model)],
    )


def account_of_learned(
    learned: Learned,
    settings: Settings,
    features: Features,
    layout: Layout,
    coverage: float | None,
    warnings: list[str],
) -> Account:
    """For a fit with no Gaussian noise, which has found these `warnings` of its own."""
    budget, names, within = (
        settings.budget,
        features.input_names(layout),
        learned.left <= learned.allowed,
    )
    limits = _limits(learned, names, int(features.flagged.sum()))
    return Account(
        stop_reason=budget.stop_reason(finished=within and not learned.cut_short),
        tolerance=settings.tolerance,
        path=learned.path,
        distinct_rows=0,
        inducing=learned.inducing,
        neighbours=0,
        cg_steps=0,
        jitter=learned.jitter,
        noise_floor=0.0,
        tried=[(unparse(kernel, names), value) for kernel, value in learned.tried],
        tied=learned.tied,
        coverage=coverage,
        warnings=[
            *warnings,
            *limits,
            *_shortfalls(learned.jitter, within, learned.cut_short, settings),
        ],
        structure=learned.structure,
        climbed=_thinned(budget.climbed),
        brackets=_thinned(budget.brackets),
    )
