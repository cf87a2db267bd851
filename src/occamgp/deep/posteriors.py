"""Gaussian posteriors over whitened values v (M, C), whose prior is standard normal.

Each gives the `moments` of a v for features a (..., n, M), and its `divergence` from the prior.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from occamgp.algebra.natural import Gaussians, site_shares
from occamgp.numerics import dense

_FIRST_SCALE = 0.03  # a hidden layer that starts as unsure as its prior hides the signal
_MOST_UNTIED = 2**18  # entries of the outputs' covariances


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64)


class LearnedPosterior(nn.Module):
    """For gradient ascent. Output c has the covariance U diag(s_c^2) U'.

    The unit triangle U is shared, so that all outputs together cost little more than one.
    """

    def __init__(self, size: int, outputs: int) -> None:
        super().__init__()
        self.means, self.mixing = (
            nn.Parameter(zeros(size, outputs)),
            nn.Parameter(zeros(size, size)),
        )
        self.log_scales = nn.Parameter(zeros(size, outputs) + math.log(_FIRST_SCALE))

    def _triangle(self) -> Tensor:
        above = self.mixing.triu(1).div_(len(self.mixing) ** 0.5)  # so Adam's steps suit any size
        return above.fill_diagonal_(1.0)

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mixed = features @ self._triangle()
        return features @ self.means, (mixed * mixed) @ torch.exp(2 * self.log_scales)

    def divergence(self) -> Tensor:
        traces = self._triangle().square().sum(dim=0) @ torch.exp(2 * self.log_scales)
        squares = traces.sum() + self.means.square().sum() - self.means.numel()
        return squares / 2 - self.log_scales.sum()


class _Moments(torch.autograd.Function):
    """Of features (n, M) under a fixed q, by triangular products."""

    @staticmethod
    def forward(context: Any, features: Tensor, q: Gaussians) -> tuple[Tensor, Tensor]:
        features, context.q = features.detach(), q
        context.solved = [dense.solve_rows(factor, features.clone()) for factor in q.factors]
        lengths = [torch.linalg.vector_norm(each, dim=1) for each in context.solved]
        return features @ q.means, torch.stack(lengths, dim=1).square_()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, by_mean: Tensor, by_variance: Tensor) -> tuple[Tensor, None]:
        found = by_mean @ context.q.means.T
        for solved, inverse, weights in zip(
            context.solved, context.q.inverses, 2 * by_variance.T, strict=True
        ):
            found += dense.times_lower(solved * weights[:, None], inverse)
        return found, None


class NaturalPosterior(nn.Module):
    """For natural gradients. Outputs share one covariance where their own would be dear."""

    natural: Tensor

    def __init__(self, size: int, outputs: int) -> None:
        super().__init__()
        grams = outputs if outputs * size**2 <= _MOST_UNTIED else 1
        self.register_buffer("natural", zeros(grams, size + outputs // grams, size))
        self._factored: tuple[Gaussians, int] | None = None

    @property
    def _q(self) -> Gaussians:
        held, natural = self._factored, self.natural
        # Loading a state changes the buffer in place, and moving to a device replaces it.
        if held is None or held[0].natural is not natural or held[1] != natural._version:
            held = self._factored = Gaussians(natural), natural._version
        return held[0]

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = _Moments.apply(features.flatten(0, -2), self._q)
        shape = (*features.shape[:-1], mean.shape[1])
        return mean.view(shape), variance.expand_as(mean).reshape(shape)

    def divergence(self) -> Tensor:
        return self.natural.new_tensor(self._q.divergence)

    @torch.no_grad()
    def step(self, features: Tensor, slopes: Tensor, precisions: Tensor, length: float) -> None:
        """From the bound's slopes (n, C) by the means, and -2 times those by the variances."""
        if len(self.natural) == 1:
            precisions = precisions.mean(dim=1, keepdim=True)
        shifts = slopes + precisions * (features @ self._q.means)
        target = site_shares(features.contiguous(), precisions, shifts)
        target[:, : features.shape[1]].tril_()
        self.natural = target.lerp_(self.natural, 1 - length)


class Regressed:
    """The posterior after seeing `targets` (U, C) at `features` (S, U, M), with `precisions` (U,).

    Ober and Aitchison (2021), Global inducing point variational posteriors.
    """

    def __init__(self, features: Tensor, targets: Tensor, precisions: Tensor) -> None:
        weighted = features.mT * precisions
        identity = torch.eye(features.shape[-1]).to(features)
        self._precision = weighted @ features + identity
        self._factor = dense.differentiable_cholesky(self._precision)
        self._inverse = torch.linalg.solve_triangular(self._factor, identity, upper=False)
        self.means = self._inverse.mT @ (self._inverse @ (weighted @ targets))

    def moments(self, features: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = features @ self.means, (features @ self._inverse.mT).square().sum(-1, True)
        return mean, variance.expand_as(mean)

    def divergence(self) -> Tensor:
        size, outputs = self.means.shape[-2:]
        logdet = 2 * self._factor.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1)
        spread = self._inverse.square().sum(dim=(-2, -1)) + logdet - size
        found: Tensor = (outputs * spread + self.means.square().sum(dim=(-2, -1))) / 2
        return found

    def drawn(self, noise: Tensor) -> Tensor:
        found: Tensor = self.means + self._inverse.mT @ noise
        return found

    def diluted(self, log_odds: Tensor, noise: Tensor, more_noise: Tensor) -> tuple[Tensor, Tensor]:
        """A draw and the divergence, once each output's covariance is moved towards the prior's.

        `log_odds` (C,) are those of the prior's share, and the noises are (S, M, C).
        """
        prior, own = (nn.functional.logsigmoid(each) for each in (log_odds, -log_odds))
        precisions = torch.linalg.eigvalsh(self._precision).clamp(min=1)  # as they are, unrounded
        spectra = prior.exp() + own.exp() / precisions[..., None]
        divergence = (spectra - spectra.log() - 1 + self.means.square()).sum(dim=(-2, -1)) / 2
        spread = (self._inverse.mT @ noise) * torch.exp(own / 2) + more_noise * torch.exp(prior / 2)
        return self.means + spread, divergence
