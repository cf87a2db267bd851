"""Products in single precision: near the dense ones, refused where they would mislead."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from oracles import KERNELS, evidence_under, gp_of, wavy
from scipy.stats import multivariate_normal

from occamgp import kernels, parameters
from occamgp.algebra import float32
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.vecchia import VecchiaFactor, find_neighbours
from occamgp.kernels.geometry import Geometry
from occamgp.kernels.stationary import BY_NAME
from occamgp.model.dataset import unmerged
from occamgp.policy import Policy
from occamgp.tiles import tiles_for

X, y = wavy(601)
LENGTHS = [0.7, 1.0, 3.0]


AT_ANY_LENGTH = Policy(float32_from=0)


@pytest.mark.parametrize("categories", [(), (0,)])
@pytest.mark.parametrize("name", KERNELS)
def test_products_and_their_derivatives(name, categories):
    inputs = torch.from_numpy(X).clone()
    inputs[:, 0], inputs[5], inputs[6] = (3 * inputs[:, 0]).round(), 1.0, 1.0
    inputs[7, 1] = 500.0  # where an exponential in float32 would underflow
    kernel = BY_NAME[name](lengthscale=LENGTHS, variance=2.0)
    kernel.geometry = Geometry(categories, ())
    tiles, K = tiles_for(kernel, inputs.mean(0)).in_float32(), kernel(inputs, inputs)
    points = tiles.points(inputs)
    right = torch.from_numpy(np.random.default_rng(0).normal(size=(len(X), 19)))
    for columns in (1, 8, 19):
        error = tiles.product(points, right[:, :columns]) - K @ right[:, :columns]
        assert 1e-9 < error.abs().max() < 3e-4
    u, v = right[:, 0], right[:, 1]
    expected = parameters.flatten(torch.autograd.grad(u @ K @ v, parameters.trainable(kernel)))
    np.testing.assert_allclose(tiles.product_derivatives(points, u, v)[0], expected, atol=3e-3)


@pytest.mark.parametrize(
    ("length", "noise", "taken"), [(1.0, 0.1, True), (3.0, 1e-6, False), (1e-5, 0.1, False)]
)
def test_they_are_refused_where_rounding_would_show(length, noise, taken):
    kernel = kernels.SquaredExponential(lengthscale=[length] * 3, variance=1.0).double()
    model = FiniteGP(gp_of(kernel, noise), unmerged(X, y, torch.device("cpu")))
    index = find_neighbours(model.tiles, model.points, 31)
    preconditioner = VecchiaFactor(model.tiles, model.points, model.noise, index)
    rough, error = float32.in_float32(model, preconditioner, 0.5, AT_ANY_LENGTH)
    assert (rough is not model) == taken == (error > 0)


@pytest.mark.parametrize("method", ["cglb", "neighbours"])
@pytest.mark.parametrize("noise", [0.1, 1e-3, 1e-6])
def test_the_bounds_hold_even_if_they_are_taken_wrongly(method, noise):
    kernel = kernels.Matern52(lengthscale=LENGTHS, variance=1.0)
    found = evidence_under(replace(AT_ANY_LENGTH, float32_margin=0.0), X, y, kernel, noise, method)
    exact = multivariate_normal(cov=kernel(X) + noise * np.eye(len(X))).logpdf(y)
    slack = 1e-6 * (abs(exact) + len(X))
    assert exact - 0.1 * len(X) < found.lower <= exact + slack and exact - slack <= found.upper
