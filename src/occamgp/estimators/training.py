"""From encoded columns and targets to a fitted model: one independent GP for each target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp import evidence, ranks
from occamgp.auto.fit import Fit, Fitted
from occamgp.auto.inference import check_feasible, is_large
from occamgp.auto.methods import Settings
from occamgp.auto.problem import Problem
from occamgp.auto.warping import WarpSearch, check_ties
from occamgp.errors import InputError
from occamgp.estimators.diagnosis import account_of
from occamgp.gp.model import Model
from occamgp.gp.warps import with_unit_jacobian
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.storage.model import Noise, TargetModel
from occamgp.tables.features import learn_features
from occamgp.tables.layout import LARGEST, Layout
from occamgp.tables.table import Floats, quoted

_WARP_ROWS = 20_000  # of a large table


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The estimator's options, checked. `adapt` is as in `options.candidate_kernels`."""

    kernels: list[Kernel]
    adapt: bool
    likelihood: Likelihood | None
    method: str
    warp: bool = False
    heteroscedastic: bool = False
    device: torch.device
    settings: Settings

    def identity(self) -> list[object]:
        """All in it that the answer depends on, but for the time limit."""
        settings, states = self.settings, [kernel.state_dict() for kernel in self.kernels]
        values = [each.cpu().double().numpy() for state in states for each in state.values()]
        choices = self.method, self.warp, self.heteroscedastic, settings.tolerance, settings.seed
        return [*self.kernels, *values, choices, settings.room]


Result = TypeVar("Result", covariant=True)


class Interruptible(Protocol[Result]):
    def run(self, settings: Settings) -> Result: ...

    def salvage(self, settings: Settings) -> Result: ...


def check_range(targets: Floats, name: str) -> None:
    if 0 < np.ptp(targets) < 1 / LARGEST:
        raise InputError(f"Target {quoted(name)} varies by less than {1 / LARGEST:g}; rescale it.")


class TargetFit:
    """One target's fit. Making it checks the data; all that takes time is in `run`."""

    def __init__(
        self,
        recipe: Recipe,
        layout: Layout,
        encoded: Floats,
        name: str,
        targets: Floats,
        known_noise: Floats | None,
    ) -> None:
        self._recipe, self._layout, self._name = recipe, layout, name
        self._present = present = ~np.isnan(targets)
        if not present.all():
            encoded, targets = encoded[present], targets[present]
        check_range(targets, name)
        if recipe.warp:
            check_ties(targets, name)
        # A user's kernel counts on its columns, so it gets no flags.
        self._features = features = learn_features(
            encoded, layout, flags=recipe.adapt, curves=recipe.heteroscedastic
        )
        self._noise_features = features.noise_features(encoded)

        def problem(rows: slice | NDArray[np.intp]) -> Problem:
            return Problem(
                features.inputs(encoded[rows]),
                targets[rows],
                categorical=features.categorical_inputs,
                noise_features=self._noise_features[rows],
                noise_form=features.noise_form,
                known_noise=None if known_noise is None else known_noise[present],
                seed=recipe.settings.seed,
                device=recipe.device,
            )

        self._problem = self._warped = problem(slice(None))
        self._floored = (
            0
            if known_noise is None
            else int(np.sum(known_noise[present] != self._problem.known_noise))
        )
        self._centred = self._problem.centred(None)
        limited = replace(self._centred[0], room=recipe.settings.room)
        check_feasible(recipe.method, limited, recipe.kernels[0])
        if recipe.warp and is_large(limited):  # evenly by rank, with the least and the greatest
            places = np.linspace(0, len(targets) - 1, min(len(targets), _WARP_ROWS)).astype(int)
            self._warped = problem(np.argsort(targets, kind="stable")[places])
        self._warps: WarpSearch | None = None
        self._fit: Fit | None = None

    def run(self, settings: Settings) -> TargetModel:
        recipe = self._recipe
        if recipe.warp:
            self._warps = WarpSearch(self._warped)
            own = replace(settings, budget=settings.budget.share(2))
            self._warps.run(recipe.kernels[0], own, adapt=recipe.adapt)
        self._started(settings).run()
        return self._result(settings)

    def salvage(self, settings: Settings) -> TargetModel:
        """After an interrupt: the best state so far."""
        self._started(settings).salvage()
        return self._result(settings)

    def _started(self, settings: Settings) -> Fit:
        if self._fit is None:
            recipe = self._recipe
            if self._warps is not None:
                if self._warped is not self._problem:
                    self._warps.best = with_unit_jacobian(self._warps.best, self._problem.targets)
                self._centred = self._problem.centred(self._warps.best)
            data, scales, _ = self._centred
            self._fit = Fit(
                data,
                scales,
                recipe.kernels,
                recipe.method,
                settings,
                adapt=recipe.adapt,
                flags=int(self._features.flagged.sum()),
            )
        return self._fit

    def _noise(self, best: Fitted) -> Noise:
        (data, scales, _), known = self._centred, self._problem.known_noise
        form, variance = data.noise_form, scales.known_noise or best.noise_variance
        noise = Noise(
            variance=variance,
            shape=best.noise_shape,
            form=form,
            known=known is not None,
            per_row=None,
        )
        per_row = np.full(len(self._present), np.nan)
        if any(form.curves):
            per_row[self._present] = noise.at(self._noise_features)
        elif known is not None and np.ptp(known):
            per_row[self._present] = known
        return noise if np.isnan(per_row).all() else replace(noise, per_row=per_row)

    def _result(self, settings: Settings) -> TargetModel:
        fit, (data, scales, mean) = self._started(settings), self._centred
        best, noise = fit.best(), self._noise(fit.best())
        model = Model(data, best.kernel, noise.variance, noise.shape)
        names = self._features.input_names(self._layout)
        return TargetModel(
            name=self._name,
            features=self._features,
            kernel=best.kernel,
            noise=noise,
            mean=mean,
            warp=None if self._warps is None else self._warps.best,
            posterior=best.conclusion.posterior,
            evidence=evidence.of_targets(best.conclusion.evidence, self._problem.targets),
            account=account_of(
                fit,
                model,
                scales,
                settings,
                names=names,
                flags=int(self._features.flagged.sum()),
                floored=self._floored,
            ),
        )


def fit_all(
    fits: Sequence[Interruptible[Result]], settings: Settings
) -> tuple[list[Result], KeyboardInterrupt | None]:
    """The targets share a time limit. After Ctrl-C, each that is left gets a quick model."""
    models, interrupt = [], None
    for number, fit in enumerate(fits):
        own = replace(settings, budget=settings.budget.share(len(fits) - number))
        if interrupt is None:
            try:
                models.append(fit.run(own))
                continue
            except KeyboardInterrupt as error:
                interrupt = error
                ranks.part()
                settings.budget.interrupt()
        models.append(fit.salvage(own))
    return models, interrupt
