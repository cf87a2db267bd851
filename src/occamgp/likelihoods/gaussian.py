"""Gaussian noise as a `Likelihood`, for the models that have no closed form even with it."""

import math

import torch
from torch import Tensor, nn

from occamgp.likelihoods.base import Likelihood


class Gaussian(Likelihood):
    """The noise variance is `floor` + exp(`log_excess`)."""

    _name = "gaussian"
    floor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.log_excess = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.register_buffer("floor", torch.zeros((), dtype=torch.float64))

    @property
    def variance(self) -> Tensor:
        return self.floor + self.log_excess.exp()

    def log_prob(self, y: Tensor, f: Tensor) -> Tensor:
        return self._log_predictive(y, f[..., None], f.new_zeros(1))

    def _expected(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        noise, squares = self.variance, (y - mean[:, 0]).square() + variance[:, 0]
        return -0.5 * (squares / noise + torch.log(2 * math.pi * noise))

    def _reported(
        self, y: Tensor, mean: Tensor, variance: Tensor, seed: int = 0
    ) -> tuple[Tensor, float]:
        return self._expected(y, mean, variance), 0.0

    def _log_predictive(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        total = variance[..., 0] + self.variance
        return -0.5 * ((y - mean[..., 0]).square() / total + torch.log(2 * math.pi * total))
