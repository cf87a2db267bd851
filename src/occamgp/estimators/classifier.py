"""Gaussian-process classification with scikit-learn's interface."""

import copy
import os
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import polars as pl
import torch

from occamgp import checks
from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.estimators.predicting import Classifying
from occamgp.estimators.running import Prepared, prepared, run_of
from occamgp.estimators.stacking import StackedFit
from occamgp.estimators.training import TargetFit
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.model import KeptRows
from occamgp.inference.methods import AUTO, METHODS, is_variational
from occamgp.inference.vecchia import Vecchia
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood, named
from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.named import name_of
from occamgp.likelihoods.one_hot import OneHot
from occamgp.likelihoods.ordinal import Ordinal
from occamgp.policy import Policy
from occamgp.runtime import progress
from occamgp.runtime.run import fit_all
from occamgp.selection.proposals import SearchSpace
from occamgp.tables import inputs
from occamgp.tables.arrays import as_inputs
from occamgp.tables.labels import as_labels, declared_ranks
from occamgp.tables.layout import missing_target_notices
from occamgp.tables.learning import Purpose
from occamgp.tables.training import TrainingTable


def _likelihood_for(given: Any, method: str, table: TrainingTable, policy: Policy) -> Likelihood:
    assert table.classes is not None
    classes, rows = len(table.classes), np.sum(~np.isnan(table.targets))
    if (found := options.likelihood_from(given, [AUTO, *named.names(for_classes=True)])) is None:
        few = rows * classes <= policy.softmax_up_to or method != AUTO
        found = Bernoulli() if classes == 2 else Softmax() if few else OneHot()
        found = Ordinal() if table.ranks and classes > 2 else found
    if isinstance(found, Ordinal):
        if not table.ranks and table.classes.dtype.kind not in "biufmM":
            raise InputError(
                "The likelihood 'ordinal' needs the order of these labels; give them as numbers, "
                "or as an ordered Categorical of pandas or an Enum of Polars."
            )
        found = Ordinal(table.ranks or range(classes))
    name = name_of(found)
    if isinstance(found, Bernoulli) and classes > 2:
        raise InputError(f"The likelihood {name!r} is for two classes, not {classes}; use 'auto'.")
    if isinstance(found, OneHot) and method != AUTO:
        raise InputError(f"The likelihood {name!r} has a closed form; leave method at 'auto'.")
    if method == Vecchia.name and not found.has_one_function:
        raise InputError(f"Method {method!r} is for two classes or ordered ones; use 'auto'.")
    return found


class GPClassifier(Classifying[GPModel]):
    """A Gaussian process for two or more classes, with probabilities that need no tuning.

    Args:
        likelihood: "bernoulli" for two classes, "softmax", or "one_hot" for calibrated regression
            on the classes' codes; "auto" takes the last for many rows or classes, and "ordinal"
            for an ordered Categorical. Or a `Likelihood` of the classes' numbers, counted from 0,
            given one function.
        method: "auto", "svgp", "inverse_free" or, for one function, "neighbours".
        tolerance: The nats per row that more inducing points or neighbours may still offer.

    The other options are those of `GPRegressor`, except that `kernel="auto"` seeks no seasons.

    Attributes:
        classes_: The labels, sorted.
        evidence_: The `Evidence` of the labels; for "one_hot", of their codes.
        integrated_evidence_: That with the hyperparameters integrated out, or None.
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
        average: bool = True,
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
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> Self:
        """Fit to inputs X (N, D) and labels y (N,) of any kind; None and NaN are missing.

        Ctrl-C leaves the estimator fitted with the best state so far, and is then raised again.
        `checkpoint` and `distributed` are as in `GPRegressor.fit`.

        There may be 2 to 1,000 classes. A model can be saved if its labels are text, bytes,
        numbers, dates, times or the intervals of `pandas.cut`.
        """
        device, shown = options.device_for(self.device, X), progress.Display(self.verbose)
        table = X if isinstance(X, TrainingTable) else self._table(X, y)
        method = checks.one_of(
            "method", self.method, [AUTO, Vecchia.name, *filter(is_variational, METHODS)]
        )
        kernels, adapt = options.candidate_kernels(self.kernel, table.layout)
        likelihood = _likelihood_for(self.likelihood, method, table, self.policy)
        space = SearchSpace(
            kernels=kernels,
            adapt=adapt,
            likelihood=likelihood,
            method=method,
            average=checks.switch("average", self.average),
        )
        assert table.classes is not None
        size = len(table.encoded), table.encoded, len(table.classes)
        run = run_of(self, shown, device, *size, checkpoint=checkpoint, distributed=distributed)
        free = len(kernels) > 1 and method == AUTO and self.likelihood == AUTO
        stacks = free and not isinstance(likelihood, Ordinal)

        def prepare() -> tuple[list[Prepared], None]:
            return [
                StackedFit(table, space, run) if stacks else TargetFit(table, 0, space, run)
            ], None

        with prepared(table, space, run, shown, prepare) as fits:
            targets, interrupt = fit_all(fits, run)
        kept, rows = KeptRows(table.encoded, table.targets).sample(), len(table.encoded)
        model = GPModel(layout=table.layout, targets=targets, rows=rows, training=kept)
        return self._finish(model, interrupt)

    def _table(self, X: Any, y: Any) -> TrainingTable:
        labels = as_labels(y, len(table := as_inputs(X)))
        purpose = Purpose(targets=labels.codes[:, None], classes=True, kernel=self.kernel)
        layout, encoded, notices = inputs.learn(table, self.categorical, purpose)
        ranks = declared_ranks(y, labels.classes)
        if isinstance(self.likelihood, Likelihood) and ranks and ranks != sorted(ranks):
            raise InputError(
                "A likelihood of your own sees the classes numbered in sorted order, which is not "
                "the one that y declares; give y's codes, counted from 0, as the labels."
            )
        return TrainingTable(
            layout=layout,
            encoded=encoded,
            targets=purpose.targets,
            names=[labels.name],
            classes=labels.classes,
            # Polars has no unordered enumeration, so one says nothing unless an order is asked for.
            ranks=ranks if self.likelihood != AUTO or not isinstance(y, pl.Series) else None,
            notices=notices + missing_target_notices(purpose.targets, [labels.name]),
        )

    def _set_attributes(self, model: GPModel) -> None:
        gp = model.targets[0].gp
        self.kernel_ = copy.deepcopy(gp.kernel).cpu()
        self.likelihood_ = None if gp.likelihood.is_conjugate else copy.deepcopy(gp.likelihood)
