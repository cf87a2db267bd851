"""The predictions that every regressor makes, and every classifier."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score

from occamgp import checks
from occamgp.conditions import Conditions
from occamgp.errors import InputError, warn
from occamgp.estimators.base import Estimator, Model, by_target
from occamgp.fitted.model import Distribution, Spread, TableModel
from occamgp.fitted.prediction import TAIL_DRIVEN, under
from occamgp.tables.arrays import as_noise, as_targets, in_order
from occamgp.tables.labels import label_array
from occamgp.tables.table import Floats, counted


class Regressing(RegressorMixin, Estimator[Model]):
    def _new_rows(
        self, X: Any, noise_variance: ArrayLike | None, *, noisy: bool
    ) -> tuple[Any, Floats | None]:
        """Encoded, and their known noise (n, T). `noisy` says whether the answer depends on it."""
        encoded, model = self._encoded(X), self.model_
        if noise_variance is not None:
            names = model.target_names
            needed = np.ones((len(encoded), len(names)), dtype=bool)
            return encoded, as_noise(in_order(noise_variance, names), needed)
        if noisy and isinstance(model, TableModel) and model.has_row_noises:
            warn(
                "Each training row had its own known noise, so their mean is used for the new "
                "rows; pass noise_variance, or latent=True for the function alone."
            )
        return encoded, None

    def _predictives(
        self,
        X: Any,
        spread: Spread,
        latent: bool,
        noise_variance: ArrayLike | None,
        exposure: ArrayLike | None,
        trials: ArrayLike | None,
    ) -> Iterator[Distribution]:
        latent = checks.switch("latent", latent)
        encoded, known = self._new_rows(X, noise_variance, noisy=bool(spread) and not latent)
        conditions = Conditions.of(np.ones(len(encoded), bool), exposure=exposure, trials=trials)
        found = self.model_.predictives(encoded, spread, latent=latent, known=known)
        return (under(conditions, each) for each in found)

    def predict(
        self,
        X: Any,
        *,
        return_std: bool = False,
        return_cov: bool = False,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
    ) -> Any:
        """The predicted mean (n,) at the inputs X (n, D).

        Args:
            return_std: Also return the standard deviations (n,).
            return_cov: Also return the covariance (n, n), for at most 20,000 rows.
            latent: Describe the function itself, and not a new observation with its noise.
            noise_variance: That of the new observations, if it is known: one number, or (n,).
            exposure, trials: What the counts are out of. Otherwise they are of one unit or trial.

        Of the estimators for numbers, only `GPRegressor` takes `return_cov` and the last three.
        """
        if return_std and return_cov:
            raise InputError("Ask for return_std or return_cov, not both.")
        if not return_cov and noise_variance is exposure is trials is None:
            quick = self.model_.one_row(X, std=return_std, latent=latent)
            if quick is not None:
                return quick
        return_std = checks.switch("return_std", return_std)
        spread: Spread = "covariance" if return_cov else "variance" if return_std else None
        found = []
        for each in self._predictives(X, spread, latent, noise_variance, exposure, trials):
            found.append(each.moments())
            if count := int(each.tail_driven(found[-1][0]).sum()):
                warn(f"In {counted(count, 'row')} {TAIL_DRIVEN}.")
        mean, second = map(by_target, zip(*found, strict=True))
        return mean if spread is None else (mean, second)

    def predict_quantiles(
        self,
        X: Any,
        quantiles: ArrayLike,
        *,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
    ) -> Any:
        """For Q `quantiles`, the values (n, Q) below which they lie; (n,) for a single number.

        The other arguments are those of `predict`.
        """
        wanted = checks.probabilities("quantiles", quantiles)
        found = self._predictives(X, "variance", latent, noise_variance, exposure, trials)
        return by_target(
            [each.quantiles(wanted.ravel()).reshape(-1, *wanted.shape) for each in found]
        )

    def predict_interval(
        self,
        X: Any,
        *,
        level: float = 0.95,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
    ) -> tuple[Floats, Floats]:
        """The central interval (low, high), each (n,), that holds `level` of the probability.

        The other arguments are those of `predict`.
        """
        wanted = checks.interval_ends(level)
        found = self._predictives(X, "variance", latent, noise_variance, exposure, trials)
        ends = by_target([each.quantiles(wanted) for each in found])
        return ends[:, 0], ends[:, 1]

    def _targets_like(self, y: Any, count: int) -> Floats:
        """(count, T) in the order of the model's own."""
        model, names = self.model_, self.model_.target_names
        kept = model.training if isinstance(model, TableModel) else None
        targets = as_targets(in_order(y, names), count, None if kept is None else kept.targets)[0]
        if targets.shape[1] != len(names):
            raise InputError(f"y has {targets.shape[1]} targets but the model has {len(names)}.")
        return targets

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


class Classifying(ClassifierMixin, Estimator[Model]):
    """What follows from a classifier's probabilities."""

    def predict_proba(self, X: Any) -> Floats:
        """(n, classes) the probabilities at the inputs, in the order of `classes_`."""
        return self.model_.probabilities(self._encoded(X))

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
