"""A GP on given rows, for the parts that time the algebra by itself."""

import torch

from benchmarks.harness import Array
from occamgp.algebra.finite import FiniteGP
from occamgp.kernels import Kernel
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Dataset, Groups
from occamgp.model.gp import GP
from occamgp.model.means import ZeroMean


def merged(X: Array, y: Array) -> Dataset:
    return Groups(X, 0, torch.device("cpu")).merge(y)


def finite_gp(data: Dataset, kernel: Kernel, noise: float) -> FiniteGP:
    return FiniteGP(GP(ZeroMean(), kernel, Gaussian(noise)), data)
