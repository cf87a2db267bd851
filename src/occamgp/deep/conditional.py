"""A GP seen through inducing points, with gradients for its inputs and those points too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from occamgp.algebra.projection import JITTERS, through_factor
from occamgp.kernels import Kernel, SquaredExponential
from occamgp.kernels.geometry import Geometry
from occamgp.numerics import dense
from occamgp.numerics.pivoted import greedy_pivots
from occamgp.tiles.orbits import base_kernel

_JITTER = JITTERS[-1]  # fixed, as points that move may come as close as they like


def covariance(kernel: Kernel, a: Tensor, b: Tensor) -> Tensor:
    """(..., A, B) for points a (..., A, D), and b (B, D) or (S, B, D)."""
    if type(kernel) is SquaredExponential and kernel.geometry == Geometry():
        inverse, centre = torch.exp(-kernel.log_lengthscale), b.detach().mean(dim=-2, keepdim=True)
        unit = base_kernel((a - centre) * inverse, (b - centre) * inverse)
        is_unit = not (kernel.log_variance.requires_grad or kernel.log_variance)
        return unit if is_unit else unit * kernel.log_variance.exp()
    if b.ndim == 2:
        return kernel.forward(a.flatten(0, -2), b).reshape(*a.shape[:-1], -1)
    return torch.stack([kernel.forward(*pair) for pair in zip(a, b, strict=True)])


def variances(kernel: Kernel, a: Tensor) -> Tensor:
    return kernel.diag(a.flatten(0, -2)).view(a.shape[:-1])


def factorised(own: Tensor) -> Tensor:
    """L (..., M, M). The jitter makes the inducing values noisy, so the bound still holds."""
    jitter = torch.diag_embed(_JITTER * own.diagonal(dim1=-2, dim2=-1))
    return dense.differentiable_cholesky(own + jitter)


def whitened(factor: Tensor, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Features L^-1 k(Z, x) (S, n, M), and what they leave of the `prior` variance (S, n, 1)."""
    features = torch.linalg.solve_triangular(factor.mT, cross, upper=True, left=False)
    return features, (prior - (features * features).sum(dim=-1)).clamp(min=0)[..., None]


class _Projected(torch.autograd.Function):
    """The features and their squared lengths, with a third of autograd's work for the gradient."""

    @staticmethod
    def forward(context: Any, own: Tensor, cross: Tensor) -> tuple[Tensor, Tensor]:
        jittered = own.detach().clone(memory_format=torch.contiguous_format)
        jittered.diagonal().mul_(1 + _JITTER)
        factor = dense.cholesky(jittered)
        features = dense.solve_rows(factor, cross.detach().clone())
        context.save_for_backward(factor, features)
        return features, torch.linalg.vector_norm(features, dim=1).square_()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, by_features: Tensor, by_squares: Tensor) -> tuple[Tensor, Tensor]:
        factor, features = (each.detach() for each in context.saved_tensors)
        by_features = torch.addcmul(by_features, features, by_squares[:, None], value=2)
        inverse, core = dense.inverse_factor(factor), dense.matmul(by_features.T, features)
        by_own = through_factor(dense.mirrored(core).mul_(-0.5), inverse, _JITTER)
        return by_own, dense.times_lower(by_features.contiguous(), inverse)


def projected(own: Tensor, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """As `whitened`, from Kuu (M, M) itself, where its factor is not otherwise needed."""
    features, squares = _Projected.apply(own, cross.flatten(0, -2))
    return features.view(cross.shape), (prior - squares.view(prior.shape)).clamp(min=0)[..., None]


def chosen_rows(
    entries: Callable[[Tensor, Tensor], Tensor], diagonal: Tensor, count: int
) -> tuple[Tensor, int]:
    """`count` numbers of shuffled rows, and how many of the first ones are distinct pivots."""
    entries = torch.no_grad()(entries)  # other threads call it
    pivots = greedy_pivots(entries, diagonal, count, _JITTER, (2 * count, round(0.9 * count)))
    everyone = torch.arange(len(diagonal), device=diagonal.device)
    others = everyone[~torch.isin(everyone, pivots)]
    return torch.cat([pivots, others, everyone.repeat(count // len(everyone))])[:count], len(pivots)
