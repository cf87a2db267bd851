"""Gaussian-process regression with scikit-learn's interface."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import estimator_html_repr

from occamgp import evidence, rows
from occamgp.auto import budget
from occamgp.auto.inference import METHODS
from occamgp.errors import InputError
from occamgp.estimators import inputs, options, progress
from occamgp.estimators.base import by_target, column_of
from occamgp.estimators.explaining import Explaining
from occamgp.estimators.predicting import Predicting
from occamgp.estimators.training import Recipe, TargetFit, fit_all
from occamgp.estimators.updating import updated
from occamgp.fitted.prediction import Predictor
from occamgp.kernels import Kernel
from occamgp.report import display
from occamgp.storage import regression
from occamgp.storage.model import Regression, Training
from occamgp.tables.arrays import as_noise, as_targets, in_order
from occamgp.tables.layout import Layout, missing_target_notices, target_notices
from occamgp.tables.table import Floats

_WORST_FIRST = (budget.INTERRUPTED, budget.TIME_LIMIT, budget.BOUNDED_EFFORT, budget.TOLERANCE)


class GPRegressor(Predicting, Explaining, MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A Gaussian process whose kernel, hyperparameters and inference follow from the evidence.

    With several targets each has a GP of its own: results gain a last axis, and the fitted
    attributes are lists or arrays.

    Args:
        kernel: "se", "matern12", "matern32" or "matern52", each with one lengthscale per input;
            "auto" to choose among them and look for seasons, a trend and sums; a text such as
            "se(t) * periodic(t) + linear"; or a `Kernel`, which is a starting point in the data's
            own units and is not changed.
        method: "auto", "exact", "sgpr", "cglb" or "neighbours".
        categorical: Names or positions of columns that are categories, whatever they hold.
        heteroscedastic: Whether to learn how the noise varies with the inputs.
        warp: Whether to learn a warp of a positive or skewed target.
        tolerance: The nats per row by which the proven lower bound may sit below the estimate.
        time_limit: Seconds after which the fit ends with the best state so far.
        device: "cpu", "cuda", or "auto": the CPU unless X is a tensor on a GPU.
        random_state: Seeds the order of the rows, the starts and the estimate.
        verbose: Whether to show progress on standard error; "auto" does so on a terminal.

    Attributes:
        evidence_, evidences_: The `Evidence` for y in its own units, and a list of each target's.
        kernel_, noise_variance_, mean_: The fitted prior, in the data's own units.
        warp_: The learned warp, whose output those three then describe; or None.
        stop_reason_: "tolerance", "effort", "time_limit" or "interrupted".
    """

    # Known noise is wanted whenever it is offered, so routing needs no set_fit_request.
    __metadata_request__fit = {"noise_variance": True}  # noqa: RUF012

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        method: str = "auto",
        categorical: str | int | Iterable[str | int] | None = None,
        heteroscedastic: bool = False,
        warp: bool = False,
        tolerance: float = 0.05,
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.method = method
        self.categorical = categorical
        self.heteroscedastic = heteroscedastic
        self.warp = warp
        self.tolerance = tolerance
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, *, noise_variance: ArrayLike | None = None) -> Self:
        """Fit to inputs X (N, D) and targets y (N,) or (N, T): arrays, tensors, pandas or Polars.

        A known `noise_variance`, one or one per row in y's units squared, is not learned. Ctrl-C
        leaves the estimator fitted with the best state so far, and is then raised again.
        """
        device = options.device_for(self.device, X)
        layout, encoded, notices = inputs.learn(X, self.categorical)
        targets, names = as_targets(y, len(encoded))
        noise = in_order(noise_variance, names)
        known = None if noise is None else as_noise(noise, ~np.isnan(targets))
        notices += target_notices(targets, names)

        def warn() -> None:
            for notice in dict.fromkeys(notices):
                warnings.warn(notice, stacklevel=4)

        return self._fit(layout, encoded, targets, names, device, known, (), warn)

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
    ) -> Self:
        """`on_accepted` is called once nothing can be refused any more."""
        if known is not None and (self.warp or self.heteroscedastic):
            raise InputError(
                "A known noise variance goes with neither a warp, which changes its units, nor "
                "heteroscedastic, which learns it; choose one."
            )
        shown = progress.Display(self.verbose)
        with rows.team():
            kernels, adapt = options.candidate_kernels(self.kernel, layout)
            recipe = Recipe(
                kernels=kernels,
                adapt=adapt,
                method=options.one_of("method", self.method, METHODS),
                warp=options.switch("warp", self.warp),
                heteroscedastic=options.switch("heteroscedastic", self.heteroscedastic),
                device=device,
                settings=options.settings_from(
                    self.tolerance, self.time_limit, self.random_state, shown.show
                ),
            )
            fits = [
                TargetFit(recipe, layout, encoded, name, targets[:, i], column_of(known, i))
                for i, name in enumerate(names)
            ]
            on_accepted()
            with shown:
                models, interrupt = fit_all(fits, recipe.settings)
        self._adopt(
            Regression(
                layout=layout,
                targets=models,
                rows=len(encoded),
                noise_columns=list(noise_columns),
                training=Training(encoded.copy(), targets.copy()),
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
        shown, refit = progress.Display(self.verbose), options.switch("refit", refit)
        method = options.one_of("method", self.method, METHODS)
        settings = options.settings_from(
            self.tolerance, self.time_limit, self.random_state, shown.show
        )
        for notice in missing_target_notices(targets, names):
            warnings.warn(notice, stacklevel=2)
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
        self._model, targets = model, model.targets
        self._predictors = [Predictor(target) for target in targets]
        self.evidences_ = [target.evidence for target in targets]
        self.evidence_ = evidence.total(self.evidences_)
        kernels = [copy.deepcopy(target.kernel).cpu() for target in targets]  # the user's to change
        noises = [
            t.noise.variance if t.noise.per_row is None else t.noise.per_row.copy() for t in targets
        ]
        several = len(targets) > 1
        self.kernel_: Any = kernels if several else kernels[0]
        self.warp_: Any = [target.warp for target in targets] if several else targets[0].warp
        self.noise_variance_ = by_target(np.broadcast_arrays(*noises) if several else noises)
        self.mean_ = by_target([target.mean for target in targets])
        self.stop_reason_ = min((t.account.stop_reason for t in targets), key=_WORST_FIRST.index)
        self.n_features_in_ = len(model.layout.columns)
        self.__dict__.pop("feature_names_in_", None)
        if model.layout.named:
            self.feature_names_in_ = np.array(model.layout.names, dtype=object)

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

    def _repr_html_(self) -> str:
        if "_model" in self.__dict__:
            return display.card(self._model)
        return str(estimator_html_repr(self))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds the training rows."""
        model = self._fitted()
        arguments = {name: _storable(value) for name, value in self.get_params(deep=False).items()}
        regression.save(Path(path), model, arguments)


def _storable(option: Any) -> Any:
    if isinstance(option, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(option, torch.device):
        return str(option)
    if isinstance(option, np.generic | np.ndarray | torch.Tensor):
        return option.tolist()
    several = isinstance(option, Iterable) and not isinstance(option, str | Kernel)
    return [_storable(each) for each in option] if several else option


def load(path: str | os.PathLike[str], *, kernel: Kernel | None = None) -> GPRegressor:
    """Open a file written by `save`, on the CPU. No code in the file is run.

    For a model with a kernel class of your own, pass the `kernel` that you gave to the estimator.
    """
    model, arguments = regression.load(Path(path), kernel)
    estimator = GPRegressor(**arguments)
    estimator._adopt(model)
    return estimator
