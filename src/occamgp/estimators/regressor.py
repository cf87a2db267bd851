"""Gaussian-process regression with scikit-learn's interface."""

import copy
import os
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from occamgp import rows
from occamgp.auto.fit import Fit
from occamgp.auto.inference import METHODS
from occamgp.auto.starts import Scales
from occamgp.errors import InputError
from occamgp.estimators import options, progress
from occamgp.estimators.summary import account_of, summarise
from occamgp.gp.model import merge_rows
from occamgp.kernels import Kernel
from occamgp.parameters import Vector
from occamgp.storage import regression
from occamgp.tables.arrays import as_inputs, as_targets, column_names, spread
from occamgp.tiles import tiles_for

_PREDICTION_CHUNK = 16384
_MOST_JOINT_ROWS = 20_000


class GPRegressor(RegressorMixin, BaseEstimator):
    """A Gaussian process whose kernel, hyperparameters and inference follow from the evidence.

    Args:
        kernel: "auto" to choose among "se", "matern12", "matern32" and "matern52", each with one
            lengthscale per input; one of those; or a `Kernel`, which is a starting point in the
            data's own units and is not changed.
        method: "auto", "exact", "sgpr", "cglb" or "neighbours".
        tolerance: The nats per row by which the proven lower bound may sit below the estimate.
        time_limit: Seconds after which the fit ends with the best state so far.
        device: "cpu", "cuda", or "auto": the CPU unless X is a tensor on a GPU.
        random_state: Seeds the order of the rows, the starts and the estimate.
        verbose: Whether to show progress on standard error; "auto" does so on a terminal.

    Attributes:
        evidence_: The `Evidence` for y, in its own units.
        kernel_, noise_variance_, mean_: The fitted prior, in the data's own units.
        stop_reason_: "tolerance", "effort", "time_limit" or "interrupted".
    """

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        method: str = "auto",
        tolerance: float = 0.05,
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.method = method
        self.tolerance = tolerance
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs X (N, D) and targets y (N,): arrays, tensors, pandas or Polars.

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again.
        """
        name = getattr(y, "name", None)
        return self._fit(X, y, column_names(X), name if name and isinstance(name, str) else "y")

    def _fit(self, X: Any, y: Any, feature_names: list[str] | None, target_name: str) -> Self:
        kernels = options.candidate_kernels(self.kernel)
        method = options.one_of("method", self.method, METHODS)
        device = options.device_for(self.device, X)
        inputs = as_inputs(X)
        targets = as_targets(y, len(inputs))
        scales = Scales(spread(inputs, "A column of X"), float(spread(targets, "y")) ** 2)
        mean = float(targets[0] + np.sort(targets - targets[0]).mean())  # exact for a constant
        interrupt = None
        with progress.display(self.verbose) as listener, rows.team():
            settings = options.settings_from(
                self.tolerance, self.time_limit, self.random_state, listener
            )
            data = merge_rows(inputs, targets - mean, settings.seed, device)
            fit = Fit(data, scales, kernels, method, settings)
            try:
                best = fit.run()
            except KeyboardInterrupt as error:
                best, interrupt = fit.salvage(), error
        self._adopt(
            regression.Regression(
                kernel=best.kernel,
                noise_variance=best.noise_variance,
                mean=mean,
                posterior=best.conclusion.posterior,
                evidence=options.labelled(best.conclusion.evidence, targets),
                account=account_of(fit, data, scales, settings.tolerance),
                feature_names=feature_names,
                target_name=target_name,
            )
        )
        if interrupt is not None:
            raise interrupt
        return self

    def _adopt(self, model: regression.Regression) -> None:
        self._model = model
        self.evidence_ = model.evidence
        self.kernel_ = copy.deepcopy(model.kernel).cpu()  # the user's to change
        self.noise_variance_ = model.noise_variance
        self.mean_ = model.mean
        self.stop_reason_ = model.account.stop_reason
        self.n_features_in_ = len(model.posterior.centre)
        self.__dict__.pop("feature_names_in_", None)
        if model.feature_names is not None:
            self.feature_names_in_ = np.array(model.feature_names, dtype=object)

    def predict(
        self, X: Any, *, return_std: bool = False, return_cov: bool = False, latent: bool = False
    ) -> Any:
        """The mean (n,) at X (n, D), and if asked its std (n,) or covariance (n, n).

        These are of new observations, noise included, or with `latent` of the function itself.
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both.")
        check_is_fitted(self)
        if column_names(X):  # wrong names are the likelier cause of bad values, so they go first
            validate_data(self, X, reset=False, skip_check_array=True)
        inputs = as_inputs(X)
        if not column_names(X):
            validate_data(self, inputs, reset=False, skip_check_array=True)
        if return_cov and len(inputs) > _MOST_JOINT_ROWS:
            raise InputError(
                f"A joint covariance of {len(inputs):,} rows would take "
                f"{8e-9 * len(inputs) ** 2:.0f} GB; ask for at most {_MOST_JOINT_ROWS:,} rows at a "
                "time, or use return_std."
            )
        mean, spread = self._moments(inputs, return_std, return_cov, latent)
        return mean if spread is None else (mean, spread)

    def _moments(
        self, inputs: Vector, std: bool, cov: bool, latent: bool
    ) -> tuple[Vector, Vector | None]:
        model, posterior = self._model, self._model.posterior
        tiles = tiles_for(model.kernel, posterior.centre)
        noise = 0.0 if latent else model.noise_variance

        def points(span: slice) -> torch.Tensor:
            return tiles.points(torch.tensor(inputs[span], device=tiles.device))

        spans = rows.chunks(len(inputs), _PREDICTION_CHUNK)
        spread = None
        with rows.team():
            mean = torch.cat([posterior.mean(tiles, points(span)) for span in spans]) + model.mean
            if std:
                variance = torch.cat([posterior.variance(tiles, points(span)) for span in spans])
                spread = (variance.clamp_(min=0) + noise).sqrt_()
            if cov:
                spread = posterior.covariance(tiles, points(slice(None)))
                spread.diagonal().clamp_(min=0).add_(noise)
        return mean.cpu().numpy(), None if spread is None else spread.cpu().numpy()

    def predict_interval(
        self, X: Any, *, level: float = 0.95, latent: bool = False
    ) -> tuple[Vector, Vector]:
        """The central interval (low, high), each (n,), that holds `level` of the probability."""
        half_width = standard_deviations(level)
        mean, std = self.predict(X, return_std=True, latent=latent)
        return mean - half_width * std, mean + half_width * std

    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        *,
        random_state: int | np.random.RandomState | None = 0,
        latent: bool = False,
    ) -> Vector:
        """(n, n_samples) joint draws of new observations, or with `latent` of the function."""
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise InputError(f"n_samples must be a whole number from 1 up; got {n_samples!r}.")
        generator = np.random.default_rng(options.seed_from(random_state))
        mean, covariance = self.predict(X, return_cov=True, latent=latent)
        # Eigenvalues, unlike a Cholesky factor, need no jitter when the covariance is singular.
        values, vectors = np.linalg.eigh(covariance)
        draws = generator.standard_normal((len(mean), n_samples))
        samples: Vector = mean[:, None] + (vectors * np.sqrt(values.clip(min=0))) @ draws
        return samples

    def summary(self) -> str:
        """What was chosen, why the fit stopped, and what to worry about."""
        check_is_fitted(self)
        return summarise(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds training inputs."""
        check_is_fitted(self)
        arguments = {name: _storable(value) for name, value in self.get_params(deep=False).items()}
        regression.save(Path(path), self._model, arguments)


def standard_deviations(level: float) -> float:
    """The half-width of a Gaussian's central interval."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level!r}.")
    return float(ndtri(0.5 + float(level) / 2))


def _storable(option: Any) -> Any:
    if isinstance(option, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(option, torch.device):
        return str(option)
    return option.item() if isinstance(option, np.generic | np.ndarray | torch.Tensor) else option


def load(path: str | os.PathLike[str], *, kernel: Kernel | None = None) -> GPRegressor:
    """Open a file written by `save`, on the CPU. No code in the file is run.

    For a model with a kernel class of your own, pass the `kernel` that you gave to the estimator.
    """
    model, arguments = regression.load(Path(path), kernel)
    estimator = GPRegressor(**arguments)
    estimator._adopt(model)
    return estimator
