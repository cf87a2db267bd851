"""Nearly linear products, against dense blocks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import KERNELS, assert_brackets, covariance, dense_evidence, evidence_under
from scipy.interpolate import BarycentricInterpolator

from occamgp import kernels
from occamgp.kernels.stationary import BY_NAME
from occamgp.policy import Policy
from occamgp.tiles import compiled, multipole, tiles_for


@pytest.fixture
def small_boxes(monkeypatch):
    monkeypatch.setattr(compiled, "_MULTIPOLE_FROM", 500)
    monkeypatch.setattr(multipole, "_LEAF", 16)
    monkeypatch.setattr(multipole, "_WORTHWHILE", 10.0)


@settings(max_examples=60)
@given(st.sampled_from(KERNELS), st.integers(0, 2**32))
def test_an_interpolant_errs_by_less_than_its_limit(name, seed):
    generator = np.random.default_rng(seed)
    halves, orders = np.exp(generator.uniform(-4, 1, 4)), generator.integers(1, 7, 4)
    gap = halves.max() * generator.uniform(0.1, 3)
    centres = [0, 0, halves[0] + halves[2] + gap, generator.uniform(-1, 1) * halves[1]]
    kind, factor = (
        kind := compiled.PROFILES[BY_NAME[name]],
        compiled.profiles.DISTANCE_FACTOR[kind],
    )

    def on_grids(units):
        axes = [c + h * u for c, h, u in zip(centres, halves, units, strict=True)]
        a, b = (np.stack(np.meshgrid(*axes[i : i + 2], indexing="ij"), -1) for i in (0, 2))
        found = covariance(name, a.reshape(-1, 2), b.reshape(-1, 2), factor, 1.0)
        return found.reshape(*a.shape[:2], *b.shape[:2])

    nodes, tried = [np.polynomial.chebyshev.chebpts1(n) for n in orders], np.linspace(-1, 1, 7)
    values = on_grids(nodes)
    for axis, own in enumerate(nodes):
        alone = len(own) == 1
        values = (
            values.repeat(7, axis) if alone else BarycentricInterpolator(own, values, axis)(tried)
        )
    limit = multipole.interpolation_error(kind, np.array([gap]), halves[None], orders)
    assert np.abs(values - on_grids([tried] * 4)).max() <= limit[0] + 1e-13


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(("inputs", "length"), [(1, 0.3), (2, 0.3), (2, 0.003), (4, 0.005)])
def test_every_entry_is_within_the_allowed_error(small_boxes, name, inputs, length):
    generator = np.random.default_rng(inputs)
    X = generator.random((2501, inputs)) ** 2  # crowded in one corner
    X[:200, 0] = X[0, 0]  # and with boxes of no width
    tiles = tiles_for(BY_NAME[name](lengthscale=length, variance=2.0), torch.from_numpy(X[0]))
    products = tiles.products(tiles.points(torch.from_numpy(X)), error=2.5)
    columns = np.eye(len(X))[:, ::100].copy()
    found = products.multiply(torch.from_numpy(columns)).numpy()
    assert not products.is_exact
    assert np.abs(found - covariance(name, X, X[::100], length, 2.0)).max() <= 2.5 / len(X)


@pytest.mark.parametrize("noise", [1e-5, 0.1])
def test_the_bounds_carry_the_products_error(small_boxes, noise, monkeypatch):
    monkeypatch.setattr("occamgp.algebra.finite._DISTORTION", 0.01)
    generator = np.random.default_rng(0)
    X = generator.random((2500, 2)) * [1, 0.02]
    kernel = kernels.Matern12(lengthscale=0.3) + kernels.Matern32(lengthscale=0.002)
    kernel += kernels.Linear(variance=1.0)
    K = kernel(X)
    y = np.linalg.cholesky(K + noise * np.eye(len(X))) @ generator.normal(size=len(X))
    policy = replace(Policy(), infer_exactly_up_to=100, dense_up_to=100)
    found, truth = (
        evidence_under(policy, X, y, kernel, noise, "neighbours"),
        dense_evidence(K, y, noise),
    )
    assert_brackets(found, truth)
    assert 0.004 * len(X) < truth - found.lower < 0.02 * len(X)


def test_the_rough_products_of_cg_stay_positive_definite():
    generator = np.random.default_rng(0)
    x = generator.random((8192, 1))
    y = np.sin(9 * x[:, 0]) + 0.1 * generator.normal(size=len(x))
    kernel = kernels.SquaredExponential(lengthscale=0.1, variance=1.0)
    assert evidence_under(Policy(), x, y, kernel, 0.01, "neighbours").stderr < 5
