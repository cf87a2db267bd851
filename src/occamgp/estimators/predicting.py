"""The estimator's methods for new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from occamgp import checks, rows
from occamgp.auto.inference import affords_products
from occamgp.auto.solvers import solver_for
from occamgp.errors import InputError, warn
from occamgp.estimators import inputs
from occamgp.estimators.base import HoldsModel, by_target, column_of
from occamgp.fitted.differentiable import Differentiable
from occamgp.fitted.paths import Paths
from occamgp.fitted.prediction import TAIL_DRIVEN, Predictive, Spread
from occamgp.fitted.training_rows import training_rows
from occamgp.gp.certificates import certify
from occamgp.tables.arrays import as_noise, in_order
from occamgp.tables.layout import CATEGORY, UNUSED, Layout
from occamgp.tables.table import Floats, counted

_MOST_JOINT_ROWS = 20_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Certified:
    """The function's mean and variance (n,), and proven limits on their distance from exact."""

    mean: Floats
    variance: Floats
    mean_error: Floats
    variance_error: Floats


class SampledFunctions:
    """Call it on rows (n, D) for the same draws' values (n, n_samples), or (n, T, n_samples).

    A tensor gives a differentiable tensor, and anything else an array.
    """

    def __init__(self, layout: Layout, paths: list[Paths]) -> None:
        self._layout, self._paths = layout, paths

    def __call__(self, X: Any) -> Any:
        if isinstance(X, torch.Tensor):
            return self._at(inputs.encode_tensor(self._layout, X))
        return self._at(torch.tensor(inputs.encode(self._layout, X))).numpy()

    def _at(self, x: torch.Tensor) -> torch.Tensor:
        found = [paths(x) for paths in self._paths]
        return found[0] if len(found) == 1 else torch.stack(found, dim=1)


class Predicting(HoldsModel):
    def _predictives(
        self, X: Any, spread: Spread, latent: bool, noise_variance: ArrayLike | None
    ) -> Iterator[Predictive]:
        encoded, targets = inputs.encode(self._fitted().layout, X), self._model.targets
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
        elif spread and not latent and any(each.typical_noise for each in self._predictors):
            warn(
                "Each training row had its own known noise, so their mean is used for the new "
                "rows; pass noise_variance, or latent=True for the function alone."
            )
        return (
            predictor.predictive(encoded, spread, latent=latent, known=column_of(known, i))
            for i, predictor in enumerate(self._predictors)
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
        if not return_cov and noise_variance is None and len(self._fitted().targets) == 1:
            row, first = inputs.plain_row(self._model.layout, X), self._predictors[0]
            quick = None if row is None else first.one_row(row, std=return_std, latent=latent)
            if quick is not None:
                return quick
        spread: Spread = "covariance" if return_cov else "variance" if return_std else None
        found = []
        for each in self._predictives(X, spread, latent, noise_variance):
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
    ) -> Any:
        """(n, Q) values below which each of Q probabilities lies; (n,) for a single number."""
        wanted = checks.probabilities("quantiles", quantiles)
        found = self._predictives(X, "variance", latent, noise_variance)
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
    ) -> tuple[Floats, Floats]:
        """The central interval (low, high), each (n,), that holds `level` of the probability."""
        wanted = checks.interval_ends(level)
        found = self._predictives(X, "variance", latent, noise_variance)
        ends = by_target([each.quantiles(wanted) for each in found])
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
        n_samples = checks.count("n_samples", n_samples, least=1)
        generator = np.random.default_rng(checks.seed_from(random_state))
        found = self._predictives(X, "covariance", latent, noise_variance)
        draws = [each.samples(generator, n_samples) for each in found]
        return draws[0] if len(draws) == 1 else np.stack(draws, axis=1)

    def sample_functions(
        self, n_samples: int = 1, *, random_state: int | np.random.RandomState | None = 0
    ) -> SampledFunctions:
        """Draws of the function itself, which can be evaluated anywhere and differentiated."""
        layout, n_samples = self._fitted().layout, checks.count("n_samples", n_samples, least=1)
        generator = np.random.default_rng(checks.seed_from(random_state))
        return SampledFunctions(
            layout, [Paths(each, n_samples, generator) for each in self._predictors]
        )

    def predict_gradient(self, X: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """The derivatives (n, D) by the inputs of `predict`'s mean, and if asked of its std.

        They are NaN for a category, a column that is left out, and a row that lacks a number.
        """
        layout = self._fitted().layout
        for target in self._model.targets:
            unknown = target.has_own_likelihood or (return_std and target.link is not None)
            if target.likelihood is not None and unknown and not latent:
                raise InputError(
                    "Under this likelihood that gradient is only the function's; pass latent=True."
                )
        encoded = inputs.encode(layout, X)
        unordered = np.array([column.kind in (CATEGORY, UNUSED) for column in layout.columns])
        undefined = unordered | np.isnan(encoded[:, ~unordered]).any(axis=1, keepdims=True)
        found = by_target(
            [
                np.where(
                    undefined, np.nan, smooth.gradients(encoded, std=return_std, latent=latent)
                )
                for smooth in map(Differentiable, self._predictors)
            ]
        )
        return tuple(found) if return_std else found[0]

    def predict_certified(self, X: Any, *, tolerance: float = 0.01) -> Certified:
        """The function's mean and variance, each within a proven limit of the exact GP's.

        It solves until the limits are `tolerance` times the std, and times the variance.
        """
        model, tolerance = self._fitted(), checks.share("tolerance", tolerance)
        if any(target.warp is not None for target in model.targets):
            raise InputError(
                "Limits are proven for a Gaussian, which a warp bends; fit warp_(y) without a "
                "warp, and certify that."
            )
        encoded, found = inputs.encode(model.layout, X), []
        with rows.team():
            for predictor, each in zip(self._predictors, training_rows(model), strict=True):
                if not affords_products(each.model):
                    raise InputError(
                        "A certificate multiplies by all of K, which takes too long for "
                        f"{len(each.model):,} distinct rows; use predict, or fit fewer rows."
                    )
                points = each.model.tiles.points(predictor.inputs(encoded))
                solver = solver_for(each.model, each.target.posterior)
                found.append(certify(solver, points, tolerance).cpu().numpy())
                found[-1][0] += each.target.mean
                found[-1][2] += np.spacing(np.abs(found[-1][0]))
        mean, variance, mean_error, variance_error = by_target(found)
        return Certified(
            mean=mean, variance=variance, mean_error=mean_error, variance_error=variance_error
        )
