"""Gaussian processes that learn their inputs' invariances, with scikit-learn's interface."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from torch import Tensor, nn

from occamgp import checks
from occamgp.errors import warn
from occamgp.estimators import options
from occamgp.estimators.base import Estimator
from occamgp.estimators.invariant_options import plan_from
from occamgp.estimators.predicting import Classifying, Regressing
from occamgp.fitted.invariant_model import InvariantModel
from occamgp.invariance.fit import InvariantFit
from occamgp.invariance.inputs import Form, as_array, column_names
from occamgp.runtime import progress, threads
from occamgp.runtime.run import fit_all
from occamgp.tables.arrays import as_one_target
from occamgp.tables.labels import as_labels
from occamgp.tables.layout import missing_target_notices
from occamgp.tables.table import Floats
from occamgp.transforms import Permutations, Transform

Transforms = str | Transform | Sequence[str | Transform] | None
Symmetry = str | Permutations | Sequence[str | Permutations] | None


@dataclass(frozen=True, eq=False)
class TrainingImages:
    """As `TrainingTable`: `images` (N, C, H, W), and `values` (N,) or places among `classes`."""

    form: Form
    images: Tensor
    values: Floats
    classes: NDArray[Any] | None

    @classmethod
    def of(cls, form: Form, images: Tensor, y: Any, *, classifies: bool) -> Self:
        if not classifies:
            return cls(
                form, images, as_one_target(y, len(images), "InvariantGPClassifier")[1], None
            )
        labels = as_labels(y, len(images))
        return cls(form, images, labels.codes, labels.classes)


class InvariantGP(Estimator[InvariantModel]):
    """What the classifier and the regressor share."""

    _takes_gaps = False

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

    def fit(self, X: Any, y: Any, *, ranges_only: bool = False) -> Self:
        """Fit to images (N, H, W) or (N, H, W, C), or to signals or rows (N, L), and targets (N,).

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again.
        With `ranges_only` it stops before solving on all the inputs, and so cannot predict
        or be saved.
        """
        device = options.device_for(self.device, X)
        given = X if isinstance(X, TrainingImages) else self._images(X, y)
        images, values, classes = given.images, given.values, given.classes
        shown = progress.Display(self.verbose, compiles=False)
        plan = plan_from(vars(self), given.form, 0 if classes is None else len(classes), device)
        plan = replace(plan, ranges_only=checks.switch("ranges_only", ranges_only))
        run = options.run_from(
            1.0, self.time_limit, self.random_state, self.policy, device, shown.show
        )
        if (missing := np.isnan(values)).any():
            images, values = images[torch.from_numpy(~missing)], values[~missing]
        with threads.team():
            fit = InvariantFit(plan, given.form, images, values, classes, run)
            with shown:
                (found,), interrupt = fit_all([fit], run)
        return self._finish(InvariantModel(*found), interrupt)

    def _images(self, X: Any, y: Any) -> TrainingImages:
        form = Form.of(array := as_array(X), column_names(X))
        given = TrainingImages.of(form, form.planes(array), y, classifies=is_classifier(self))
        warn(*missing_target_notices(given.values[:, None], ["y"]))
        return given

    def _set_attributes(self, model: InvariantModel) -> None:
        learned = model.invariances
        self.invariances_, self.symmetry_ = learned.ranges, learned.symmetry
        self.symmetries_, self.evidence_gain_ = dict(learned.found.symmetries), learned.found.gain
        if model.predictor is not None and model.labels is None:
            self.noise_variance_ = model.predictor.solved.noise_variance

    def augmenter(self) -> nn.Module:
        """A module that transforms each image of a batch at random, within the learned ranges."""
        return self.model_.invariances.augmenter()


class InvariantGPClassifier(Classifying[InvariantModel], InvariantGP):
    """A GP classifier that learns from the evidence how much of each transformation labels ignore.

    Args:
        transforms: "affine", "rotation", "shift", "scale", "shear", "deformation", "brightness",
            "contrast", a `Transform`, or a list of those. None leaves a plain GP.
        symmetry: A finite group to be strictly invariant under, by name or as `Permutations`. A
            list, or "auto", ranks candidates by their evidence and takes the best.
        method: "auto" for the exact evidence of a subset, or "stochastic" for minibatches.
        likelihood: "one_hot" or, for two classes and always on minibatches, "polya_gamma".
        inducing_points: At most so many, up to 8,192; "auto" solves a few inputs exactly.

    The other options are those of `GPRegressor`.

    Attributes:
        invariances_: The half-ranges by name, with angles in radians.
        symmetry_, symmetries_: The group's name or None, and a dict of each candidate's evidence
            on a subset, the best first.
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


class InvariantGPRegressor(Regressing[InvariantModel], InvariantGP):
    """As `InvariantGPClassifier`, for one number for each input, with Gaussian noise.

    Attributes:
        noise_variance_: In y's units squared.
    """
