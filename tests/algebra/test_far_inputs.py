"""Bounds for bursts of rows so far apart that scaling the inputs rounds their distances."""

import numpy as np
import pytest
import torch
from custom_kernels import Cauchy
from oracles import METHODS, gp_of
from scipy.stats import multivariate_normal

from occamgp import kernels, log_evidence
from occamgp.algebra import shared_covariance
from occamgp.algebra.finite import FiniteGP
from occamgp.likelihoods.one_hot import Codes
from occamgp.model.dataset import unmerged

GIVEN = {"lengthscale": 2.3, "variance": 1.0}
# Each with its correlation, as a function of a difference that is taken before any scaling.
KERNELS = {
    "se": (kernels.SquaredExponential(**GIVEN), lambda d: np.exp(-0.5 * (d / 2.3) ** 2)),
    "matern12": (kernels.Matern12(**GIVEN), lambda d: np.exp(-d / 2.3)),
    "own": (Cauchy(**GIVEN), lambda d: 1 / (1 + (d / 2.3) ** 2)),
    "product": (
        kernels.Matern12(**GIVEN) * kernels.Periodic(period=5.0, lengthscale=0.3),
        lambda d: np.exp(-d / 2.3 - 2 * np.sin(np.pi * d / 5) ** 2 / 0.09),
    ),
}


def bursts(apart, seed):
    generator = np.random.default_rng(seed)
    local = generator.uniform(0, 20, 80)
    x = local + apart * (np.arange(80) % 2)
    return x[:, None], np.sin(local) + 0.03 * generator.normal(size=80)


def exactly(name, x, y, noise):
    K = KERNELS[name][1](np.abs(x - x.T))
    return multivariate_normal(cov=K + noise * np.eye(len(K))).logpdf(y.T).sum()


def assert_holds(found, truth):
    slack = 1e-6 * (abs(truth) + 80)
    assert found.lower - slack <= truth <= found.upper + slack


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("method", METHODS)
def test_the_bounds_allow_for_the_inputs_reach(name, method):
    for seed, apart in enumerate((1e3, 1e9, 1e11, 1e12, 1e13)):
        x, y = bursts(apart, seed)
        found = log_evidence(x, y, kernel=KERNELS[name][0], noise_variance=1e-3, method=method)
        assert_holds(found, truth := exactly(name, x, y, 1e-3))
        if method == "exact":
            assert (found.lower == found.upper) == (apart == 1e3)
            assert abs(found.estimate - truth) <= found.stderr + 1e-6 * (abs(truth) + 80)


@pytest.mark.parametrize("apart", [1e11, 1e12, 1e13])
def test_so_do_those_of_one_hot_codes(apart):
    x, y = bursts(apart, 0)
    labels = torch.from_numpy(np.digitize(y, [-0.5, 0.5])).double()
    targets = Codes(labels).targets(labels)
    model = FiniteGP(gp_of(KERNELS["se"][0], 1e-3), unmerged(x, y, torch.device("cpu")))
    truth = exactly("se", x, targets.numpy(), 1e-3)
    assert_holds(shared_covariance.solve_exactly(model, targets).evidence, truth)
    assert_holds(
        shared_covariance.solve_sparsely(model, targets, torch.arange(5, 80), 5).evidence, truth
    )
