"""Gaussian-process regression with scikit-learn's interface."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from occamgp import evidence, rows
from occamgp.auto import budget
from occamgp.auto.inference import METHODS
from occamgp.errors import InputError
from occamgp.estimators import inputs, options, progress
from occamgp.estimators.prediction import (
    TAIL_DRIVEN,
    Predictive,
    Spread,
    predictive,
    typical_known_noise,
)
from occamgp.estimators.summary import summarise
from occamgp.estimators.training import Recipe, TargetFit, fit_all
from occamgp.kernels import Kernel
from occamgp.storage import regression
from occamgp.storage.model import Regression
from occamgp.tables.arrays import as_noise, as_targets, in_order
from occamgp.tables.layout import Layout, target_notices
from occamgp.tables.table import Floats, counted

_MOST_JOINT_ROWS = 20_000
_WORST_FIRST = (budget.INTERRUPTED, budget.TIME_LIMIT, budget.BOUNDED_EFFORT, budget.TOLERANCE)


class GPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A Gaussian process whose kernel, hyperparameters and inference follow from the evidence.

    With several targets each has a GP of its own: results gain a last axis, and the fitted
    attributes are lists or arrays.

    Args:
        kernel: "auto" to choose among "se", "matern12", "matern32" and "matern52", each with one
            lengthscale per input; one of those; a text such as "se(t) * periodic(t) + linear"; or a
            `Kernel`, which is a starting point in the data's own units and is not changed.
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
        display = progress.Display(self.verbose)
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
                    self.tolerance, self.time_limit, self.random_state, display.show
                ),
            )
            fits = [
                TargetFit(recipe, layout, encoded, name, targets[:, i], _column(known, i))
                for i, name in enumerate(names)
            ]
            on_accepted()
            with display:
                models, interrupt = fit_all(fits, recipe.settings)
        self._adopt(
            Regression(
                layout=layout, targets=models, rows=len(encoded), noise_columns=list(noise_columns)
            )
        )
        if interrupt is not None:
            raise interrupt
        return self

    def _adopt(self, model: Regression) -> None:
        self._model, targets = model, model.targets
        self.evidences_ = [target.evidence for target in targets]
        self.evidence_ = evidence.total(self.evidences_)
        kernels = [copy.deepcopy(target.kernel).cpu() for target in targets]  # the user's to change
        noises = [
            t.noise.variance if t.noise.per_row is None else t.noise.per_row.copy() for t in targets
        ]
        several = len(targets) > 1
        self.kernel_: Any = kernels if several else kernels[0]
        self.warp_: Any = [target.warp for target in targets] if several else targets[0].warp
        self.noise_variance_ = _by_target(np.broadcast_arrays(*noises) if several else noises)
        self.mean_ = _by_target([target.mean for target in targets])
        self.stop_reason_ = min((t.account.stop_reason for t in targets), key=_WORST_FIRST.index)
        self.n_features_in_ = len(model.layout.columns)
        self.__dict__.pop("feature_names_in_", None)
        if model.layout.named:
            self.feature_names_in_ = np.array(model.layout.names, dtype=object)

    def _predictives(
        self, X: Any, spread: Spread, latent: bool, noise_variance: ArrayLike | None
    ) -> Iterator[Predictive]:
        check_is_fitted(self)
        encoded, targets = inputs.encode(self._model.layout, X), self._model.targets
        if spread == "covariance" and len(encoded) > _MOST_JOINT_ROWS:
            raise InputError(
                f"A joint covariance of {len(encoded):,} rows would take "
                f"{8e-9 * len(encoded) ** 2:.0f} GB; ask for at most {_MOST_JOINT_ROWS:,} rows at "
                "a time, or use return_std."
            )
        known = None
        if noise_variance is not None:
            noise = in_order(noise_variance, [target.name for target in targets])
            known = as_noise(noise, np.ones((len(encoded), len(targets)), dtype=bool))
        elif spread and not latent and any(map(typical_known_noise, targets)):
            warnings.warn(
                "Each training row had its own known noise, so their mean is used for the new "
                "rows; pass noise_variance, or latent=True for the function alone.",
                stacklevel=3,
            )
        return (
            predictive(target, encoded, spread, latent=latent, known=_column(known, i))
            for i, target in enumerate(targets)
        )

    def predict(
        self,
        X: Any,
        *,
        return_std: bool = False,
        return_cov: bool = False,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
    ) -> Any:
        """The mean (n,) at X (n, D), and if asked its std (n,) or covariance (n, n).

        These are of new observations, whose `noise_variance` may be given, or with `latent` of
        the function itself.
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both.")
        spread: Spread = "covariance" if return_cov else "variance" if return_std else None
        found = []
        for each in self._predictives(X, spread, latent, noise_variance):
            found.append(each.moments())
            if count := int(each.tail_driven(found[-1][0]).sum()):
                warnings.warn(f"In {counted(count, 'row')} {TAIL_DRIVEN}.", stacklevel=2)
        mean, second = map(_by_target, zip(*found, strict=True))
        return mean if spread is None else (mean, second)

    def predict_quantiles(
        self,
        X: Any,
        quantiles: ArrayLike,
        *,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
    ) -> Any:
        """(n, Q) values below which each of Q probabilities lies; (n,) for a single number."""
        wanted = options.probabilities("quantiles", quantiles)
        found = self._predictives(X, "variance", latent, noise_variance)
        return _by_target(
            [each.quantiles(wanted.ravel()).reshape(-1, *wanted.shape) for each in found]
        )

    def predict_interval(
        self,
        X: Any,
        *,
        level: float = 0.95,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
    ) -> tuple[Floats, Floats]:
        """The central interval (low, high), each (n,), that holds `level` of the probability."""
        wanted = options.interval_ends(level)
        found = self._predictives(X, "variance", latent, noise_variance)
        ends = _by_target([each.quantiles(wanted) for each in found])
        return ends[:, 0], ends[:, 1]

    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        *,
        random_state: int | np.random.RandomState | None = 0,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
    ) -> Floats:
        """Joint draws (n, n_samples), or (n, T, n_samples), of new observations or the function."""
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise InputError(f"n_samples must be a whole number from 1 up; got {n_samples!r}.")
        generator = np.random.default_rng(options.seed_from(random_state))
        found = self._predictives(X, "covariance", latent, noise_variance)
        draws = [each.samples(generator, n_samples) for each in found]
        return draws[0] if len(draws) == 1 else np.stack(draws, axis=1)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """R^2 over the rows that have a target, averaged over the targets."""
        mean = self.predict(X)
        y = in_order(y, [target.name for target in self._model.targets])
        truth, mean = as_targets(y, len(mean))[0], mean.reshape(len(mean), -1)
        if truth.shape != mean.shape:
            raise InputError(f"y has {truth.shape[1]} targets but the model has {mean.shape[1]}.")
        weights = np.ones(len(mean)) if sample_weight is None else np.asarray(sample_weight)
        scores = [
            r2_score(truth[present, i], mean[present, i], sample_weight=weights[present])
            for i, present in enumerate(~np.isnan(truth.T))
        ]
        return float(np.mean(scores))

    def summary(self) -> str:
        """What was chosen, why the fit stopped, and what to worry about."""
        check_is_fitted(self)
        return summarise(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds training inputs."""
        check_is_fitted(self)
        arguments = {name: _storable(value) for name, value in self.get_params(deep=False).items()}
        regression.save(Path(path), self._model, arguments)


def _column(values: Floats | None, index: int) -> Floats | None:
    return None if values is None else values[:, index]


def _by_target(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else np.stack(values, axis=-1)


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
