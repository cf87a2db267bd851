"""Kernels as a user would write them."""

import torch

from occamgp import kernels


class Cauchy(kernels.Stationary):
    def profile(self, distance):
        return 1 / (1 + distance**2)


class Polynomial(kernels.Kernel):
    def __init__(self, degree=1):
        super().__init__()
        self.degree = degree
        self.log_scale = torch.nn.Parameter(torch.zeros(()))

    def forward(self, a, b):
        return self.log_scale.exp() * (1 + a @ b.T) ** self.degree


class TorchMatern32(kernels.Matern32):
    """A subclass, and so on the torch path."""


def composite():
    smooth = kernels.SquaredExponential(lengthscale=[1.0, 2.0]).on([0, 2])
    return smooth * Cauchy(lengthscale=1.5, fixed="variance") + Polynomial().on(1)
