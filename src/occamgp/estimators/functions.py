"""What `GPRegressor` can tell of the function: joint draws, gradients and certificates."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from occamgp import checks
from occamgp.algebra.certificates import certify
from occamgp.errors import InputError
from occamgp.estimators.base import by_target
from occamgp.estimators.predicting import Regressing
from occamgp.fitted.differentiable import gradients_of
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.paths import MixturePaths
from occamgp.fitted.target import TargetModel
from occamgp.fitted.training_rows import TrainingRows, training_rows
from occamgp.inference.costs import affords_products
from occamgp.likelihoods import warps
from occamgp.runtime import threads
from occamgp.selection.solvers import solver_for
from occamgp.tables import inputs
from occamgp.tables.layout import CATEGORY, UNUSED, Layout
from occamgp.tables.table import Floats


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

    def __init__(self, layout: Layout, paths: list[MixturePaths]) -> None:
        self._layout, self._paths = layout, paths

    def __call__(self, X: Any) -> Any:
        if isinstance(X, torch.Tensor):
            return self._at(inputs.encode_tensor(self._layout, X))
        return self._at(torch.tensor(inputs.encode(self._layout, X))).numpy()

    def _at(self, x: torch.Tensor) -> torch.Tensor:
        found = [paths(x) for paths in self._paths]
        return found[0] if len(found) == 1 else torch.stack(found, dim=1)


def _as_observed(found: Floats, target: TargetModel) -> Floats:
    """(4, n) the fields of `Certified` in the target's units, from those for the Gaussian.

    A warp is monotone, so each node of its quadrature lies between the images of its own limits.
    """
    mean, variance, error, variance_error = found
    if (warp := target.warp) is not None:
        (nodes, weights), signs = warps.quadrature(), np.array([-1.0, 1.0])[:, None]
        deviation = np.sqrt(variance.clip(min=0))
        widest = np.abs(np.sqrt((variance + signs * variance_error).clip(min=0)) - deviation).max(0)
        centres = mean[:, None] + deviation[:, None] * nodes
        reach, values = error[:, None] + widest[:, None] * np.abs(nodes), warp.inverse(centres)
        moved = np.abs(warp.inverse(centres + signs[..., None] * reach) - values).max(axis=0)
        mean, error, shifted = values @ weights, moved @ weights, np.sqrt(moved**2 @ weights)
        variance = (values - mean[:, None]) ** 2 @ weights
        variance_error = shifted * (2 * np.sqrt(variance) + shifted)  # a deviation is a norm
    return np.array([np.maximum(mean, target.least), variance, error, variance_error])


def _certified(rows: TrainingRows, encoded: Floats, tolerance: float) -> Floats:
    """(4, n) the fields of `Certified`. A mixture's follow from those of its components."""
    if not affords_products(rows.model, rows.policy, exactly=True):
        raise InputError(
            "A certificate multiplies by all of K, which takes too long for "
            f"{len(rows.model):,} distinct rows; use predict, or fit fewer rows."
        )
    seen, weights, found = rows.target.features.inputs(encoded), [], []
    for weight, each in rows.parts():
        points = each.model.tiles.points(torch.from_numpy(seen).to(rows.device))
        solver = solver_for(each.model, each.target.function, rows.policy)
        found.append(certify(solver, points, tolerance).cpu().numpy())
        found[-1][0] += each.target.gp.mean.at(seen)
        found[-1][2] += np.spacing(np.abs(found[-1][0]))
        found[-1] = _as_observed(found[-1], each.target)
        weights.append(weight)
    means, variances, errors, variance_errors = np.stack(found, axis=1)
    if len(found) == 1:
        return np.asarray(found[0])
    # The spread of the means is a norm, so their errors move it by no more than their own.
    between, moved = np.sqrt(weights @ (means - weights @ means) ** 2), np.sqrt(weights @ errors**2)
    error = weights @ variance_errors + moved * (2 * between + moved)
    return np.array([weights @ means, weights @ variances + between**2, weights @ errors, error])


class OfFunctions(Regressing[GPModel]):
    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        *,
        random_state: int | np.random.RandomState | None = 0,
        latent: bool = False,
        noise_variance: ArrayLike | None = None,
        exposure: ArrayLike | None = None,
        trials: ArrayLike | None = None,
    ) -> Floats:
        """Joint draws (n, n_samples), or (n, T, n_samples), of new observations or the function.

        It takes at most 20,000 rows. The other arguments are those of `predict`.
        """
        n_samples = checks.count("n_samples", n_samples, least=1)
        generator = np.random.default_rng(checks.seed_from(random_state))
        if (model := self.model_).is_related and exposure is trials is None:
            encoded, known = self._new_rows(X, noise_variance, noisy=not latent)
            values = model.across_targets(encoded, latent=latent, known=known).samples(
                generator, n_samples
            )
            return np.stack(np.split(values, len(model.targets)), axis=1)
        found: Any = self._predictives(X, "covariance", latent, noise_variance, exposure, trials)
        draws = [each.samples(generator, n_samples) for each in found]
        return draws[0] if len(draws) == 1 else np.stack(draws, axis=1)

    def sample_functions(
        self, n_samples: int = 1, *, random_state: int | np.random.RandomState | None = 0
    ) -> SampledFunctions:
        """Draws of the function itself, which can be evaluated anywhere and differentiated.

        Returns:
            A function from X to (n, n_samples). Given a tensor, it returns a differentiable one. A
            tensor's columns go by position, with dates as days since 1970, and its categories must
            be numbers.
        """
        layout, n_samples = self.model_.layout, checks.count("n_samples", n_samples, least=1)
        generator = np.random.default_rng(checks.seed_from(random_state))
        # Related targets are one function, so each takes the same random numbers.
        own = copy.deepcopy if self.model_.is_related else lambda same: same
        paths = [MixturePaths(each, n_samples, own(generator)) for each in self.model_.predictors]
        return SampledFunctions(layout, paths)

    def predict_joint(self, X: Any, *, latent: bool = False) -> tuple[Floats, Floats]:
        """The means (n, T), and the covariance (n, T, n, T) over both the rows and the targets."""
        model, latent = self.model_, checks.switch("latent", latent)
        encoded, count = self._new_rows(X, None, noisy=not latent)[0], len(model.targets)
        if model.is_related:
            mean, covariance = model.across_targets(encoded, latent=latent, known=None).moments()
        else:
            found = [
                each.moments() for each in model.predictives(encoded, "covariance", latent=latent)
            ]
            mean, covariance = np.hstack([m for m, _ in found]), block_diag(*(c for _, c in found))
        shape = count, len(encoded)
        return mean.reshape(shape).T, covariance.reshape(*shape, *shape).transpose(1, 0, 3, 2)

    def predict_gradient(self, X: Any, *, return_std: bool = False, latent: bool = False) -> Any:
        """The derivatives (n, D) by the inputs of `predict`'s mean, and if asked of its std.

        They are NaN for a category, a column that is left out, and a row that lacks a number.
        """
        layout = self.model_.layout
        for target in self.model_.targets:
            unknown = target.has_own_likelihood or (return_std and target.link is not None)
            if not target.is_gaussian and unknown and not latent:
                raise InputError(
                    "Under this likelihood that gradient is only the function's; pass latent=True."
                )
        encoded = self._encoded(X)
        unordered = np.array([column.kind in (CATEGORY, UNUSED) for column in layout.columns])
        undefined = unordered | np.isnan(encoded[:, ~unordered]).any(axis=1, keepdims=True)
        found = by_target(
            [
                np.where(
                    undefined, np.nan, gradients_of(each, encoded, std=return_std, latent=latent)
                )
                for each in self.model_.predictors
            ]
        )
        return tuple(found) if return_std else found[0]

    def predict_certified(self, X: Any, *, tolerance: float = 0.01) -> Certified:
        """The function's mean and variance, each within a proven limit of the exact GP's.

        It solves until the limits are `tolerance` times the std, and times the variance.

        Returns:
            An object with `mean`, `variance`, `mean_error` and `variance_error`, each (n,).
        """
        model, tolerance = self.model_, checks.share("tolerance", tolerance)
        encoded = self._encoded(X)
        with threads.team():
            found = [
                _certified(each, encoded, tolerance) for each in training_rows(model, self.policy)
            ]
        mean, variance, mean_error, variance_error = by_target(found)
        return Certified(
            mean=mean, variance=variance, mean_error=mean_error, variance_error=variance_error
        )
