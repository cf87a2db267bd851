"""From a table's rows to one target's model: features, task, driver and checks."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from occamgp import evidence
from occamgp.algebra.posterior import Component
from occamgp.errors import InputError
from occamgp.estimators.checking import Checked, check_classes, check_gaussian, check_numbers
from occamgp.estimators.diagnosis import diagnose
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import counted_rows
from occamgp.inference.state_space import StateSpace
from occamgp.likelihoods.base import Likelihood
from occamgp.likelihoods.gaussian import Gaussian, NoiseForm
from occamgp.model.gp import GP
from occamgp.model.repeats import copies_in, resolution_of
from occamgp.runtime.run import Run
from occamgp.selection.automatic import check_feasible
from occamgp.selection.driver import Driver, Selection
from occamgp.selection.proposals import SearchSpace
from occamgp.selection.tasks import TargetRows, Task, task_for
from occamgp.selection.warping import check_values
from occamgp.tables.features import MOST_NOISE_INPUTS, Features, learn_features
from occamgp.tables.layout import LARGEST
from occamgp.tables.places import is_in_degrees, place_of
from occamgp.tables.table import Floats, quoted
from occamgp.tables.training import TrainingTable


def check_range(targets: Floats, name: str) -> None:
    if 0 < np.ptp(targets) < 1 / LARGEST:
        raise InputError(f"Target {quoted(name)} varies by less than {1 / LARGEST:g}; rescale it.")


def check_targets(likelihood: Likelihood, values: Floats, name: str) -> None:
    check_range(values, name)
    try:
        likelihood.check_targets(values)
    except InputError as error:
        raise InputError(f"Target {quoted(name)}: {error}") from None


def copies_of(table: TrainingTable, index: int, likelihood: Likelihood) -> NDArray[np.intp]:
    """Counts tie often, and a sample shows too few of a streamed table's copies to judge by."""
    if likelihood.discrete or table.conditions or table.source is not None:
        return np.empty((0, 2), np.intp)
    return copies_in(table.encoded, table.targets[:, index])


@dataclass(frozen=True, eq=False)
class TargetColumn:
    """Target `index` of a table, at the n rows that have it, and what the GP sees of those."""

    table: TrainingTable
    index: int
    features: Features
    copies: NDArray[np.intp]
    outliers: dict[int, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.table.names[self.index]

    @cached_property
    def present(self) -> NDArray[np.bool_]:
        return counted_rows(self.table.targets[:, self.index], self.copies)

    @cached_property
    def encoded(self) -> Floats:
        return self.table.encoded if self.present.all() else self.table.encoded[self.present]

    @cached_property
    def values(self) -> Floats:
        return self.table.targets[self.present, self.index]

    def rows(self) -> TargetRows:
        features, known = self.features, self.table.known_noise
        return TargetRows(
            inputs=features.inputs(self.encoded),
            targets=self.values,
            categorical=features.categorical_inputs,
            flags=int(features.flagged.sum()),
            classes=self.table.classes is not None,
            noise_features=features.noise_features(self.encoded),
            known_noise=None if known is None else known[self.present, self.index],
            curves=self,
            conditions=self.table.conditions[self.present],
            place=place_of(self.table.layout),
            in_degrees=is_in_degrees(self.table.layout),
        )

    def curve_terms(self, rows: NDArray[np.intp]) -> Iterator[tuple[int, Floats]]:
        some, features = self.encoded[rows], self.features
        gaps = len(features.noise_form.gaps)
        for column in range(min(len(features.curves), MOST_NOISE_INPUTS)):
            if (own := features.with_curves(self.encoded, [column])).curves.any():
                yield column, own.noise_features(some)[:, gaps:]

    def noise_with_curves(self, columns: list[int]) -> tuple[NoiseForm, Floats]:
        features = self.features.with_curves(self.encoded, columns)
        return features.noise_form, features.noise_features(self.encoded)

    def _as_observed(self, task: Task) -> "TargetColumn":
        """With the noise curves and the outliers that a fit has found."""
        if task.merged is None:
            return self
        rows, features, outliers = task.merged.given, self.features, {}
        if rows.varied:
            features = features.with_curves(self.encoded, list(rows.varied))
        if (relative := rows.relative_noise) is not None:
            places = np.flatnonzero(self.present)[relative > 1]
            outliers = dict(zip(places.tolist(), relative[relative > 1].tolist(), strict=True))
        return replace(self, features=features, outliers=outliers)

    def _with_row_noises(self, noise: Gaussian, task: Task) -> Gaussian:
        per_row = np.full(len(self.present), np.nan)
        known = None if task.merged is None else task.merged.known_noise
        if any(noise.form.curves):
            per_row[self.present] = noise.variances_at(self.features.noise_features(self.encoded))
        elif known is not None and np.ptp(known):
            per_row[self.present] = known
        per_row[self.copies[:, 0]] = per_row[self.copies[:, 1]]
        return noise if np.isnan(per_row).all() else noise.replace(per_row=per_row)

    @staticmethod
    def _with_noise_of(gp: GP, component: Component) -> Component:
        noise = component.gp.noise.replace(per_row=gp.noise.per_row)
        return replace(component, gp=replace(component.gp, likelihood=noise))

    def _floored(self, task: Task) -> int:
        """How many rows' known noise was too small to use."""
        if task.merged is None or (given := self.table.known_noise) is None:
            return 0
        return int(np.sum(given[self.present, self.index] != task.merged.known_noise))

    def model(self, selection: Selection, run: Run, checked: Checked | None = None) -> TargetModel:
        """What the driver selected, with the checks on it unless they are given."""
        return self._as_observed(selection.task)._model(selection, run, checked)

    def _model(self, selection: Selection, run: Run, checked: Checked | None) -> TargetModel:
        task, inferred, classes = selection.task, selection.best.inferred, None
        gp, log_jacobian = replace(inferred.gp, likelihood=inferred.gp.likelihood.cpu()), 0.0
        if self.table.classes is not None:
            gp, classes, checked = check_classes(gp, inferred, task.data, self.table.classes, run)
        elif gp.likelihood.is_conjugate:
            gp = replace(gp, likelihood=self._with_row_noises(gp.noise, task))
            checked = checked or check_gaussian(selection, run, self._floored(task))
            if (warp := gp.noise.output_warp) is not None:
                log_jacobian = float(warp.log_slope(self.values).sum())
        else:
            checked = check_numbers(gp, inferred.posterior, task.data, run)
        found = replace(inferred.evidence, measure=gp.likelihood.evidence_measure)
        found = evidence.of_targets(found, self.values, log_jacobian, inputs=self.encoded)
        names, average = self.features.input_names(self.table.layout), selection.average
        target = TargetModel(
            name=self.name,
            features=self.features,
            gp=gp,
            posterior=inferred.posterior,
            evidence=found,
            components=[self._with_noise_of(gp, each) for each in average.components],
            outliers=self.outliers,
            never_negative=selection.never_negative,
            copies=self.copies,
            diagnostics=diagnose(selection, run, names, checked),
            classes=classes,
        )
        if not task.priors:
            return target
        gain = average.gain - target.observation_price
        return replace(target, integrated=evidence.integrated(found, gain, average.stderr))


class TargetFit:
    """One target's fit. Making it checks the data; all that takes time is in `fit`."""

    def __init__(self, table: TrainingTable, index: int, space: SearchSpace, run: Run) -> None:
        learned = space.average and table.known_noise is None and table.classes is None
        copies = copies_of(table, index, space.likelihood) if learned else np.empty((0, 2), np.intp)
        name, present = table.names[index], counted_rows(table.targets[:, index], copies)
        values = table.targets[present, index]
        check_targets(space.likelihood.for_rows(table.conditions[present]), values, name)
        if space.warp:
            check_values(values, name)
        # A user's kernel counts on its columns, so it gets no flags.
        encoded = table.encoded if present.all() else table.encoded[present]
        features = learn_features(
            encoded, table.layout, flags=space.adapt, curves=bool(space.heteroscedastic)
        )
        self.column = TargetColumn(table, index, features, copies)
        rows, likelihood = self.column.rows(), space.likelihood
        if type(likelihood) is Gaussian:
            likelihood = Gaussian(
                form=features.noise_form, resolution=learned * resolution_of(values)
            )
        mean = space.mean.learned_from(rows.inputs, values, likelihood)
        self.task = task_for(
            GP(mean, space.kernels[0], likelihood), rows, run, priors=space.average
        )
        if space.method != StateSpace.name or len(space.kernels) == 1:  # else the driver finds one
            check_feasible(space.method, self.task.gp, self.task.data, run)
        self._space = space
        self._started: tuple[Driver, Run] | None = None

    def _driver(self, run: Run) -> tuple[Driver, Run]:
        self._started = self._started or (Driver(self.task, self._space, run), run)
        return self._started

    def fit(self, run: Run) -> TargetModel:
        return self.column.model(self._driver(run)[0].fit(), run)

    def best_so_far(self, run: Run) -> TargetModel:
        driver, own = self._driver(run)
        return self.column.model(driver.best_so_far(), own)
