"""Deep Gaussian processes for tables, with scikit-learn's interface."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from occamgp import checks
from occamgp.deep.architectures import Architecture
from occamgp.deep.stack import TOLERANCE
from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.estimators.deep_base import DeepBase, inducing_count
from occamgp.estimators.predicting import Classifying, Regressing
from occamgp.estimators.training import check_range
from occamgp.fitted.deep_model import DeepTableModel
from occamgp.fitted.mixtures import MixtureRows
from occamgp.fitted.model import KeptRows
from occamgp.tables import inputs
from occamgp.tables.arrays import as_inputs, as_one_target
from occamgp.tables.features import learn_features
from occamgp.tables.labels import as_labels, warn_of_column
from occamgp.tables.layout import target_notices
from occamgp.tables.learning import Purpose
from occamgp.tables.standardised import MOST_LEVELS, learn_standardiser
from occamgp.tables.table import Floats, quoted
from occamgp.tables.training import TrainingTable


class DeepGP(DeepBase[DeepTableModel]):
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

    def _targets(self, y: Any, count: int) -> tuple[str, Floats, NDArray[Any] | None]:
        """The name; values (N,), NaN where missing; and the classes, if they are places in such."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to inputs X (N, D) and targets y (N,): arrays, tensors, pandas or Polars.

        Ctrl-C leaves the estimator fitted with the state that was reached, and is raised again.
        """
        device = options.device_for(self.device, X)
        table = X if isinstance(X, TrainingTable) else self._table(X, y)
        layout, encoded, classes = table.layout, table.encoded, table.classes
        (name,), (values,) = table.names, table.targets.T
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
        model = partial(
            DeepTableModel,
            name=name,
            rows=rows,
            layout=layout,
            features=features,
            standardiser=standardiser,
            mixes_unseen=True,
            training=KeptRows(encoded, values[:, None]).sample(with_extremes=True),
        )
        notes = [
            f"Only the {MOST_LEVELS} commonest categories of {quoted(layout.names[column])} are "
            "told apart; the others count as one."
            for column in merged
        ]
        x = torch.from_numpy(standardiser(plain))
        return self._train(
            architecture, encoded, x, values, classes, device, model, notes, table.accepted
        )

    def _table(self, X: Any, y: Any) -> TrainingTable:
        if getattr(X, "ndim", 2) > 2:
            raise InputError(
                f"X has shape {tuple(X.shape)}, but a table has two axes; flatten each row, or use "
                "ConvGPClassifier for images."
            )
        name, values, classes = self._targets(y, len(table := as_inputs(X)))
        if classes is None:
            values = inputs.without_totals(table, values[:, None])[:, 0]
        purpose = Purpose(targets=values[:, None], classes=classes is not None)
        layout, encoded, notices = inputs.learn(table, self.categorical, purpose)
        return TrainingTable(
            layout=layout,
            encoded=encoded,
            targets=purpose.targets,
            names=[name],
            classes=classes,
            notices=notices + target_notices(purpose.targets, [name]),
        )


class DeepGPRegressor(Regressing[DeepTableModel], DeepGP):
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

    def log_density(self, X: Any, y: Any) -> Floats:
        """(n,) the log predictive density of each target, in y's units; NaN where it is missing."""
        _, values, _ = self._targets(y, len(encoded := self._encoded(X)))
        return MixtureRows(self.model_.mixture, encoded).log_density(values)


class DeepGPClassifier(Classifying[DeepTableModel], DeepGP):
    """As `DeepGPRegressor`, for two or more classes with labels of any kind.

    Attributes:
        classes_: The labels, sorted.
    """

    def _targets(self, y: Any, count: int) -> tuple[str, Floats, NDArray[Any] | None]:
        labels = as_labels(y, count)
        return labels.name, labels.codes, labels.classes
