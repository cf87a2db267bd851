"""A fitted `GPRegressor` as a BoTorch model. It needs the extra `botorch`."""

import copy
import math
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from occamgp.errors import InputError, needing_extra
from occamgp.estimators.regressor import GPRegressor
from occamgp.fitted.differentiable import Differentiable
from occamgp.likelihoods import warps
from occamgp.tables import inputs

with needing_extra("botorch"):
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior, TransformedPosterior
    from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
    from linear_operator import to_linear_operator

__all__ = ["BoTorchModel"]

_ROUNDING = 1e-13  # of the prior variance; added so that a covariance can be factorised


class _Posterior(GPyTorchPosterior):
    """GPyTorch raises any variance to 1e-10, which suits only targets that are standardised."""

    @property
    def variance(self) -> Tensor:
        joint = self.distribution
        found: Tensor = joint.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)
        found = found.clamp(min=torch.finfo(found.dtype).tiny)
        if not isinstance(joint, MultitaskMultivariateNormal):
            return found.expand(joint.mean.shape)[..., None]
        rows, outputs = joint.mean.shape[-2:]
        if joint._interleaved:
            return torch.unflatten(found, -1, (rows, outputs))
        return torch.unflatten(found, -1, (outputs, rows)).mT


class _Given(NamedTuple):
    """Further observations: inputs (..., n, D), and before any warp is undone (..., n, T)."""

    inputs: Tensor
    targets: Tensor
    noises: Tensor


def _together(normals: list[Any]) -> Any:
    return MultitaskMultivariateNormal.from_independent_mvns(normals) if normals[1:] else normals[0]


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """The rows of two batches of matrices."""
    shape = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([each.expand(*shape, -1, -1) for each in (first, second)], dim=-2)


class BoTorchModel(Model):
    """The posterior of `gp` as it is now, with one output for each target.

    Inputs are in the data's own units, and go by position. A mixture becomes the Gaussian
    with the same mean and covariance. The noise must be Gaussian or Student-t.
    """

    def __init__(self, gp: GPRegressor) -> None:
        super().__init__()
        if not isinstance(gp, GPRegressor):
            raise InputError(f"BoTorchModel takes a fitted GPRegressor, not {type(gp).__name__}.")
        if any(math.isnan(target.noise_variance) for target in gp.model_.targets):
            raise InputError(
                "BoTorchModel needs noise that adds to the function: Gaussian or Student-t."
            )
        self._layout = gp.model_.layout
        self._targets = [
            [(weight, Differentiable(each)) for weight, each in predictor.parts]
            for predictor in gp.model_.predictors
        ]
        self.given: _Given | None = None

    @property
    def num_outputs(self) -> int:
        return len(self._targets)

    @property
    def batch_shape(self) -> torch.Size:
        if self.given is None:
            return torch.Size()
        return torch.Size(torch.broadcast_shapes(*(each.shape[:-2] for each in self.given)))

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """The joint distribution at each group of q rows of X (..., q, D), differentiable in X."""
        indices = list(output_indices or range(self.num_outputs))
        chosen = [self._targets[i][0][1] for i in indices]
        noises: Any = [observation_noise is True] * len(chosen)
        if isinstance(given := observation_noise, Tensor):
            # BoTorch gives a column for each of the model's outputs, whichever are asked for.
            given = given[..., indices] if given.shape[-1:] == (self.num_outputs,) else given
            noises = given.expand(*X.shape[:-1], len(chosen)).unbind(-1)
        normals = [self._normal(i, X, noise) for i, noise in zip(indices, noises, strict=True)]
        joint = _together(normals)

        def unwarp(draws: Tensor) -> Tensor:
            return torch.stack([t.unwarped(draws[..., i]) for i, t in enumerate(chosen)], dim=-1)

        posterior: Any = _Posterior(joint)
        if any(each.target.warp is not None for each in chosen):
            nodes, weights = (X.new_tensor(each) for each in warps.quadrature())

            def moment(mean: Tensor, variance: Tensor, power: int = 1) -> Tensor:
                values = unwarp(mean + variance.sqrt() * nodes.view(-1, *[1] * mean.ndim))
                centre = values.movedim(0, -1) @ weights
                return centre if power == 1 else (values - centre).square().movedim(0, -1) @ weights

            posterior = TransformedPosterior(posterior, unwarp, moment, partial(moment, power=2))
        if posterior_transform is not None:
            posterior = posterior_transform(posterior, X)
        plain = type(posterior) is GPyTorchPosterior
        return _Posterior(posterior.distribution) if plain else posterior

    def _moments(self, index: int, X: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of one target at X (..., q, D): the function's mean and covariance, and the noise."""
        shape, (_, first) = X.shape[:-1], self._targets[index][0]
        x = inputs.encode_tensor(self._layout, X.reshape(-1, X.shape[-1]))
        seen, means = first.inputs(x := x.to(first.predictor.tiles.device)), []
        within, noise = x.new_zeros(*shape, shape[-1]), x.new_zeros(shape)
        for weight, each in self._targets[index]:
            means.append(each.mean(seen))
            own = each.covariance(seen.unflatten(0, (-1, shape[-1]))).view(*shape, -1)
            rounding = _ROUNDING * each.kernel.diag(seen.detach()).view(shape)
            within = within + weight * (own + rounding.diag_embed())
            noise = noise + weight * each.noise(x, means[-1]).view(shape)
        weights = x.new_tensor([weight for weight, _ in self._targets[index]])
        each_mean = torch.stack(means, dim=-1).view(*shape, -1)
        steps = each_mean - (mean := each_mean @ weights)[..., None]
        return mean.to(X), (within + (steps * weights) @ steps.mT).to(X), noise.to(X)

    def _normal(self, index: int, X: Tensor, noise: bool | Tensor) -> Any:
        given, count = self.given, X.shape[-2]
        mean, covariance, own = self._moments(
            index, X if given is None else _joined(X, given.inputs)
        )
        if given is not None:
            noisy = covariance[..., count:, count:] + given.noises[..., index].diag_embed()
            gain = torch.linalg.solve(noisy, covariance[..., count:, :count]).mT
            misfit = given.targets[..., index] - mean[..., count:]
            mean = mean[..., :count] + (gain @ misfit[..., None])[..., 0]
            covariance = covariance[..., :count, :count] - gain @ covariance[..., count:, :count]
            covariance = ((covariance + covariance.mT) / 2).expand(*mean.shape, count)
        if noise is not False:
            covariance = covariance + (own[..., :count] if noise is True else noise).diag_embed()
        return MultivariateNormal(mean, to_linear_operator(covariance))

    def _given_also(self, X: Tensor, seen: Tensor, noise: Tensor | None) -> Self:
        if noise is None:
            noise = torch.stack([self._moments(i, X)[2] for i in range(self.num_outputs)], dim=-1)
        more, other = (
            _Given(X, seen, noise.expand(*noise.shape[:-2], *seen.shape[-2:])),
            copy.copy(self),
        )
        other.given = more if self.given is None else _Given(*map(_joined, self.given, more))
        return other

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **options: Any
    ) -> Self:
        """A model that has also seen Y (..., n, T) at X (..., n, D). Nothing is fitted again."""
        warps = [each[0][1].target.warp for each in self._targets]
        columns = [
            y if warp is None else y.new_tensor(warp(y.detach().cpu().numpy()))
            for warp, y in zip(warps, Y.unbind(-1), strict=True)
        ]
        return self._given_also(X, torch.stack(columns, dim=-1), noise)

    def fantasize(
        self, X: Tensor, sampler: Any, observation_noise: Tensor | None = None, **options: Any
    ) -> Self:
        """A batch of models, each of which has seen one of the `sampler`'s draws at X."""
        noises: Any = [True] * self.num_outputs
        if observation_noise is not None:
            observation_noise = observation_noise.expand(*X.shape[:-1], self.num_outputs)
            noises = observation_noise.unbind(-1)
        joint = _together([self._normal(i, X, noise) for i, noise in enumerate(noises)])
        return self._given_also(X, sampler(_Posterior(joint)), observation_noise)
