"""Gaussian-process classification with scikit-learn's interface."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin

from occamgp import checks, rows
from occamgp.auto import progress
from occamgp.auto.inference import VARIATIONAL
from occamgp.errors import InputError, warn
from occamgp.estimators import inputs, options
from occamgp.estimators.base import Described
from occamgp.estimators.class_fit import ClassFit
from occamgp.estimators.training import Recipe, fit_all
from occamgp.fitted.classes import ClassPredictor
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.named import BY_NAME, ONE_HOT
from occamgp.storage.model import Classification, Training
from occamgp.tables.labels import Labels, as_labels, has_other_order, label_array
from occamgp.tables.layout import Layout, missing_target_notices
from occamgp.tables.table import Floats

_NAMES = ("auto", Bernoulli._name, Softmax._name, ONE_HOT)
# Each class of a softmax has its own covariance to find, where one-hot codes share one.
_SOFTMAX_UP_TO = 2000  # rows times classes
_KEPT_ROWS = 2000  # for the report


def _likelihood_for(given: Any, method: str, labels: Labels) -> Likelihood | None:
    """None stands for regression on one-hot codes."""
    classes = len(labels.classes)
    if isinstance(given, Likelihood):
        return options.own_likelihood(given)
    name = options.likelihood_name(given, _NAMES)
    if name == "auto":
        few = labels.counts.sum() * classes <= _SOFTMAX_UP_TO or method != "auto"
        name = Bernoulli._name if classes == 2 else Softmax._name if few else ONE_HOT
    if name == Bernoulli._name and classes > 2:
        raise InputError(f"The likelihood {name!r} is for two classes, not {classes}; use 'auto'.")
    if name == ONE_HOT and method != "auto":
        raise InputError(f"The likelihood {name!r} has a closed form; leave method at 'auto'.")
    return None if name == ONE_HOT else BY_NAME[name]()


class Classifying(ClassifierMixin):
    """What follows from a classifier's probabilities."""

    classes_: Any

    def predict_proba(self, X: Any) -> Floats:
        raise NotImplementedError

    def predict(self, X: Any) -> Any:
        """(n,) the likeliest class of each input."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy, over the inputs that have a label."""
        found = self.predict(X)
        truth, present = label_array(y, len(found))
        weights = np.ones(len(found)) if sample_weight is None else np.asarray(sample_weight)
        if set(truth[present].tolist()).isdisjoint(self.classes_.tolist()):
            known = ", ".join(map(repr, self.classes_[:3].tolist()))
            warn(f"y holds none of the classes, which are such as {known}.")
            return 0.0
        return float(np.average(found[present] == truth[present], weights=weights[present]))


class GPClassifier(Described[Classification], Classifying, BaseEstimator):
    """A Gaussian process for two or more classes, with probabilities that need no tuning.

    Args:
        likelihood: "bernoulli" for two classes, "softmax", or "one_hot" for calibrated regression
            on the classes' codes; "auto" takes the last for many rows or classes. Or a
            `Likelihood` of the classes' numbers, counted from 0, given one function.
        method: "auto", "svgp" or "inverse_free".
        tolerance: The nats per row that more inducing points may still offer at the end.

    The other options are those of `GPRegressor`.

    Attributes:
        classes_: The labels, sorted.
        evidence_: The `Evidence` of the labels; for "one_hot", of their codes.
        kernel_, likelihood_: As fitted. The second is None for "one_hot".
        stop_reason_: "tolerance", "effort", "time_limit" or "interrupted".
    """

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        likelihood: str | Likelihood = "auto",
        method: str = "auto",
        categorical: str | int | Iterable[str | int] | None = None,
        tolerance: float = 0.05,
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.kernel = kernel
        self.likelihood = likelihood
        self.method = method
        self.categorical = categorical
        self.tolerance = tolerance
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs X (N, D) and labels y (N,) of any kind; None and NaN are missing.

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again.
        """
        device = options.device_for(self.device, X)
        layout, encoded, notices = inputs.learn(X, self.categorical)
        labels = as_labels(y, len(encoded))
        if isinstance(self.likelihood, Likelihood) and has_other_order(y, labels.classes):
            raise InputError(
                "A likelihood of your own sees the classes numbered in sorted order, which is not "
                "the one that y declares; give y's codes, counted from 0, as the labels."
            )
        notices += missing_target_notices(labels.codes[:, None], [labels.name])
        return self._fit(layout, encoded, labels, device, lambda: warn(*notices))

    def _fit(
        self,
        layout: Layout,
        encoded: Floats,
        labels: Labels,
        device: torch.device,
        on_accepted: Callable[[], None],
    ) -> Self:
        """`on_accepted` is called once nothing can be refused any more."""
        shown = progress.Display(self.verbose)
        method = checks.one_of("method", self.method, ("auto", *VARIATIONAL))
        with rows.team():
            kernels, adapt = options.candidate_kernels(self.kernel, layout)
            recipe = Recipe(
                kernels=kernels,
                adapt=adapt,
                likelihood=_likelihood_for(self.likelihood, method, labels),
                method=method,
                device=device,
                settings=options.settings_from(
                    self.tolerance, self.time_limit, self.random_state, shown.show
                ),
            )
            fit = ClassFit(recipe, layout, encoded, labels)
            on_accepted()
            with shown:
                targets, interrupt = fit_all([fit], recipe.settings)
        present = np.flatnonzero(~np.isnan(labels.codes))
        kept = np.random.default_rng(0).permutation(present)[:_KEPT_ROWS]
        training = Training(encoded[kept], labels.codes[kept, None])
        self._adopt(
            Classification(layout=layout, targets=targets, rows=len(encoded), training=training)
        )
        if interrupt is not None:
            raise interrupt
        return self

    def _adopt(self, model: Classification) -> None:
        self._hold(model)
        (target,) = model.targets
        self._predictor = ClassPredictor(target)
        self.classes_, self.evidence_ = target.classes.copy(), target.evidence
        self.kernel_, self.likelihood_ = copy.deepcopy((target.kernel, target.likelihood))
        self.kernel_.cpu()

    def predict_proba(self, X: Any) -> Floats:
        """(n, classes) the probabilities at X (n, D), in the order of `classes_`."""
        encoded = inputs.encode(self._fitted().layout, X, "GPClassifier")
        return self._predictor.probabilities(encoded)
