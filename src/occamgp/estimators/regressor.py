"""Gaussian-process regression with scikit-learn's interface."""

import copy
import os
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin

from occamgp import checks
from occamgp.conditions import CENSORED, EXPOSURE, TRIALS, WEIGHT, Conditions
from occamgp.errors import InputError, warn
from occamgp.estimators import options, streaming
from occamgp.estimators.base import by_target
from occamgp.estimators.counting import CountFit, compares_counts
from occamgp.estimators.experiments import Experimenting
from occamgp.estimators.explaining import Explaining
from occamgp.estimators.forecasting import Forecasting
from occamgp.estimators.functions import OfFunctions
from occamgp.estimators.observing import suited
from occamgp.estimators.relating import related_if_better
from occamgp.estimators.running import prepared, run_of
from occamgp.estimators.training import TargetFit
from occamgp.estimators.updating import is_no_count, is_outside_warp, updated
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.model import KeptRows, one_or_all
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import training_of
from occamgp.inference.methods import AUTO, METHODS
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood, named
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.likelihoods.named import name_of
from occamgp.model.gp import GP
from occamgp.model.means import Mean, mean_from
from occamgp.runtime import progress, threads
from occamgp.runtime.machine import Memory
from occamgp.runtime.run import Run, fit_all
from occamgp.selection.proposals import SearchSpace
from occamgp.tables import inputs
from occamgp.tables.arrays import as_inputs, as_noise, as_targets, in_order
from occamgp.tables.layout import missing_target_notices, target_notices
from occamgp.tables.lazy import Lazy
from occamgp.tables.learning import Purpose
from occamgp.tables.table import Floats
from occamgp.tables.times import time_hints
from occamgp.tables.training import TrainingTable


class GPRegressor(MultiOutputMixin, OfFunctions, Explaining, Experimenting, Forecasting):
    """A Gaussian process whose kernel, hyperparameters and inference follow from the evidence.

    Results are float64 NumPy arrays. A frame's columns are matched by name, and others are ignored.
    With several targets, results gain a last axis, and the fitted attributes are lists or arrays.
    The evidence says whether each has a GP of its own, or all share some latent functions.

    Args:
        kernel: "se", "matern12", "matern32" or "matern52", each with one lengthscale per input;
            "auto" to choose among them, a sum with tree-like and additive parts, and seasons and
            trends; a text such as "se(t) * periodic(t) + linear"; or a `Kernel`, which is a
            starting point in the data's own units and is not changed.
        mean: "constant", "zero", "linear" for a plane whose coefficients are integrated out, a
            function from an array (n, D) to (n,), or a torch module, whose copy is trained first.
        likelihood: "auto" for Gaussian noise with any outliers set apart, or one for counts if they
            fit it better; "gaussian", "student_t", "poisson", "negative_binomial", "binomial", or a
            `Likelihood`.
        method: "auto", "neighbours", "svgp" or "inverse_free"; for Gaussian noise also "exact",
            "sgpr", "cglb" or, for kernels along one input, "state_space".
        categorical: Names or positions of columns that are categories, whatever they hold.
        heteroscedastic: Whether the noise varies with the inputs; "auto" asks the evidence.
        warp: Whether to warp a positive or skewed target; "auto" asks the evidence. Naming a
            kernel, a method or the noise, or `average=False`, turns these three "auto"s off.
        average: Whether the hyperparameters have priors, and predictions average over them and
            over kernels. Without, the fit is the plain maximum of the evidence.
        tolerance: The nats per row by which the proven lower bound may sit below the estimate; for
            "svgp" and "inverse_free", those that more inducing points may still offer.
        time_limit: Seconds after which the fit ends with the best state so far.
        memory_limit: The most that the fit's process may hold, in bytes or as "4GB".
        device: "cpu", "cuda" (untested), or "auto": the CPU unless X is a tensor on a GPU.
        random_state: Seeds the order of the rows, the starts and the estimate. It is a whole
            number, a NumPy generator, or None for a fresh seed.
        verbose: Whether to show progress on standard error; "auto" does so on a terminal.

    Attributes:
        evidence_, evidences_: The `Evidence` for y in its own units, and a list of each target's.
        integrated_evidence_: That with the hyperparameters integrated out, which `compare` uses.
            It is an estimate with no bounds, and None if they have no priors.
        kernel_, mean_: The most probable prior, in the data's own units. The mean is the constant,
            or your own function as it was fitted.
        noise_variance_: That of a row with no missing input, or its average if the fit let it vary.
            With known noise per row or `heteroscedastic=True`, there is one for each training row.
            It is NaN for a likelihood other than Gaussian or Student-t.
        likelihood_: The fitted likelihood; None for Gaussian noise. The Student-t has a `scale` and
            `degrees_of_freedom`, and the negative binomial a `dispersion`.
        warp_: The learned warp, or None. Call it on targets; `warp_.inverse(z)` undoes it. The
            kernel, the mean and the noise then describe its output.
        stop_reason_: "tolerance", "effort", "time_limit" or "interrupted".
        n_features_in_, feature_names_in_: As in scikit-learn.
    """

    # These are wanted whenever they are offered, so routing needs no set_fit_request.
    __metadata_request__fit = dict.fromkeys(["noise_variance", EXPOSURE, TRIALS, CENSORED], True)

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        mean: str | Callable[[Any], Any] = "constant",
        likelihood: str | Likelihood = "auto",
        method: str = "auto",
        categorical: str | int | Iterable[str | int] | None = None,
        heteroscedastic: bool | str = "auto",
        warp: bool | str = "auto",
        average: bool = True,
        tolerance: float = 0.05,
        time_limit: float | None = None,
        memory_limit: float | str | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.mean = mean
        self.likelihood = likelihood
        self.method = method
        self.categorical = categorical
        self.heteroscedastic = heteroscedastic
        self.warp = warp
        self.average = average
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
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        censored: ArrayLike | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit to inputs X (N, D) and targets y (N,) or (N, T): arrays, tensors, pandas or Polars.

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again. A
        memory-mapped array or a lazy frame is streamed if memory cannot hold it.

        Args:
            noise_variance: A known one, or one per row, in y's units squared. It is not learned.
                With several targets it may also be (N, T) or (1, T).
            exposure, trials: (N,) what each count is out of: a time or a size, or so many trials.
            sample_weight: (N,) how much each row counts.
            censored: (N,) 1 where the truth is above the target, -1 where below, and else 0.
            checkpoint: A file that records the work, and from which the same call resumes.
            distributed: Whether to share the work among the ranks of torch.distributed. Each must
                make this same call, and each gets the model. Like `checkpoint` and `memory_limit`,
                it does not go with the method "inverse_free".
        """
        device, shown = options.device_for(self.device, X), progress.Display(self.verbose)
        given = {EXPOSURE: exposure, TRIALS: trials, WEIGHT: sample_weight, CENSORED: censored}
        table = X if isinstance(X, TrainingTable) else self._table(X, y, noise_variance, given)
        size = len(table.encoded), table.encoded, len(table.names)
        run = run_of(
            self,
            shown,
            device,
            *size,
            curves=self._varies,
            checkpoint=checkpoint,
            distributed=distributed,
        )
        space = self._space(table)
        with prepared(
            table, space, run, shown, partial(self._fits, table, space, run, shown)
        ) as fits:
            targets, interrupt = fit_all(fits, run)
            if interrupt is None:
                targets, interrupt = related_if_better(table, targets, space, run)
        source = table.source
        model = GPModel(
            layout=table.layout,
            targets=targets,
            rows=len(table.encoded) if source is None else source.rows,
            noise_columns=table.noise_columns,
            condition_columns=table.condition_columns,
            training=None
            if source
            else KeptRows(table.encoded.copy(), table.targets.copy(), table.conditions),
        )
        return self._finish(model, interrupt)

    def _table(
        self, X: Any, y: Any, noise_variance: ArrayLike | None, columns: dict[str, Any]
    ) -> TrainingTable:
        """All the rows; or, of a table on disk that memory cannot hold, a sample and a source."""
        memory, lazy = Memory.of(self.memory_limit, self.policy), None
        if Lazy.serves(X):
            lazy = streaming.LazyRows(X, y, self.policy, heteroscedastic=self._varies)
            lazy = None if lazy.fits_in(memory) else lazy
        if lazy is None:
            targets, names = as_targets(y, len(given := as_inputs(X)))
            targets = inputs.without_totals(given, targets)
        else:
            self._check_streamed(
                by_row=any(each is not None for each in (noise_variance, *columns.values()))
            )
            sample, targets, names = lazy.sample(memory, checks.seed_from(self.random_state))
            given = as_inputs(sample)
        purpose = Purpose(targets=targets, kernel=self.kernel)
        layout, encoded, notices = inputs.learn(given, self.categorical, purpose)
        noise = in_order(noise_variance, names)
        notices += target_notices(targets, names, sampled=lazy is not None)
        conditions = Conditions.of(~np.isnan(targets).all(axis=1), **columns)
        targets = conditions.counted(targets)
        return TrainingTable(
            conditions=conditions,
            layout=layout,
            encoded=encoded,
            targets=targets,
            names=names,
            known_noise=None if noise is None else as_noise(noise, ~np.isnan(targets)),
            source=None if lazy is None else lazy.source(layout, targets),
            notices=notices,
        )

    def _likelihood(self) -> Likelihood:
        names = [AUTO, *named.names(for_classes=False)]
        return options.likelihood_from(self.likelihood, names) or Gaussian()

    @property
    def _chooses(self) -> bool:
        """Whether the likelihood is left to the fit."""
        return isinstance(self.likelihood, str) and self.likelihood == AUTO

    @property
    def _warps(self) -> bool:
        """Whether a warp is demanded."""
        return bool(options.switch_or_auto("warp", self.warp))

    @property
    def _varies(self) -> bool:
        return bool(options.switch_or_auto("heteroscedastic", self.heteroscedastic))

    def _space(self, table: TrainingTable) -> SearchSpace:
        """The options, checked."""
        if table.source is not None:
            self._check_streamed(by_row=table.known_noise is not None or bool(table.conditions))
        warps = self.warp is not False and self.mean in ("constant", "linear")
        likelihood = suited(self._likelihood(), table.conditions, auto=self._chooses, warps=warps)
        self._check_options(likelihood, table.known_noise, table.conditions)
        mean = mean_from(self.mean, len(table.layout.columns))
        if self._warps and not mean.has_constant:
            raise InputError(
                "A warp changes the target's units, and this mean is in the old ones; use the mean "
                "'constant' or 'linear', or no warp."
            )
        kernels, adapt = options.candidate_kernels(self.kernel, table.layout)
        method, average = options.method_from(self.method), checks.switch("average", self.average)
        # Whoever names a kernel, a method or the noise gets that model, and no further choices.
        named_any = len(kernels) == 1 or method != AUTO or table.known_noise is not None
        free = average and likelihood.is_conjugate and table.source is None and not named_any
        warp, varies = (
            options.switch_or_auto(name, getattr(self, name))
            for name in ("warp", "heteroscedastic")
        )
        return SearchSpace(
            kernels=kernels,
            adapt=adapt,
            mean=mean,
            likelihood=likelihood,
            method=method,
            average=average,
            warp=warp if free and mean.has_constant else bool(warp) and likelihood.is_conjugate,
            heteroscedastic=varies if free and not table.conditions else bool(varies),
            outliers=free and self._chooses and not table.conditions,
            times=time_hints(table.layout),
        )

    def _fits(
        self, table: TrainingTable, space: SearchSpace, run: Run, shown: progress.Display
    ) -> tuple[list[TargetFit], object]:
        """Each target's, and the checksums of any rows that are streamed."""
        indices = range(len(table.names))
        if table.source is None:
            kinds = (
                CountFit if self._chooses and compares_counts(table, i, space, run) else TargetFit
                for i in indices
            )
            return [kind(table, i, space, run) for i, kind in enumerate(kinds)], None
        with shown:
            census = streaming.Census.of(table.source, table.targets, run.budget)
        return [
            streaming.StreamedFit(table, i, space, run, census) for i in indices
        ], census.checksums

    def _check_options(
        self, likelihood: Likelihood, known: Floats | None, conditions: Conditions
    ) -> None:
        if known is not None and WEIGHT in conditions.columns:
            raise InputError(
                "A known noise variance already weighs each row; leave out the weights."
            )
        if known is not None and (self._warps or self._varies):
            raise InputError(
                "A known noise variance goes with neither a warp, which changes its units, nor "
                "heteroscedastic, which learns it; choose one."
            )
        method = options.method_from(self.method)
        if likelihood.is_conjugate:
            return
        for given, what in (
            (self._warps and not likelihood.is_normal_once_warped, "A warp"),
            (self._varies, "Noise that varies (heteroscedastic)"),
            (known is not None, "A known noise variance"),
            (
                method != AUTO and not METHODS[method].supports(GP(Mean(), Kernel(), likelihood)),
                f"Method {method!r}",
            ),
        ):
            if given:
                raise InputError(
                    f"{what} needs Gaussian noise, not the likelihood {name_of(likelihood)!r}; "
                    "leave out one of the two."
                )

    def _check_streamed(self, *, by_row: bool) -> None:
        method = options.method_from(self.method)
        for given, what in (
            (method not in streaming.STREAMED, f"method {method!r}"),
            (not self._likelihood().is_conjugate, "that likelihood"),
            (self._warps, "a warp"),
            (by_row, "a known noise variance, a weight or the like"),
        ):
            if given:
                raise InputError(
                    f"This table is too large for memory, and {what} needs all of it there; fit "
                    "fewer rows, or stream it with method 'svgp' or 'sgpr' and learned noise."
                )

    def update(
        self,
        X: Any,
        y: Any,
        *,
        noise_variance: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        censored: ArrayLike | None = None,
        refit: bool = False,
    ) -> Self:
        """Add rows, keeping the hyperparameters or, with `refit`, training on from them.

        The other arguments are those of `fit`; `noise_variance` is needed if each training row had
        its own. After an error or Ctrl-C the estimator is as it was.
        """
        model = self.model_
        encoded, names = self._encoded(X), model.target_names
        targets = self._targets_like([y] if isinstance(y, Real) else y, len(encoded))
        noise = in_order(noise_variance, names)
        known = None if noise is None else as_noise(noise, ~np.isnan(targets))
        shown, refit = progress.Display(self.verbose), checks.switch("refit", refit)
        method = options.method_from(self.method)
        device = model.targets[0].posterior.centre.device
        run = run_of(
            self, shown, device, model.rows + len(encoded), encoded, len(names), curves=self._varies
        )
        given = {EXPOSURE: exposure, TRIALS: trials, WEIGHT: sample_weight, CENSORED: censored}
        conditions = Conditions.of(~np.isnan(targets).all(axis=1), **given)
        self._check_options(model.targets[0].gp.likelihood, known, conditions)
        warn(*missing_target_notices(targets, names))
        new = KeptRows(encoded, conditions.counted(targets), conditions)
        outside = any(map(is_outside_warp, model.targets, targets.T)) and not self._warps
        if model.is_related and known is None:
            return self._fitted_again(new)
        if outside or (
            self._chooses and not conditions and any(map(is_no_count, model.targets, targets.T))
        ):
            return self._fitted_again(new)  # the fit made that choice, so it chooses again
        with threads.team(), shown:
            self.model_ = updated(model, new, known, method, run, refit=refit)
        return self

    def _fitted_again(self, new: KeptRows) -> Self:
        model, kept = self.model_, training_of(self.model_).followed_by(new)
        table = TrainingTable(
            layout=model.layout,
            encoded=kept.encoded,
            targets=kept.targets,
            names=model.target_names,
            conditions=kept.conditions,
        )
        self.model_ = copy.copy(self).fit(table, None).model_
        return self

    def _noise_of(self, target: TargetModel) -> float | Floats:
        """Its shape follows from the call, and not from what the fit has chosen."""
        if (each := target.row_noises) is None:
            return target.noise_variance
        return each.copy() if self._varies or target.gp.noise.known else float(np.nanmean(each))

    def _set_attributes(self, model: GPModel) -> None:
        """Copies, as they are the user's to change."""
        targets, self.evidences_ = model.targets, model.evidences
        self.kernel_ = one_or_all([copy.deepcopy(each.gp.kernel).cpu() for each in targets])
        self.likelihood_ = one_or_all(
            [None if each.is_gaussian else copy.deepcopy(each.gp.likelihood) for each in targets]
        )
        self.warp_ = one_or_all([each.warp for each in targets])
        noises = list(map(self._noise_of, targets))
        self.noise_variance_ = by_target(np.broadcast_arrays(*noises) if noises[1:] else noises)
        means = [each.gp.mean.fitted_value for each in targets]
        self.mean_ = one_or_all(means) if callable(means[0]) else by_target(means)
