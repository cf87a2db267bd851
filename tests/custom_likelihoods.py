"""Likelihoods as a user would write them."""

import math

import torch

from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.student import StudentT


class OwnPoisson(Likelihood):
    discrete = True

    def log_prob(self, y, f):
        return y * f - f.exp() - torch.lgamma(y + 1)


class GammaNoise(Likelihood):
    def __init__(self):
        super().__init__()
        self.log_shape = torch.nn.Parameter(torch.tensor(math.log(3.0)))

    def log_prob(self, y, f):
        shape = self.log_shape.exp()
        return torch.distributions.Gamma(shape, shape / f.exp()).log_prob(y)


class OwnNormal(Likelihood):
    def __init__(self, std):
        super().__init__()
        self.std = std

    def log_prob(self, y, f):
        return -0.5 * ((y - f) / self.std) ** 2 - math.log(self.std * math.sqrt(2 * math.pi))


class Probit(Likelihood):
    discrete = True

    def log_prob(self, y, f):
        return torch.special.log_ndtr((2 * y - 1) * f)


def student(freedom, scale):
    found = StudentT()
    found.log_freedom.detach().fill_(math.log(freedom))
    found.log_scale.detach().fill_(math.log(scale))
    return found
