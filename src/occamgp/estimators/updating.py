"""A fitted model with more rows."""

from dataclasses import replace

import numpy as np

from occamgp import evidence
from occamgp.auto.fit import Fit
from occamgp.auto.inference import check_feasible
from occamgp.auto.methods import Settings
from occamgp.auto.problem import moments, trust_in
from occamgp.errors import InputError
from occamgp.estimators.diagnosis import account_after_update, account_of
from occamgp.estimators.latent import LatentTargetFit
from occamgp.estimators.training import Recipe
from occamgp.fitted.prediction import Predictor
from occamgp.fitted.training_rows import TrainingRows, training_of
from occamgp.gp.warps import PositiveWarp
from occamgp.storage.model import Account, Regression, TargetModel, Training
from occamgp.tables.table import Floats, quoted

_MOST_CHECKED = 200
_SURPRISED = (
    "Some added rows lay far outside the model's intervals, so its hyperparameters may no longer "
    "suit the data; check those rows, and update with refit=True."
)


def _with_noise(target: TargetModel, values: Floats, known: Floats | None, old: int) -> TargetModel:
    """With a known noise for each of all the rows, whose targets are `values`; `old` come first."""
    noise = target.noise
    if known is not None and not noise.known:
        raise InputError("This model learned its noise; leave out noise_variance, or fit again.")
    if not noise.known or (known is None and noise.per_row is None):
        return target
    if known is None:
        raise InputError("Each training row had its own known noise; give noise_variance.")
    before = np.full(old, noise.variance) if noise.per_row is None else noise.per_row
    floor = min(target.account.noise_floor, np.nanmin(before))  # a refit may have raised the first
    per_row = np.append(before, np.maximum(known, floor))
    per_row[np.isnan(values)] = np.nan
    varies = np.nanmax(per_row) > np.nanmin(per_row)
    return replace(target, noise=replace(noise, per_row=per_row if varies else None))


def _checked(target: TargetModel, encoded: Floats, values: Floats, known: Floats | None) -> Account:
    """With a warning if the model as it stands would all but rule out these new rows."""
    rows, account = np.flatnonzero(~np.isnan(values)), target.account
    if target.likelihood is not None or not len(rows := rows[:: len(rows) // _MOST_CHECKED + 1]):
        return account
    noise = None if known is None else known[rows]
    found = Predictor(target).predictive(encoded[rows], "variance", latent=False, known=noise)
    seen = values[rows] if target.warp is None else target.warp(values[rows])
    squares = (seen - found.centre) ** 2 / np.maximum(found.spread, account.noise_floor)
    surprised = squares.mean() > 4 + 32 / len(rows)
    return replace(account, warnings=[*account.warnings, _SURPRISED]) if surprised else account


def _resumed_latent(
    model: Regression,
    index: int,
    target: TargetModel,
    method: str,
    settings: Settings,
    *,
    refit: bool,
) -> TargetModel:
    training, old = training_of(model), target.account
    recipe = Recipe(
        kernels=[target.kernel],
        adapt=False,
        likelihood=target.likelihood,
        method=method,
        device=target.posterior.centre.device,
        settings=settings,
    )
    values = training.targets[:, index]
    fit = LatentTargetFit(recipe, model.layout, training.encoded, target.name, values, target)
    found = fit.resume(settings, target, train=refit)
    if refit:
        return found
    added = old.added_rows + found.evidence.rows - target.evidence.rows
    return replace(found, account=replace(found.account, added_rows=added, structure=old.structure))


def _resumed(
    model: Regression,
    index: int,
    target: TargetModel,
    method: str,
    settings: Settings,
    *,
    refit: bool,
) -> TargetModel:
    if target.likelihood is not None:
        return _resumed_latent(model, index, target, method, settings, refit=refit)
    rows = TrainingRows(training_of(model), index, target)
    scales, earlier = rows.scales(), rows.earlier()
    if refit:
        seen = rows.values if target.warp is None else target.warp(rows.values)
        mean, variance = moments(seen, trust_in(seen, rows.known_noise))
        target, scales = replace(target, mean=mean), replace(scales, target=variance)
        rows = TrainingRows(training_of(model), index, target)
    data = rows.groups(seed=settings.seed).merge(rows.centred)
    check_feasible(method, replace(data, room=settings.room), target.kernel)
    data = earlier.own_rows_first(data) if earlier.extends(method, data, train=refit) else data
    fit = Fit(data, scales, [target.kernel], method, settings, adapt=False)
    best = fit.resume(earlier, train=refit)
    noise = target.noise
    if not noise.known and (refit or best.noise_raised):
        noise = replace(noise, variance=best.noise_variance)
    noise = replace(noise, shape=best.noise_shape)
    if any(noise.form.curves):
        noise = replace(noise, per_row=rows.among_all(noise.at(rows.noise_features)))
    rows.target = target = replace(target, kernel=best.kernel, noise=noise)
    if refit:
        names, flags = target.features.input_names(model.layout), int(target.features.flagged.sum())
        account = account_of(
            fit, rows.model_of(data), scales, settings, names=names, flags=flags, floored=0
        )
    else:
        added = len(rows.values) - target.evidence.rows
        account = account_after_update(target.account, fit, rows.model_of(data), settings, added)
    return replace(
        target,
        posterior=best.conclusion.posterior,
        evidence=evidence.of_targets(best.conclusion.evidence, rows.values, rows.log_slopes.sum()),
        account=account,
    )


def updated(
    model: Regression,
    new: Training,
    known: Floats | None,
    method: str,
    settings: Settings,
    *,
    refit: bool,
) -> Regression:
    """`model` itself is left as it was. `known` (n, T) is the new rows' noise."""
    old = training_of(model)
    training = Training(
        np.vstack([old.encoded, new.encoded]), np.vstack([old.targets, new.targets])
    )
    targets = []
    for i, target in enumerate(model.targets):
        if isinstance(target.warp, PositiveWarp) and np.any(new.targets[:, i] <= 0):
            raise InputError(
                f"The warp of {quoted(target.name)} takes only positive targets; correct the new "
                "rows, or fit again on all of them."
            )
        given = None if known is None else known[:, i]
        targets.append(_with_noise(target, training.targets[:, i], given, model.rows))
        targets[i] = replace(
            targets[i], account=_checked(target, new.encoded, new.targets[:, i], given)
        )
    model = replace(model, training=training, rows=len(training.encoded))
    for i, target in enumerate(targets):
        own = replace(settings, budget=settings.budget.share(len(targets) - i))
        targets[i] = _resumed(model, i, target, method, own, refit=refit)
    return replace(model, targets=targets)
