"""Gaussian-process regression with scikit-learn's interface."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from occamgp import checks, evidence, ranks, rows
from occamgp.auto import progress
from occamgp.auto.inference import METHODS, VARIATIONAL
from occamgp.auto.methods import Settings
from occamgp.auto.variational.bounds import INVERSE_FREE
from occamgp.errors import InputError, warn
from occamgp.estimators import inputs, options, streaming
from occamgp.estimators.base import by_target, column_of
from occamgp.estimators.explaining import Explaining
from occamgp.estimators.latent import LatentTargetFit
from occamgp.estimators.predicting import Predicting
from occamgp.estimators.running import Running
from occamgp.estimators.training import Recipe, TargetFit, fit_all
from occamgp.estimators.updating import updated
from occamgp.fitted.prediction import Predictor
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.named import BY_NAME, GAUSSIAN, name_of
from occamgp.likelihoods.student import StudentT
from occamgp.machine import Memory, columns_held
from occamgp.storage.model import Regression, Training
from occamgp.tables.arrays import as_noise, as_targets, in_order
from occamgp.tables.layout import Layout, missing_target_notices, target_notices
from occamgp.tables.lazy import Lazy, Source
from occamgp.tables.table import Floats

_LIKELIHOODS = (GAUSSIAN, StudentT._name, Poisson._name)


class GPRegressor(Predicting, Explaining, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A Gaussian process whose kernel, hyperparameters and inference follow from the evidence.

    With several targets each has a GP of its own: results gain a last axis, and the fitted
    attributes are lists or arrays.

    Args:
        kernel: "se", "matern12", "matern32" or "matern52", each with one lengthscale per input;
            "auto" to choose among them and look for seasons, a trend and sums; a text such as
            "se(t) * periodic(t) + linear"; or a `Kernel`, which is a starting point in the data's
            own units and is not changed.
        likelihood: "gaussian"; "student_t" for outliers, "poisson" for counts, or a `Likelihood`.
        method: "auto", "svgp" or "inverse_free"; for Gaussian noise also "exact", "sgpr", "cglb"
            or "neighbours".
        categorical: Names or positions of columns that are categories, whatever they hold.
        heteroscedastic: Whether to learn how the noise varies with the inputs.
        warp: Whether to learn a warp of a positive or skewed target.
        tolerance: The nats per row by which the proven lower bound may sit below the estimate.
        time_limit: Seconds after which the fit ends with the best state so far.
        memory_limit: The most that the fit's process may hold, in bytes or as "4GB".
        device: "cpu", "cuda", or "auto": the CPU unless X is a tensor on a GPU.
        random_state: Seeds the order of the rows, the starts and the estimate.
        verbose: Whether to show progress on standard error; "auto" does so on a terminal.

    Attributes:
        evidence_, evidences_: The `Evidence` for y in its own units, and a list of each target's.
        kernel_, noise_variance_, mean_: The fitted prior, in the data's own units.
        likelihood_: The fitted likelihood; None for Gaussian noise.
        warp_: The learned warp, whose output those three then describe; or None.
        stop_reason_: "tolerance", "effort", "time_limit" or "interrupted".
    """

    # Known noise is wanted whenever it is offered, so routing needs no set_fit_request.
    __metadata_request__fit = {"noise_variance": True}  # noqa: RUF012

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        likelihood: str | Likelihood = GAUSSIAN,
        method: str = "auto",
        categorical: str | int | Iterable[str | int] | None = None,
        heteroscedastic: bool = False,
        warp: bool = False,
        tolerance: float = 0.05,
        time_limit: float | None = None,
        memory_limit: float | str | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.likelihood = likelihood
        self.method = method
        self.categorical = categorical
        self.heteroscedastic = heteroscedastic
        self.warp = warp
        self.tolerance = tolerance
        self.time_limit = time_limit
        self.memory_limit = memory_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        noise_variance: ArrayLike | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit to inputs X (N, D) and targets y (N,) or (N, T): arrays, tensors, pandas or Polars.

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again. A
        memory-mapped array or a lazy frame is streamed if memory cannot hold it.

        Args:
            noise_variance: A known one, or one per row, in y's units squared. It is not learned.
            checkpoint: A file that records the work, and from which the same call resumes.
            distributed: Whether to share the work among the ranks of torch.distributed. Each must
                make this same call, and each gets the model.
        """
        device, running = options.device_for(self.device, X), Running(checkpoint, distributed)
        memory = Memory.of(self.memory_limit)
        if Lazy.serves(X) and not (
            lazy := streaming.LazyRows(X, y, heteroscedastic=bool(self.heteroscedastic))
        ).fits_in(memory):
            self._check_streamed(noise_variance is not None)
            X, targets, names = lazy.sample(memory, checks.seed_from(self.random_state))
            layout, encoded, notices = inputs.learn(X, self.categorical)
            source: Source | None = lazy.source(layout)
        else:
            layout, encoded, notices = inputs.learn(X, self.categorical)
            (targets, names), source = as_targets(y, len(encoded)), None
        noise = in_order(noise_variance, names)
        known = None if noise is None else as_noise(noise, ~np.isnan(targets))
        notices += target_notices(targets, names, sampled=source is not None)
        notify = partial(warn, *notices)
        return self._fit(
            layout, encoded, targets, names, device, known, (), notify, running, source
        )

    def _likelihood(self) -> Likelihood | None:
        if isinstance(self.likelihood, Likelihood):
            return options.own_likelihood(self.likelihood)
        name = options.likelihood_name(self.likelihood, _LIKELIHOODS)
        return None if name == GAUSSIAN else BY_NAME[name]()

    def _check_options(
        self, likelihood: Likelihood | None, known: Floats | None, running: Running
    ) -> None:
        if known is not None and (self.warp or self.heteroscedastic):
            raise InputError(
                "A known noise variance goes with neither a warp, which changes its units, nor "
                "heteroscedastic, which learns it; choose one."
            )
        method = checks.one_of("method", self.method, METHODS)
        of_scale = [
            (self.memory_limit is not None, "A memory limit"),
            (running.checkpoint is not None, "A checkpoint"),
            (running.distributed, "Sharing a fit among ranks"),
        ]
        for what in (what for given, what in of_scale if given and method == INVERSE_FREE):
            raise InputError(f"{what} does not go with method {method!r}; use 'svgp'.")
        if running.checkpoint is not None and self.random_state is None:
            raise InputError(
                "A checkpoint repeats the fit's choices; give a whole number as random_state."
            )
        if likelihood is None:
            return
        for given, what in (
            *of_scale,
            (self.warp, "A warp"),
            (self.heteroscedastic, "Noise that varies (heteroscedastic)"),
            (known is not None, "A known noise variance"),
            (method not in ("auto", *VARIATIONAL), f"Method {method!r}"),
        ):
            if given:
                raise InputError(
                    f"{what} needs Gaussian noise, not the likelihood {name_of(likelihood)!r}; "
                    "leave out one of the two."
                )

    def _check_streamed(self, known_noise: bool) -> None:
        method = checks.one_of("method", self.method, METHODS)
        for given, what in (
            (method not in streaming.METHODS, f"method {method!r}"),
            (self._likelihood() is not None, "that likelihood"),
            (self.warp, "a warp"),
            (known_noise, "a known noise variance"),
        ):
            if given:
                raise InputError(
                    f"This table is too large for memory, and {what} needs all of it there; fit "
                    "fewer rows, or stream it with method 'svgp' or 'sgpr' and learned noise."
                )

    def _settings(
        self, shown: progress.Display, count: int, like: Floats, targets: int
    ) -> Settings:
        """For `count` rows `like` these."""
        gappy = int(np.isnan(like).any(axis=0).sum())
        shape = (
            count,
            columns_held(like.shape[1], gappy, curves=bool(self.heteroscedastic)),
            targets,
        )
        found = options.settings_from(
            self.tolerance, self.time_limit, self.random_state, shown.show
        )
        return replace(found, room=Memory.of(self.memory_limit).room_beside(*shape))

    def _fit(
        self,
        layout: Layout,
        encoded: Floats,
        targets: Floats,
        names: list[str],
        device: torch.device,
        known: Floats | None,
        noise_columns: Sequence[str],
        on_accepted: Callable[[], None],
        running: Running,
        source: Source | None,
    ) -> Self:
        """With a `source`, the rows are a sample. `on_accepted` is called once all is checked."""
        self._check_options(likelihood := self._likelihood(), known, running)
        device = ranks.own_device(device) if running.distributed else device
        with rows.team(), running.joined(device) as speaks:
            shown = progress.Display(self.verbose if speaks else False)
            kernels, adapt = options.candidate_kernels(self.kernel, layout)
            recipe = Recipe(
                kernels=kernels,
                adapt=adapt,
                likelihood=likelihood,
                method=checks.one_of("method", self.method, METHODS),
                warp=checks.switch("warp", self.warp),
                heteroscedastic=checks.switch("heteroscedastic", self.heteroscedastic),
                device=device,
                settings=(settings := self._settings(shown, len(encoded), encoded, len(names))),
            )
            given = [encoded, targets, known, layout, source and source.rows]
            identity = running.agree_on(lambda: [*recipe.identity(), *given])
            fits: list[TargetFit | LatentTargetFit]
            if source is not None:
                with shown:
                    census = streaming.Census.of(source, targets, settings.budget)
                identity = running.agree_on(lambda: [identity, census.checksums])
                fits = [
                    streaming.StreamedFit(recipe, layout, encoded, name, targets, i, source, census)
                    for i, name in enumerate(names)
                ]
            else:
                fits = [
                    TargetFit(recipe, layout, encoded, name, targets[:, i], column_of(known, i))
                    if likelihood is None
                    else LatentTargetFit(recipe, layout, encoded, name, targets[:, i])
                    for i, name in enumerate(names)
                ]
            with running.recorded(identity, settings.budget):
                if speaks:
                    on_accepted()
                with shown:
                    models, interrupt = fit_all(fits, settings)
        self._adopt(
            Regression(
                layout=layout,
                targets=models,
                rows=len(encoded) if source is None else source.rows,
                noise_columns=list(noise_columns),
                training=Training(encoded.copy(), targets.copy()) if source is None else None,
            )
        )
        if interrupt is not None:
            raise interrupt
        return self

    def update(
        self, X: Any, y: Any, *, noise_variance: ArrayLike | None = None, refit: bool = False
    ) -> Self:
        """Add rows, keeping the hyperparameters or, with `refit`, training on from them.

        After an error or Ctrl-C the estimator is as it was.
        """
        model = self._fitted()
        encoded, names = inputs.encode(model.layout, X), [target.name for target in model.targets]
        targets = self._targets_like([y] if isinstance(y, Real) else y, len(encoded))
        noise = in_order(noise_variance, names)
        known = None if noise is None else as_noise(noise, ~np.isnan(targets))
        shown, refit = progress.Display(self.verbose), checks.switch("refit", refit)
        method = checks.one_of("method", self.method, METHODS)
        settings = self._settings(shown, model.rows + len(encoded), encoded, len(names))
        self._check_options(model.targets[0].likelihood, known, Running())
        warn(*missing_target_notices(targets, names))
        with rows.team(), shown:
            model = updated(model, Training(encoded, targets), known, method, settings, refit=refit)
        self._adopt(model)
        return self

    def _targets_like(self, y: Any, count: int) -> Floats:
        """(count, T) in the order of the model's own."""
        names = [target.name for target in self._model.targets]
        targets = as_targets(in_order(y, names), count)[0]
        if targets.shape[1] != len(names):
            raise InputError(f"y has {targets.shape[1]} targets but the model has {len(names)}.")
        return targets

    def _adopt(self, model: Regression) -> None:
        self._hold(model)
        targets = model.targets
        self._predictors = [Predictor(target) for target in targets]
        self.evidences_ = [target.evidence for target in targets]
        self.evidence_ = evidence.total(self.evidences_)
        kernels = [copy.deepcopy(target.kernel).cpu() for target in targets]  # the user's to change
        noises = [
            t.noise_variance if t.noise.per_row is None else t.noise.per_row.copy() for t in targets
        ]
        likelihoods = [copy.deepcopy(target.likelihood) for target in targets]
        several = len(targets) > 1
        self.kernel_: Any = kernels if several else kernels[0]
        self.likelihood_: Any = likelihoods if several else likelihoods[0]
        self.warp_: Any = [target.warp for target in targets] if several else targets[0].warp
        self.noise_variance_ = by_target(np.broadcast_arrays(*noises) if several else noises)
        self.mean_ = by_target([target.mean for target in targets])

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """R^2 over the rows that have a target, averaged over the targets."""
        mean = self.predict(X)
        truth, mean = self._targets_like(y, len(mean)), mean.reshape(len(mean), -1)
        weights = np.ones(len(mean)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(truth[present, i], mean[present, i], sample_weight=weights[present])
            for i, present in enumerate(~np.isnan(truth.T))
        ]
        return float(np.mean(scores))
