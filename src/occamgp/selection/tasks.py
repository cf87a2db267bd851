"""From one target's rows to what a fit works on: a `Dataset`, and a GP that is suited to it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp.algebra.observed import LatentRows
from occamgp.conditions import WEIGHT, Conditions
from occamgp.errors import NumericalError
from occamgp.inference.base import Inferred
from occamgp.inference.batches import shuffled
from occamgp.inference.elbo import Remembered
from occamgp.kernels.base import Kernel
from occamgp.kernels.sphere import Sphere
from occamgp.likelihoods.gaussian import NOISE_FLOOR, Gaussian, NoiseForm
from occamgp.likelihoods.one_hot import Codes, OneHot
from occamgp.likelihoods.warps import Warp
from occamgp.model.dataset import Dataset, Groups, unmerged
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.model.scales import Scales, moments, scales_of, trust_in
from occamgp.parameters import Vector
from occamgp.runtime.run import Run
from occamgp.selection.starts import Starts

# Without a constant in the mean, the kernel must reach the targets' level, and the noise their
# scatter. This share of the level's square keeps both within their limits.
_OF_LEVEL = 0.01


class NoiseCurves(Protocol):
    """The smooth functions of single inputs with which a table's log noise may vary."""

    def curve_terms(self, rows: NDArray[np.intp]) -> Iterator[tuple[int, Vector]]:
        """Each input that has any, and their values (n, Q) at these rows."""

    def noise_with_curves(self, columns: list[int]) -> tuple[NoiseForm, Vector]:
        """The form of a noise that varies with these inputs, and all the rows' features for it."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TargetRows:
    """Inputs (N, D) and targets (N,), all finite.

    Attributes:
        categorical: (D,) which inputs are so.
        flags: How many of the last inputs only mark gaps.
        classes: Whether the targets are the numbers of classes.
        noise_features, known_noise: For Gaussian noise, (N, Q) and any variances (N,).
        relative_noise: (N,) if there are outliers, each row's noise over an ordinary row's.
        curves, varied: What the noise may vary with, and the inputs that a fit has chosen of those.
        conditions: How each row was observed.
        place, in_degrees: The inputs that run east and north, and whether on the globe.
    """

    inputs: Vector
    targets: Vector
    categorical: NDArray[np.bool_]
    flags: int = 0
    classes: bool = False
    noise_features: Vector | None = None
    known_noise: Vector | None = None
    relative_noise: Vector | None = None
    curves: NoiseCurves | None = None
    varied: tuple[int, ...] = ()
    place: tuple[int, int] | None = None
    in_degrees: bool = False
    conditions: Conditions = field(default_factory=Conditions)

    def scales(self, variance: float) -> Scales:
        found = scales_of(self.inputs, self.categorical, variance)
        if self.place is None or found.constant[list(self.place)].all():
            return found
        inputs = torch.from_numpy(self.inputs)
        sphere = Sphere.around(inputs, *self.place) if self.in_degrees else None
        return replace(found, place=self.place, sphere=sphere)


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """The kernel of `gp` only holds the place of those that will be tried.

    Attributes:
        proxy: Rows with centred numbers for targets, in which to look for periods.
        priors: Whether the hyperparameters have them.
        merged: For Gaussian noise, what makes the same task under another warp.
    """

    gp: GP
    data: Dataset
    scales: Scales
    proxy: Dataset
    flags: int = 0
    merged: "MergedRows | None" = None
    priors: bool = False

    def starts(self, kernel: Kernel) -> Starts:
        return Starts(replace(self.gp, kernel=kernel), self.scales, self.proxy, priors=self.priors)

    def on(self, data: Dataset) -> "Task":
        """Under Gaussian noise, on other rows."""
        return replace(self, data=data, proxy=data)


def task_for(gp: GP, rows: TargetRows, run: Run, *, priors: bool = False) -> Task:
    """The GP's parts are copied, and left as they were."""
    kernel = copy.deepcopy(gp.kernel).to(run.device, torch.float64)
    likelihood = copy.deepcopy(gp.likelihood).to(run.device, torch.float64)
    gp = GP(gp.mean, kernel, likelihood)
    if type(likelihood) is Gaussian:
        return MergedRows(gp, rows, run, priors=priors).task(None)
    # A batch's leading rows must hold the rare classes, but the codes' must be a fair sample.
    stratified = rows.classes and not likelihood.is_conjugate
    order = shuffled(rows.inputs, rows.targets, run.seed, classes=stratified)
    inputs = rows.inputs[order]
    data = unmerged(
        inputs, rows.targets[order], run.device, gp.mean.offsets(inputs), rows.conditions[order]
    )
    data = replace(data, classes=rows.classes, room=run.room)
    if isinstance(likelihood, OneHot):
        codes = Codes(data.targets)
        contrasts, mean = (
            codes.targets(data.targets),
            gp.mean.centred_on(codes.shares.cpu().numpy()),
        )
        variance, proxy = float(contrasts.square().mean()), replace(data, targets=contrasts[:, 0])
    else:
        (seeing := likelihood.for_rows(data.conditions)).initialise(data.targets)
        likelihood.set_target_scale(seeing.target_scale)
        scale, proxy = likelihood.target_scale, data.sample(run.policy.pseudo_data_rows)
        mean = gp.mean.centred_on(np.array(scale.centre), scale.spread)
        variance = variance_about(mean, scale.centre[0], scale.spread**2)
        values = likelihood.for_rows(proxy.conditions).first_sites(proxy.targets)[1][:, -1]
        values = values if proxy.offsets is None else values - proxy.offsets
        proxy = replace(proxy, targets=values - values.mean())
    scales = replace(rows, inputs=inputs).scales(variance)
    gp = replace(gp, mean=mean.scaled_to(data, scales))
    return Task(gp=gp, data=data, scales=scales, proxy=proxy, flags=rows.flags, priors=priors)


def relative_noise_of(conditions: Conditions) -> Vector:
    """(N,) under Gaussian noise, by the weights. A new row has their mean."""
    weights = conditions.columns[WEIGHT]
    return np.asarray(weights.mean() / weights)


def variance_about(mean: Mean, level: float, variance: float) -> float:
    """The scale of the function's variance, for targets with this level and variance."""
    return variance if mean.has_constant else max(variance, _OF_LEVEL * level**2)


class MergedRows:
    """Rows under Gaussian noise, of which those with equal inputs become one.

    Attributes:
        targets: (N,) less the mean's offsets.
        known_noise: (N,) the noise variances given, raised to the floor; or None.
        relative_noise, group: (N,) each one's noise over the common level, and its merged row.
    """

    def __init__(self, gp: GP, rows: TargetRows, run: Run, *, priors: bool) -> None:
        self._priors, self.given = priors, rows
        offsets, noise, relative = gp.mean.offsets(rows.inputs), gp.noise, rows.relative_noise
        self.targets = targets = rows.targets if offsets is None else rows.targets - offsets
        self.known_noise, self._trust = None, trust_in(targets, rows.known_noise)
        if WEIGHT in rows.conditions.columns:
            relative = relative_noise_of(rows.conditions)
        self._trust = self._trust if relative is None else self._trust / relative
        variance = variance_about(gp.mean, *moments(targets, self._trust))
        if rows.known_noise is not None:
            self.known_noise = np.maximum(rows.known_noise, NOISE_FLOOR * variance)
            noise = noise.replace(variance=float(np.median(self.known_noise)), known=True)
            relative = self.known_noise / noise.variance
        self._gp, self._flags, self._run = replace(gp, likelihood=noise), rows.flags, run
        self._scales = rows.scales(variance)
        self._groups = Groups(
            rows.inputs,
            run.seed,
            run.device,
            relative_noise=relative,
            noise_features=rows.noise_features,
            gaps=len(noise.form.gaps),
        )
        self.group = self._groups.group
        self.relative_noise = np.ones(len(targets)) if relative is None else relative

    @property
    def is_ordinary(self) -> NDArray[np.bool_]:
        """(N,) which rows are no outliers. Among weighted rows, none are sought."""
        return np.asarray((self.relative_noise == 1) | bool(self.given.conditions))

    def with_outliers(self, relative_noise: Vector) -> "MergedRows":
        rows = replace(self.given, relative_noise=relative_noise)
        return MergedRows(self._gp, rows, self._run, priors=self._priors)

    def curve_terms(self, rows: NDArray[np.intp]) -> Iterator[tuple[int, Vector]]:
        return iter(()) if self.given.curves is None else self.given.curves.curve_terms(rows)

    def with_curves(self, columns: list[int]) -> "MergedRows":
        assert self.given.curves is not None
        form, features = self.given.curves.noise_with_curves(columns)
        rows = replace(self.given, noise_features=features, varied=tuple(columns))
        gp = replace(
            self._gp, likelihood=self._gp.noise.replace(form=form, shape=np.zeros(form.size))
        )
        return MergedRows(gp, rows, self._run, priors=self._priors)

    def starting_from(self, curves: Vector, floor: float) -> "MergedRows":
        """With these coefficients in every start, and a noise that stays above this variance."""
        noise = self._gp.noise
        shape = np.append(noise.shape[: len(noise.form.gaps)], curves)
        noise = noise.replace(shape=shape, form=replace(noise.form, floor=floor))
        gp = replace(self._gp, likelihood=noise)
        return MergedRows(gp, self.given, self._run, priors=self._priors)

    def warped(self, warp: Warp | None) -> Vector:
        return self.targets if warp is None else warp(self.targets)

    def _centred(self, warp: Warp | None) -> tuple[Dataset, Mean, float]:
        targets = self.warped(warp)
        level, variance = moments(targets, self._trust)
        mean = self._gp.mean.centred_on(np.array([level]))
        data = replace(self._groups.merge(targets - mean.constant[0]), room=self._run.room)
        return data, mean, variance_about(mean, level, variance)

    def data(self, warp: Warp | None) -> Dataset:
        """Of the warped targets, less their mean."""
        return self._centred(warp)[0]

    def task(self, warp: Warp | None) -> Task:
        (data, mean, variance), noise = self._centred(warp), self._gp.noise
        scales = replace(self._scales, target=variance)
        floor = max(noise.form.floor, NOISE_FLOOR * variance * any(noise.form.curves))
        form = replace(noise.form, floor=floor)
        noise = noise.replace(form=form, output_warp=warp)
        noise = noise if warp is None else noise.replace(resolution=0.0)
        gp = GP(mean.scaled_to(data, scales), self._gp.kernel, noise)
        return Task(
            gp=gp,
            data=data,
            scales=scales,
            proxy=data,
            flags=self._flags,
            merged=self,
            priors=self._priors,
        )

    def by_rank(self, count: int) -> "MergedRows":
        """So many rows, evenly by their targets' ranks and with the least and the greatest."""
        places = np.linspace(0, len(self.targets) - 1, min(len(self.targets), count)).astype(int)
        data, chosen = self.data(None), np.argsort(self.targets, kind="stable")[places]
        some = data.take(torch.from_numpy(self._groups.group[chosen]).to(data.inputs.device))
        rows = TargetRows(
            inputs=some.inputs.cpu().numpy(),
            targets=self.targets[chosen],
            categorical=self._scales.categorical,
            noise_features=some.noise_features.cpu().numpy(),
            relative_noise=self.relative_noise[chosen],
            conditions=self.given.conditions[chosen],
        )
        return MergedRows(self._gp, rows, self._run, priors=self._priors)


def pseudo_task(task: Task, fitted: Inferred, run: Run) -> Task:
    """Gaussian stand-ins for the targets at a fit under another likelihood, as in IRLS."""
    gp, sample = fitted.gp, task.data.sample(run.policy.pseudo_data_rows)
    observed = LatentRows(gp, sample)
    mean, variance = Remembered.of(observed, fitted.posterior).marginals(sample)
    (precisions, shifts), offsets = observed.sites_at(mean, variance), observed.row_offsets()
    values, weights = observed.likelihood.pseudo_data(
        sample.targets, mean + offsets, precisions, shifts + precisions * offsets
    )
    y, weight = (each[:, 0].cpu().numpy() for each in (values - offsets, weights))
    kept = weight > 0
    if kept.sum() < len(kept) / 2:
        raise NumericalError("too few rows have a Gaussian stand-in")
    inputs, y, weight = sample.inputs.cpu().numpy()[kept], y[kept], weight[kept]
    groups = Groups(inputs, run.seed, run.device, relative_noise=weight.mean() / weight)
    data = groups.merge(y - np.average(y, weights=weight))
    return replace(task.on(data), gp=GP(replace(gp.mean, unit=0.0), gp.kernel, Gaussian()))
