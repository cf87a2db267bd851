"""A fitted model with more rows."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from occamgp.errors import InputError
from occamgp.estimators.checking import Checked
from occamgp.estimators.diagnosis import after_update
from occamgp.estimators.training import TargetColumn, check_targets, copies_of
from occamgp.fitted.averaged import MixturePredictor
from occamgp.fitted.gp_model import GPModel, column_of
from occamgp.fitted.model import KeptRows
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import TrainingRows, training_of
from occamgp.likelihoods.warps import PositiveWarp
from occamgp.model.scales import moments
from occamgp.runtime.run import Run
from occamgp.selection.automatic import check_feasible
from occamgp.selection.driver import Driver
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import Task, task_for, variance_about
from occamgp.tables.table import Floats, quoted
from occamgp.tables.training import TrainingTable

_MOST_CHECKED = 200


_SURPRISED = (
    "Some added rows lay far outside the model's intervals, so its hyperparameters may no longer "
    "suit the data; check those rows, and update with refit=True."
)


def _with_noise(target: TargetModel, values: Floats, known: Floats | None, old: int) -> TargetModel:
    """With a known noise for each of all the rows, whose targets are `values`; `old` come first."""
    if not target.is_gaussian:
        return target
    noise = target.gp.noise
    if known is not None and not noise.known:
        raise InputError("This model learned its noise; leave out noise_variance, or fit again.")
    if not noise.known or (known is None and noise.per_row is None):
        return target
    if known is None:
        raise InputError("Each training row had its own known noise; give noise_variance.")
    before = np.full(old, noise.variance) if noise.per_row is None else noise.per_row
    floor = min(
        target.diagnostics.noise_floor, np.nanmin(before)
    )  # a refit may have raised the first
    per_row = np.append(before, np.maximum(known, floor))
    per_row[np.isnan(values)] = np.nan
    varies = np.nanmax(per_row) > np.nanmin(per_row)
    noise = noise.replace(per_row=per_row if varies else None)
    return replace(target, gp=replace(target.gp, likelihood=noise))


def _surprise(target: TargetModel, new: Floats, values: Floats, known: Floats | None) -> list[str]:
    """A warning if the model as it stands would all but rule out these new rows."""
    rows = np.flatnonzero(~np.isnan(values))
    if not target.is_gaussian or not len(rows := rows[:: len(rows) // _MOST_CHECKED + 1]):
        return []
    noise = None if known is None else known[rows]
    found = MixturePredictor(target).predictive(new[rows], "variance", latent=False, known=noise)
    low, middle, high = found.quantiles(ndtr(np.array([-2.0, 0.0, 2.0]))).T
    spread = np.where(values[rows] > middle, high - middle, middle - low) / 2
    squares = (values[rows] - middle) ** 2 / np.maximum(spread**2, target.diagnostics.noise_floor)
    return [_SURPRISED] * bool(squares.mean() > 4 + 32 / len(rows))


def _gaussian_task(rows: TrainingRows, method: str, run: Run, *, refit: bool) -> Task:
    """The warp is kept, and without `refit` so are the mean and the scales."""
    gp, scales, centred = rows.target.gp, rows.scales(), rows.centred
    if refit:
        seen = centred + gp.mean.constant[0]
        level, variance = moments(seen, rows.trust(seen))
        gp = replace(gp, mean=replace(gp.mean, covariance=None).centred_on(np.array([level])))
        scales = replace(scales, target=variance_about(gp.mean, level, variance))
        centred = seen - gp.mean.constant[0]
    data, earlier = (
        replace(rows.groups(seed=run.seed).merge(centred), room=run.room),
        rows.earlier(),
    )
    gp = replace(gp, mean=gp.mean.scaled_to(data, scales))
    check_feasible(method, gp, data, run)
    if not refit and earlier.extends(method, data, run.policy):
        data = earlier.own_rows_first(data)
    return Task(
        gp=gp,
        data=data,
        scales=scales,
        proxy=data,
        flags=int(rows.target.features.flagged.sum()),
        priors=rows.target.integrated is not None,
    )


def _resumed(
    column: TargetColumn, rows: TrainingRows, method: str, run: Run, *, refit: bool
) -> TargetModel:
    target, old, earlier = rows.target, rows.target.diagnostics, rows.earlier()
    if target.is_gaussian:
        task = _gaussian_task(rows, method, run, refit=refit)
        earlier = replace(earlier, gp=task.gp)
    else:
        check_targets(target.gp.likelihood.for_rows(rows.conditions), column.values, target.name)
        mean = replace(target.gp.mean, covariance=None) if refit else target.gp.mean
        task = task_for(
            replace(target.gp, mean=mean), column.rows(), run, priors=target.integrated is not None
        )
    space = SearchSpace(kernels=[target.gp.kernel], likelihood=task.gp.likelihood, method=method)
    selection = Driver(task, space, run).resume(earlier, optimise=refit)
    if refit:
        return column.model(selection, run)
    # Under Gaussian noise the checks would cost more than the update, so the old ones stand.
    found = column.model(selection, run, Checked(old.warnings, old.coverage, limits_matter=False))
    added = found.evidence.rows - target.evidence.rows
    return replace(found, diagnostics=after_update(old, found.diagnostics, added))


def is_no_count(target: TargetModel, values: Floats) -> bool:
    """Whether some of these cannot arise under its likelihood of counts."""
    return target.gp.likelihood.discrete and bool(np.any((values < 0) | (values % 1 > 0)))


def is_outside_warp(target: TargetModel, values: Floats) -> bool:
    warp = target.link
    return isinstance(warp, PositiveWarp) and bool(np.any(values + warp.shift <= 0))


def updated(
    model: GPModel, new: KeptRows, known: Floats | None, method: str, run: Run, *, refit: bool
) -> GPModel:
    """`model` itself is left as it was. `known` (n, T) is the new rows' noise."""
    kept, targets = training_of(model).followed_by(new), []
    for i, target in enumerate(model.targets):
        if is_outside_warp(target, new.targets[:, i]):
            raise InputError(
                f"The warp of {quoted(target.name)} does not reach so low; correct the new "
                "rows, or fit again on all of them."
            )
        given, was = column_of(known, i), target.diagnostics
        extended = _with_noise(target, kept.targets[:, i], given, model.rows)
        warnings = [*was.warnings, *_surprise(target, new.encoded, new.targets[:, i], given)]
        targets.append(replace(extended, diagnostics=replace(was, warnings=warnings)))
    table = TrainingTable(
        layout=model.layout,
        encoded=kept.encoded,
        targets=kept.targets,
        names=model.target_names,
        conditions=kept.conditions,
    )
    for i, target in enumerate(targets):
        if (
            target.integrated is not None
            and not (target.is_gaussian and target.gp.noise.known)
            and refit
        ):
            target = replace(target, copies=copies_of(table, i, target.gp.likelihood))
        column, rows = (
            TargetColumn(table, i, target.features, target.copies, target.outliers),
            TrainingRows(kept, i, target, run.policy),
        )
        found = _resumed(column, rows, method, run.share(len(targets) - i), refit=refit)
        still = target.never_negative and not np.any(new.targets[:, i] < 0)
        targets[i] = replace(found, never_negative=still)
    return replace(model, targets=targets, training=kept, rows=len(kept.encoded))
