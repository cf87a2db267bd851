"""Deep Gaussian processes for tables, with scikit-learn's interface."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from occamgp import checks
from occamgp.deep.architectures import Architecture
from occamgp.deep.stack import TOLERANCE
from occamgp.errors import InputError, warn
from occamgp.estimators import inputs, options
from occamgp.estimators.base import name_columns
from occamgp.estimators.classifier import Classifying
from occamgp.estimators.deep_base import DeepBase, inducing_count
from occamgp.estimators.training import check_range
from occamgp.fitted.deep_words import noise_variance
from occamgp.fitted.mixtures import of_mixtures, table_probabilities
from occamgp.storage.deep import OfTable
from occamgp.storage.model import Training
from occamgp.tables.arrays import as_one_target
from occamgp.tables.features import learn_features
from occamgp.tables.labels import as_labels, warn_of_column
from occamgp.tables.layout import Layout, target_notices
from occamgp.tables.standardised import MOST_LEVELS, learn_standardiser
from occamgp.tables.table import Floats, quoted

_KEPT_ROWS = 2000  # for the report


def _kept(encoded: Floats, values: Floats) -> Training:
    some = np.random.default_rng(0).permutation(len(values))[:_KEPT_ROWS]
    ends = [np.nan_to_num(sign * encoded, nan=np.inf).argmin(axis=0) for sign in (1, -1)]
    kept = np.append(some, np.setdiff1d(ends, some)[:_KEPT_ROWS])
    return Training(encoded[kept], values[kept, None])


class DeepGP(DeepBase[OfTable]):
    """What the regressor and the classifier share."""

    def __init__(
        self,
        *,
        layers: int | str = 2,
        inducing_points: int = 100,
        global_inducing: bool = False,
        categorical: str | int | Iterable[str | int] | None = None,
        steps: int | str = "auto",
        tolerance: float = TOLERANCE,
        time_limit: float | None = None,
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self.layers = layers
        self.inducing_points = inducing_points
        self.global_inducing = global_inducing
        self.categorical = categorical
        self.steps = steps
        self.tolerance = tolerance
        self.time_limit = time_limit
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _targets(self, y: Any, count: int) -> tuple[str, Floats, NDArray[Any] | None]:
        """The name; values (N,), NaN where missing; and the classes, if they are places in such."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs X (N, D) and targets y (N,): arrays, tensors, pandas or Polars.

        Ctrl-C leaves the estimator fitted with the state that was reached, and is raised again.
        """
        device = options.device_for(self.device, X)
        if getattr(X, "ndim", 2) > 2:
            raise InputError(
                f"X has shape {tuple(X.shape)}, but a table has two axes; flatten each row, or use "
                "ConvGPClassifier for images."
            )
        layout, encoded, notices = inputs.learn(X, self.categorical)
        name, values, classes = self._targets(y, len(encoded))
        notices += target_notices(values[:, None], [name])
        return self._fit(layout, encoded, name, values, classes, device, lambda: warn(*notices))

    def _fit(
        self,
        layout: Layout,
        encoded: Floats,
        name: str,
        values: Floats,
        classes: NDArray[Any] | None,
        device: torch.device,
        on_accepted: Callable[[], None],
    ) -> Self:
        rows, present = len(values), ~np.isnan(values)
        encoded, values = encoded[present], values[present]
        check_range(values, name)
        features = learn_features(encoded, layout, flags=True, curves=False)
        standardiser, merged = learn_standardiser(features, plain := features.inputs(encoded))
        architecture = Architecture(
            shape=(len(standardiser.sources),),
            classes=0 if classes is None else len(classes),
            layers=1,
            inducing_points=inducing_count(self.inducing_points, len(values)),
            global_inducing=checks.switch("global_inducing", self.global_inducing),
        )
        table = partial(OfTable, name=name, rows=rows, layout=layout, features=features)
        model = partial(table, standardiser=standardiser, training=_kept(encoded, values))
        notes = [
            f"Only the {MOST_LEVELS} commonest categories of {quoted(layout.names[column])} are "
            "told apart; the others count as one."
            for column in merged
        ]
        x = torch.from_numpy(standardiser(plain))
        return self._train(architecture, x, values, classes, device, model, notes, on_accepted)

    def _adopt(self, model: OfTable) -> None:
        super()._adopt(model)
        name_columns(self, model.layout)
        if model.classes is None:
            self.noise_variance_ = noise_variance(model)

    def _encoded(self, X: Any) -> Floats:
        return inputs.encode(self._fitted().layout, X, type(self).__name__)


class DeepGPRegressor(RegressorMixin, DeepGP):
    """GPs of GPs, for functions with steps, ridges or a smoothness that varies.

    Args:
        layers: How many, or "auto" to add layers, up to four, while the bound rises.
        inducing_points: In each layer.
        global_inducing: Whether they pass through the layers, which ties the layers' posteriors
            together and on small tables tightens the bound.
        steps: Of training; "auto" stops when the bound levels off.
        tolerance: It has levelled off when the last third of the steps gains under so many nats
            per row.

    The other options are those of `GPRegressor`.

    Attributes:
        evidence_: Its `elbo` and `elbo_stderr` are the bound for y in its own units.
        layers_, depths_: The depth, and the `Evidence` of each that was tried.
        noise_variance_: In y's units squared.
        stop_reason_: "tolerance", "steps", "effort", "time_limit" or "interrupted".
    """

    def _targets(self, y: Any, count: int) -> tuple[str, Floats, NDArray[Any] | None]:
        name, values = as_one_target(y, count, "DeepGPClassifier")
        if isinstance(y, np.ndarray) and y.ndim == 2:
            warn_of_column()
        return name, values, None

    def predict(self, X: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """Means (n,), and maybe the std of a new observation or, if `latent`, of the function."""
        encoded = self._encoded(X)
        mean, std = of_mixtures(self._model, encoded, lambda m, _: m.moments(), latent=latent).T
        return (mean.copy(), std.copy()) if checks.switch("return_std", return_std) else mean.copy()

    def _quantiles(self, encoded: Floats, wanted: Floats, latent: bool) -> Floats:
        return of_mixtures(self._model, encoded, lambda m, _: m.quantiles(wanted), latent=latent)

    def predict_quantiles(self, X: Any, quantiles: ArrayLike, *, latent: bool = False) -> Floats:
        """(n, Q) the mixture's quantiles; (n,) for a single number."""
        wanted = checks.probabilities("quantiles", quantiles)
        return self._quantiles(self._encoded(X), wanted.ravel(), latent).reshape(-1, *wanted.shape)

    def predict_interval(
        self, X: Any, *, level: float = 0.95, latent: bool = False
    ) -> tuple[Floats, Floats]:
        """The two ends (n,) of the mixture's central interval."""
        low, high = self._quantiles(self._encoded(X), checks.interval_ends(level), latent).T
        return low, high

    def log_density(self, X: Any, y: Any) -> Floats:
        """(n,) the log predictive density of each target, in y's units; NaN where it is missing."""
        _, values, _ = self._targets(y, len(encoded := self._encoded(X)))
        return of_mixtures(
            self._model, encoded, lambda m, s: m.log_density(values[s]), latent=False
        )

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """R^2 over the rows that have a target."""
        _, truth, _ = self._targets(y, len(mean := self.predict(X)))
        weights, kept = (
            np.ones(len(mean)) if sample_weight is None else sample_weight,
            ~np.isnan(truth),
        )
        return float(r2_score(truth[kept], mean[kept], sample_weight=np.asarray(weights)[kept]))


class DeepGPClassifier(Classifying, DeepGP):
    """As `DeepGPRegressor`, for two or more classes with labels of any kind.

    Attributes:
        classes_: The labels, sorted.
    """

    def _targets(self, y: Any, count: int) -> tuple[str, Floats, NDArray[Any] | None]:
        labels = as_labels(y, count)
        return labels.name, labels.codes, labels.classes

    def predict_proba(self, X: Any) -> Floats:
        """(n, classes) the probabilities at X (n, D), in the order of `classes_`."""
        encoded = self._encoded(X)
        return table_probabilities(self._model, encoded)
