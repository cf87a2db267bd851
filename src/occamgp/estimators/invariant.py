"""Gaussian processes that learn their inputs' invariances, with scikit-learn's interface."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from occamgp import checks, rows
from occamgp.auto import progress
from occamgp.auto.methods import Settings
from occamgp.errors import warn
from occamgp.estimators import options
from occamgp.estimators.base import storable, write_page
from occamgp.estimators.classifier import Classifying
from occamgp.estimators.invariant_options import plan_from
from occamgp.estimators.training import fit_all
from occamgp.fitted.invariance_words import summarise
from occamgp.invariance.fit import InvariantFit
from occamgp.invariance.inputs import Form, as_array
from occamgp.invariance.model import Invariances, InvariantModel
from occamgp.storage import invariant
from occamgp.tables.arrays import as_one_target
from occamgp.tables.labels import as_labels
from occamgp.tables.layout import missing_target_notices
from occamgp.tables.table import Floats
from occamgp.transforms import Permutations, Transform

Transforms = str | Transform | Sequence[str | Transform] | None
Symmetry = str | Permutations | Sequence[str | Permutations] | None


class InvariantGP(BaseEstimator):
    """What the classifier and the regressor share."""

    _model: InvariantModel

    def __init__(
        self,
        *,
        transforms: Transforms = "affine",
        symmetry: Symmetry = None,
        method: str = "auto",
        inducing_points: int | str = "auto",
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.transforms = transforms
        self.symmetry = symmetry
        self.method = method
        self.inducing_points = inducing_points
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def _targets(self, y: Any, count: int) -> tuple[Floats, NDArray[Any] | None]:
        """Values (N,) that are NaN where missing, and the classes if they are places among such."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to images (N, H, W) or (N, H, W, C), or to signals or rows (N, L), and targets (N,).

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again.
        """
        device, array = options.device_for(self.device, X), as_array(X)
        form, (values, classes) = Form.of(array), self._targets(y, len(array))
        warn(*missing_target_notices(values[:, None], ["y"]))
        return self._fit(form, form.planes(array), values, classes, device)

    def _prepared(
        self,
        form: Form,
        images: Tensor,
        values: Floats,
        classes: NDArray[Any] | None,
        device: torch.device,
    ) -> tuple[InvariantFit, Settings, progress.Display]:
        shown = progress.Display(self.verbose, compiles=False)
        plan = plan_from(vars(self), form, 0 if classes is None else len(classes), device)
        settings = options.settings_from(1.0, self.time_limit, self.random_state, shown.show)
        if (missing := np.isnan(values)).any():
            images, values = images[torch.from_numpy(~missing)], values[~missing]
        return InvariantFit(plan, form, images, values, classes, settings.seed), settings, shown

    def _fit(self, *arguments: Any) -> Self:
        """The arguments are those of `_prepared`."""
        with rows.team():
            fit, settings, shown = self._prepared(*arguments)
            with shown:
                (model,), interrupt = fit_all([fit], settings)
        self._adopt(model)
        if interrupt is not None:
            raise interrupt
        return self

    def _learn(self, *arguments: Any) -> Invariances:
        """As `_fit`, without the solve. Ctrl-C only cuts it short."""
        with rows.team():
            fit, settings, shown = self._prepared(*arguments)
            with shown:
                try:
                    return fit.invariances(settings)
                except KeyboardInterrupt:
                    settings.budget.interrupt()
                    return fit.invariances(settings)

    def _adopt(self, model: InvariantModel) -> None:
        self._model, learned = model, model.invariances
        self.invariances_, self.symmetry_ = learned.ranges, learned.symmetry
        self.symmetries_, self.evidence_gain_ = dict(learned.found.symmetries), learned.found.gain
        self.evidence_, self.stop_reason_ = model.solved.evidence, learned.stop_reason
        if model.classes is None:
            self.noise_variance_ = model.solved.noise_variance
        else:
            self.classes_ = model.classes.copy()

    def _fitted(self) -> InvariantModel:
        check_is_fitted(self)
        return self._model

    def augmenter(self) -> nn.Module:
        """A module that transforms each image of a batch at random, within the learned ranges."""
        return self._fitted().invariances.augmenter()

    def summary(self) -> str:
        """The ranges in everyday units, what they gain, and what to worry about."""
        model = self._fitted()
        return summarise(model.invariances, model)

    def report(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained HTML page about the fit, which is also written to `path` if given."""
        from occamgp.report.page import invariance_page  # Matplotlib is slow to import

        model = self._fitted()
        return write_page(invariance_page(model.invariances, model), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained file, atomically. It holds training inputs."""
        given = {name: storable(value) for name, value in self.get_params(deep=False).items()}
        invariant.save(Path(path), self._fitted(), given)


class InvariantGPClassifier(Classifying, InvariantGP):
    """A GP classifier that learns from the evidence how much of each transformation labels ignore.

    Args:
        transforms: "affine", "rotation", "shift", "scale", "shear", "deformation", "brightness",
            "contrast", a `Transform`, or a list of those. None leaves a plain GP.
        symmetry: A finite group to be strictly invariant under, by name or as `Permutations`. A
            list, or "auto", ranks candidates by their evidence and takes the best.
        method: "auto" for the exact evidence of a subset, or "stochastic" for minibatches.
        likelihood: "one_hot" or, for two classes and always on minibatches, "polya_gamma".
        inducing_points: How many; "auto" solves exactly where the inputs are few.

    The other options are those of `GPRegressor`.

    Attributes:
        invariances_: The half-ranges by name, with angles in radians.
        symmetry_, symmetries_: The group's name or None, and each candidate's evidence.
        evidence_gain_: Nats over the plain GP, on the subset that set the ranges.
        classes_, evidence_, stop_reason_: As for `GPClassifier`.
    """

    def __init__(
        self,
        *,
        transforms: Transforms = "affine",
        symmetry: Symmetry = None,
        method: str = "auto",
        likelihood: str = "one_hot",
        inducing_points: int | str = "auto",
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        super().__init__(
            transforms=transforms,
            symmetry=symmetry,
            method=method,
            inducing_points=inducing_points,
            time_limit=time_limit,
            device=device,
            random_state=random_state,
            verbose=verbose,
        )
        self.likelihood = likelihood

    def _targets(self, y: Any, count: int) -> tuple[Floats, NDArray[Any] | None]:
        labels = as_labels(y, count)
        return labels.codes, labels.classes

    def predict_proba(self, X: Any) -> Floats:
        """(n, classes) the probabilities, in the order of `classes_`."""
        model = self._fitted()
        return model.probabilities(model.invariances.form.new_planes(X))


class InvariantGPRegressor(RegressorMixin, InvariantGP):
    """As `InvariantGPClassifier`, for one number for each input, with Gaussian noise.

    Attributes:
        noise_variance_: In y's units squared.
    """

    def _targets(self, y: Any, count: int) -> tuple[Floats, NDArray[Any] | None]:
        return as_one_target(y, count, "InvariantGPClassifier")[1], None

    def predict(self, X: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """Means (n,), and maybe the std of a new observation or, if `latent`, of the function."""
        model, latent = self._fitted(), checks.switch("latent", latent)
        means, variances = model.solved.marginals(
            model.invariances.form.new_planes(X), variances=checks.switch("return_std", return_std)
        )
        mean = means[:, 0].numpy() + model.offsets
        variance = variances[:, 0].numpy() + (0.0 if latent else model.solved.noise_variance)
        return (mean, np.sqrt(variance)) if return_std else mean

    def predict_interval(
        self, X: Any, *, level: float = 0.95, latent: bool = False
    ) -> tuple[Floats, Floats]:
        """The two ends (n,) of each central interval."""
        low, high = ndtri(checks.interval_ends(level))
        mean, std = self.predict(X, return_std=True, latent=latent)
        return mean + low * std, mean + high * std
