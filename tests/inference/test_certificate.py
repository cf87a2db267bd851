"""The probable ends of the evidence, against dense algebra."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import KERNELS, covariance, dense_evidence, wavy

from occamgp import GPRegressor, compare, log_evidence
from occamgp.errors import InputError
from occamgp.kernels.stationary import BY_NAME
from occamgp.numerics.cg import ConjugateGradients
from occamgp.numerics.loss_bounds import _of_probe, bound_loss


def f(x):
    return x - 1 - np.log(x)


def probed(eigenvalues, generator, steps, count=32):
    """Normal probes are the same in any basis, so a diagonal matrix stands for all."""
    z, values = generator.normal(size=(len(eigenvalues), count)), torch.from_numpy(eigenvalues)
    cg = ConjugateGradients(lambda v: values[:, None] * v, torch.clone, torch.from_numpy(z))
    for _ in range(steps):
        cg.step(cg.healthy)
    return z, cg.coefficients


@settings(max_examples=100)
@given(st.integers(0, 2**32), st.integers(2, 60), st.floats(0.01, 4))
def test_quadrature_brackets_each_probe(seed, steps, spread):
    generator = np.random.default_rng(seed)
    eigenvalues = np.exp(spread * generator.standard_t(5, 80).clip(-6, 4))
    z, (coefficients,) = probed(eigenvalues, generator, steps, 1)
    shares = z[:, 0] ** 2 / np.sum(z**2)
    below, above, square, at_zero = _of_probe(coefficients)
    first, second = shares @ f(eigenvalues), shares @ f(eigenvalues) ** 2
    assert below <= first * (1 + 1e-7) and first <= (above + 50 * at_zero) * (1 + 1e-7)
    assert second <= (square + at_zero * (51**2 + np.pi**2 / 3)) * (1 + 1e-7) + 1e-12


SPECTRA = {
    "rank one, small": np.append(np.ones(59), 1e-3),
    "rank one, large": np.append(np.ones(59), 40.0),
    "rank one, too small to see": np.append(np.linspace(0.99, 1.01, 59), 1e-80),
    "even": np.linspace(0.5, 1.5, 60),
}


@pytest.mark.parametrize("steps", [2, 8])
@pytest.mark.parametrize("name", SPECTRA)
def test_it_misses_no_more_often_than_its_risk(name, steps):
    eigenvalues, generator, missed = SPECTRA[name], np.random.default_rng(0), 0
    loss = f(eigenvalues).sum()
    for _ in range(60):
        z, coefficients = probed(eigenvalues, generator, steps, 8)
        found = bound_loss(coefficients, np.sum(z**2, axis=0), most=1e4, risk=0.1)
        missed += not found.low <= loss <= found.high
    assert missed <= 6


def test_a_large_risk_does_miss():
    """Or the test above could not fail."""
    eigenvalues, generator = SPECTRA["rank one, small"], np.random.default_rng(1)
    found = [probed(eigenvalues, generator, 3, 8) for _ in range(150)]
    ends = np.array([bound_loss(c, np.sum(z**2, axis=0), 1e4, 0.99)[:2] for z, c in found])
    assert 0 < np.mean(ends[:, 1] < f(1e-3)) < 0.33


@pytest.mark.parametrize("seed", range(12))
def test_it_holds_and_is_far_tighter_than_the_proof(seed):
    generator, name = np.random.default_rng(seed), KERNELS[seed % 4]
    X, y = wavy(400, columns=5, seed=seed)
    length, noise = np.exp(generator.uniform([0, -7], [1, -3]))
    found = log_evidence(
        X,
        y,
        kernel=BY_NAME[name](lengthscale=length, variance=1.0),
        noise_variance=noise,
        method="neighbours",
        tolerance=3.0,
        certify=True,
        risk=0.1,
        random_state=seed,
    )
    truth = dense_evidence(covariance(name, X, X, length, 1.0), y, noise)
    assert found.lower <= found.probable_lower <= truth <= found.probable_upper <= found.upper
    assert found.probable_upper - found.probable_lower < 0.3 * (found.upper - found.lower)
    assert found.risk == 0.1 and abs(found.estimate - truth) < 4 * found.stderr


def test_a_fit_with_a_warp_and_two_targets():
    X, y = wavy(500)
    Y = np.exp(np.column_stack([y, X[:, 1] + y]))
    gp = GPRegressor(kernel="matern32", method="neighbours", warp=True).fit(X, Y)
    truth = 0.0
    for i, warp in enumerate(gp.warp_):
        centred = warp(Y[:, i]) - gp.mean_[i]
        truth += dense_evidence(gp.kernel_[i](X), centred, gp.noise_variance_[i])
        truth += warp.log_slope(Y[:, i]).sum()
    found = gp.certify()
    assert found.probable_lower <= truth <= found.probable_upper < found.probable_lower + 10
    assert found.risk == pytest.approx(1e-6) and np.isnan(gp.evidence_.probable_lower)
    assert compare([found, gp.evidence_]).verdicts == ("open",)


def test_an_exact_fit_keeps_its_proven_ends():
    gp = GPRegressor(kernel="se").fit(*wavy(50))
    found = gp.certify()
    assert (found.probable_lower, found.probable_upper) == (gp.evidence_.lower, gp.evidence_.upper)
    with pytest.raises(InputError, match="risk"):
        gp.certify(0.0)
    counts = GPRegressor(kernel="se", likelihood="poisson").fit(wavy(30)[0], np.arange(30) % 4)
    with pytest.raises(InputError, match="Gaussian noise"):
        counts.certify()
