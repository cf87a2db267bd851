"""One conformance suite for both implementations, against dense algebra and autograd."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from custom_kernels import Cauchy, TorchMatern32, composite
from oracles import KERNELS, wavy
from scipy.spatial.distance import cdist

from occamgp import kernels, parameters
from occamgp.algebra.vecchia import find_neighbours
from occamgp.kernels.geometry import Compression, Geometry
from occamgp.kernels.stationary import BY_NAME
from occamgp.runtime import threads
from occamgp.tiles import tiles_for
from occamgp.tiles.compiled import CompiledTiles
from occamgp.tiles.portable import TorchTiles
from occamgp.tiles.wide import WideTiles

pytestmark = pytest.mark.usefixtures("two_threads")

SIZE = 601  # more than one job, and a multiple of no tile
LENGTHS = [0.7, 1.0, 3.0]


def composed():
    twice = kernels.Matern12(lengthscale=1.5, variance=0.3)
    season = kernels.Periodic(period=[1.3, 2.0], lengthscale=0.8, fixed="variance").on([2, 0])
    trend = kernels.Linear(variance=[0.2, 0.1], origin=1.0).on([0, 1])
    return (twice + trend) * season + kernels.SquaredExponential(lengthscale=LENGTHS) + twice.on(1)


BUILDERS = {name: lambda n=name: BY_NAME[n](lengthscale=LENGTHS, variance=2.0) for name in KERNELS}
BUILDERS |= {
    "shared": lambda: kernels.Matern52(lengthscale=1.3, fixed="variance"),
    "torch": lambda: TorchMatern32(lengthscale=LENGTHS, variance=2.0),
    "composite": lambda: composite().double(),
    "composed": composed,
    "composed categories": lambda: (
        with_geometry(kernels.Matern32(lengthscale=LENGTHS)) * kernels.Periodic().on(1)
        + kernels.Linear().on(2)
    ),
    "categories": lambda: with_geometry(kernels.Matern12(lengthscale=LENGTHS)),
    "torch categories": lambda: with_geometry(TorchMatern32(lengthscale=2.0)),
}


def with_geometry(kernel):
    kernel.geometry = Geometry((0,), (Compression(2, anchor=-1.0, width=0.3, typical=0.5),))
    return kernel


@pytest.fixture(params=BUILDERS)
def case(request):
    X = torch.from_numpy(wavy(SIZE)[0])
    X[5] = X[4]
    if "categories" in request.param:
        X[:, 0] = (3 * X[:, 0]).round()
    kernel = BUILDERS[request.param]()
    tiles = tiles_for(kernel, X.mean(0))
    with threads.team():
        yield tiles, tiles.points(X), kernel(X, X)


def randoms(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


def autograd(tiles, value):
    trainable = parameters.trainable(tiles.kernel)
    return parameters.flatten(torch.autograd.grad(value, trainable, retain_graph=True))


def test_dispatch_is_on_the_exact_type():
    centre = torch.zeros(1, dtype=torch.float64)
    assert isinstance(tiles_for(kernels.Matern32(), centre), CompiledTiles)
    for kernel in (TorchMatern32(), Cauchy(), kernels.Matern32().on(0)):
        assert isinstance(tiles_for(kernel, centre), TorchTiles)


def test_blocks(case):
    tiles, points, K = case
    torch.testing.assert_close(tiles.block(points, points[:131]), K[:, :131], rtol=0, atol=1e-13)
    torch.testing.assert_close(tiles.diag(points), K.diagonal())


@pytest.mark.parametrize("columns", [1, 3, 8, 19])
def test_products(case, columns):
    tiles, points, K = case
    right = randoms(SIZE, columns)
    torch.testing.assert_close(tiles.product(points, right), K @ right, rtol=0, atol=1e-11)
    cross = tiles.cross_product(points[:37], points, right)
    torch.testing.assert_close(cross, K[:37] @ right, rtol=0, atol=1e-11)


def test_gradients(case):
    tiles, points, K = case
    weights, (u, v) = randoms(SIZE, 131), randoms(2, SIZE)
    found = tiles.block_gradient(points, points[:131], weights)
    np.testing.assert_allclose(found, autograd(tiles, (weights * K[:, :131]).sum()), atol=1e-9)
    found, _ = tiles.product_derivatives(points, u, v)
    np.testing.assert_allclose(found, autograd(tiles, u @ K @ v), atol=1e-9)
    found = tiles.diag_gradient(points, u)
    np.testing.assert_allclose(found, autograd(tiles, u @ K.diagonal()), atol=1e-9)


@pytest.mark.parametrize("count", [0, 6, 37])
def test_conditionals(case, count):
    tiles, points, K = case
    y, noise = randoms(SIZE), 0.1 + randoms(1, SIZE)[0].abs()
    index = find_neighbours(tiles, points, count)[::20]
    found = tiles.condition(points, noise, y, index, "likelihood")
    log_noise, cost = torch.zeros((), dtype=torch.float64, requires_grad=True), 0.0
    for line, u, z in zip(index.long(), found.rows, found.residuals, strict=True):
        kept = line[line >= 0]
        block = K[kept][:, kept] + torch.diag(noise[kept]) * log_noise.exp()
        precision = torch.linalg.inv(block)[-1]
        expected = precision / precision[-1].sqrt()
        torch.testing.assert_close(u[line >= 0], expected)
        torch.testing.assert_close(z, expected @ y[kept])
        assert not u[line < 0].any()
        cost = cost + 0.5 * (expected @ y[kept]) ** 2 - expected[-1].log()
    expected = np.append(autograd(tiles, cost), torch.autograd.grad(cost, log_noise)[0])
    np.testing.assert_allclose(found.scores.sum(axis=0), expected, atol=1e-9)


@pytest.mark.parametrize("kind", [kernels.Matern32, TorchMatern32])
@pytest.mark.parametrize("gridded", [False, True])
def test_neighbours_are_the_nearest_earlier_rows(kind, gridded):
    X = wavy(900)[0].round() if gridded else wavy(900)[0]  # a grid is full of ties
    tiles = tiles_for(kind(lengthscale=LENGTHS), torch.zeros(3, dtype=torch.float64))
    index = find_neighbours(tiles, tiles.points(torch.from_numpy(X)), 20).numpy()
    distances = cdist(X / LENGTHS, X / LENGTHS)
    for row, line in enumerate(index):
        found = line[:-1][line[:-1] >= 0]
        assert line[-1] == row
        assert len(set(found)) == min(row, 20)
        assert (found < row).all()
        np.testing.assert_allclose(
            np.sort(distances[row, found]), np.sort(distances[row, :row])[:20]
        )


def test_the_vector_exponential_is_accurate_to_rounding():
    distances = torch.linspace(0, 140, 20001, dtype=torch.float64)[:, None]
    tiles = tiles_for(kernels.Matern12(), distances[0])
    found = tiles.block(distances, distances[:1])
    torch.testing.assert_close(found, torch.exp(-distances), rtol=1e-15, atol=0)


def test_products_do_not_depend_on_the_number_of_threads():
    X = torch.from_numpy(wavy(3000)[0])
    tiles, right = tiles_for(kernels.Matern32(), X[0]), randoms(3000, 1)
    alone = tiles.product(tiles.points(X), right)
    with threads.team():
        assert torch.equal(tiles.product(tiles.points(X), right), alone)


@pytest.mark.parametrize("name", ["se", "matern32", "matern52"])
@pytest.mark.parametrize("lengthscale", [15.0, 0.5])
def test_many_inputs_by_inner_products_or_far_out_by_differences(name, lengthscale):
    X, weights = randoms(300, 100), randoms(300, 141)
    X[5] = X[4] + 1e-9
    kernel = BY_NAME[name](lengthscale=lengthscale * np.linspace(1, 2, 100), variance=2.0)
    tiles, truth = tiles_for(kernel, X.mean(0)), kernel(X, X[:141])
    a, b = tiles.points(X), tiles.points(X[:141])
    assert type(tiles) is WideTiles
    np.testing.assert_allclose(tiles.block(a, b), truth.detach(), atol=1e-13)
    np.testing.assert_allclose(
        tiles.product(a, weights), kernel(X.numpy()) @ weights.numpy(), atol=1e-11
    )
    expected = autograd(tiles, (weights * truth).sum())
    np.testing.assert_allclose(tiles.block_gradient(a, b, weights), expected, atol=1e-10)


def test_narrower_registers_give_the_same_evidence(tmp_path):
    """Compile for a processor without AVX, whose registers hold two doubles."""
    script = """
import sys; sys.path.insert(0, sys.argv[1])
from oracles import *
from occamgp import GPRegressor
from occamgp.numerics.simd import LANES
assert LANES == 2
X, y = wavy(300)
gp = GPRegressor(kernel="matern32", method="neighbours").fit(X, y)
truth = dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_)
assert_brackets(gp.evidence_, truth)
assert abs(gp.evidence_.estimate - truth) < 0.5 and abs(gp.noise_variance_ - 0.01) < 0.004
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    here = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script, here], env=os.environ | generic, check=True)
