"""A fitted `GPRegressor` as a BoTorch model. It needs the extra `botorch`."""

import math
from typing import Any

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from occamgp.errors import InputError, needing_extra
from occamgp.estimators import inputs
from occamgp.estimators.regressor import GPRegressor
from occamgp.fitted.differentiable import Differentiable

with needing_extra("botorch"):
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior, TransformedPosterior
    from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
    from linear_operator import to_linear_operator

__all__ = ["BoTorchModel"]

_ROUNDING = 1e-13  # of the prior variance; added so that a covariance can be factorised


class BoTorchModel(Model):
    """The posterior of `gp` as it is now, with one output for each target.

    Inputs are in the data's own units, and go by position.
    """

    def __init__(self, gp: GPRegressor) -> None:
        super().__init__()
        if not isinstance(gp, GPRegressor):
            raise InputError(f"BoTorchModel takes a fitted GPRegressor, not {type(gp).__name__}.")
        check_is_fitted(gp)
        if any(
            t.likelihood is not None and math.isnan(t.noise_variance) for t in gp._model.targets
        ):
            raise InputError(
                "BoTorchModel needs noise that adds to the function: Gaussian or Student-t."
            )
        self._layout = gp._model.layout
        self._targets = [Differentiable(predictor) for predictor in gp._predictors]

    @property
    def num_outputs(self) -> int:
        return len(self._targets)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """The joint distribution at each group of q rows of X (..., q, D), differentiable in X."""
        chosen = [self._targets[i] for i in output_indices or range(self.num_outputs)]
        normals = []
        for number, target in enumerate(chosen):
            noise = observation_noise
            if isinstance(noise, Tensor):
                noise = noise.expand(*X.shape[:-1], len(chosen))[..., number]
            normals.append(self._normal(target, X, noise))
        joint = normals[0]
        if len(normals) > 1:
            joint = MultitaskMultivariateNormal.from_independent_mvns(normals)

        def unwarp(draws: Tensor) -> Tensor:
            return torch.stack([t.unwarped(draws[..., i]) for i, t in enumerate(chosen)], dim=-1)

        posterior: Any = GPyTorchPosterior(joint)
        if any(each.target.warp is not None for each in chosen):
            posterior = TransformedPosterior(posterior, sample_transform=unwarp)
        return posterior if posterior_transform is None else posterior_transform(posterior, X)

    def _normal(self, target: Differentiable, X: Tensor, noise: bool | Tensor) -> Any:
        shape = X.shape[:-1]
        x = inputs.encode_tensor(self._layout, X.flatten(end_dim=-2) if shape[1:] else X)
        x = x.to(target.predictor.tiles.device)
        seen = target.inputs(x)
        mean, added = target.mean(seen), _ROUNDING * target.kernel.diag(seen.detach())
        if isinstance(noise, Tensor):
            added = added + noise.flatten().to(added)
        elif noise:
            added = added + target.noise(x, mean)
        covariance = target.covariance(seen.unflatten(0, (-1, shape[-1])))
        covariance = covariance.view(*shape, -1) + torch.diag_embed(added.view(shape))
        return MultivariateNormal(mean.view(shape).to(X), to_linear_operator(covariance.to(X)))
