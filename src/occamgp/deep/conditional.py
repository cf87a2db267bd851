"""A GP seen through inducing points, with gradients for its inputs and those points too."""

from collections.abc import Callable

import torch
from torch import Tensor

from occamgp.gp.projection import JITTERS
from occamgp.kernels import Kernel, SquaredExponential
from occamgp.linalg import dense
from occamgp.linalg.pivoted import greedy_pivots
from occamgp.tiles.orbits import base_kernel

_JITTER = JITTERS[-1]  # fixed, as points that move may come as close as they like


def covariance(kernel: Kernel, a: Tensor, b: Tensor) -> Tensor:
    """(..., A, B) for points a (..., A, D), and b (B, D) or (S, B, D)."""
    if type(kernel) is SquaredExponential:
        inverse, centre = torch.exp(-kernel.log_lengthscale), b.detach().mean(dim=-2, keepdim=True)
        unit = base_kernel((a - centre) * inverse, (b - centre) * inverse)
        return unit * kernel.log_variance.exp()
    if b.ndim == 2:
        return kernel.forward(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])
    return torch.stack([kernel.forward(*pair) for pair in zip(a, b, strict=True)])


def variances(kernel: Kernel, a: Tensor) -> Tensor:
    return kernel.diag(a.flatten(0, -2)).view(a.shape[:-1])


def factorised(own: Tensor) -> Tensor:
    """L (..., M, M). The jitter makes the inducing values noisy, so the bound still holds."""
    jitter = torch.diag_embed(_JITTER * own.diagonal(dim1=-2, dim2=-1))
    return dense.differentiable_cholesky(own + jitter)


def projected(factor: Tensor, cross: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """Features L^-1 k(Z, x) (S, n, M), and what they leave of the `prior` variance (S, n, 1)."""
    rows = cross.flatten(0, -2) if factor.ndim == 2 else cross
    features = dense.whiten(factor, rows).view(cross.shape)
    return features, (prior - features.square().sum(dim=-1)).clamp(min=0)[..., None]


def chosen_rows(
    entries: Callable[[Tensor, Tensor], Tensor], diagonal: Tensor, count: int
) -> tuple[Tensor, int]:
    """`count` numbers of shuffled rows, and how many of the first ones are distinct pivots."""
    pivots = greedy_pivots(entries, diagonal, count, _JITTER, (2 * count, round(0.9 * count)))
    everyone = torch.arange(len(diagonal), device=diagonal.device)
    others = everyone[~torch.isin(everyone, pivots)]
    return torch.cat([pivots, others, everyone.repeat(count // len(everyone))])[:count], len(pivots)
