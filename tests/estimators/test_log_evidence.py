import dataclasses
import math

import mpmath
import numpy as np
import pytest
from custom_kernels import Polynomial, TorchMatern32, composite
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import KERNELS, METHODS, assert_brackets, dense_evidence, evidence_under, wavy

from occamgp import Evidence, kernels, log_evidence
from occamgp.kernels.stationary import BY_NAME
from occamgp.policy import Policy


@settings(max_examples=120)
@given(
    st.sampled_from(METHODS),
    st.sampled_from(KERNELS),
    st.integers(1, 400),
    st.sampled_from([1e-3, 0.05, 10.0]),
    st.integers(0, 10**6),
)
def test_brackets_hold_in_any_units(method, name, size, tolerance, seed):
    generator = np.random.default_rng(seed)
    X, y = wavy(size, int(generator.integers(1, 7)), seed=seed)
    stretch, scale = 10 ** generator.uniform(-9, 12, 2)
    lengthscale = stretch * 10 ** generator.uniform(-1, 1.5, X.shape[1])
    kernel = BY_NAME[name](lengthscale=lengthscale, variance=scale**2)
    X, y, noise = X * stretch, y * scale, scale**2 * 10 ** generator.uniform(-6, 1)
    found = log_evidence(
        X, y, kernel=kernel, noise_variance=noise, method=method, tolerance=tolerance
    )
    truth = dense_evidence(kernel(X), y, noise)
    assert_brackets(found, truth)
    assert found.method == method
    assert found.estimate == pytest.approx(truth, abs=4 * found.stderr + 1e-6 * abs(truth))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("tolerance", [0.05, 0.002])
def test_the_tolerance_is_met(method, tolerance):
    X, y = wavy(1200, 4)
    kernel = kernels.Matern32(lengthscale=2.0)
    found = log_evidence(
        X, y, kernel=kernel, noise_variance=0.02, method=method, tolerance=tolerance
    )
    assert found.estimate - found.lower <= tolerance * 1200
    assert dense_evidence(kernel(X), y, 0.02) - found.lower <= tolerance * 1200 + 3 * found.stderr


@pytest.mark.parametrize("method", METHODS)
def test_the_torch_path_gives_the_same_numbers(method):
    X, y = wavy(500)
    compiled, portable = (
        log_evidence(X, y, kernel=kind(lengthscale=[1, 2, 3]), noise_variance=0.05, method=method)
        for kind in (kernels.Matern32, TorchMatern32)
    )
    assert portable.lower == pytest.approx(compiled.lower, abs=0.02)
    assert portable.estimate == pytest.approx(compiled.estimate, abs=0.02)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("build", [composite, Polynomial])
def test_a_users_kernel(method, build):
    X, y = wavy(300)
    found = log_evidence(X, y, kernel=build(), noise_variance=0.05, method=method)
    assert_brackets(found, dense_evidence(build().double()(X), y, 0.05))
    assert found.estimate - found.lower <= 0.05 * 300


@pytest.mark.parametrize(
    ("kernel", "noise", "method"),
    [
        (kernels.SquaredExponential(lengthscale=3.0), 0.1, "cglb"),
        (kernels.Matern12(lengthscale=1.0), 1e-3, "neighbours"),
    ],
)
def test_auto_picks_the_family_that_suits(kernel, noise, method):
    X, y = wavy(4100, 6)
    found = log_evidence(X, y, kernel=kernel, noise_variance=noise)
    assert found.method == method
    assert_brackets(found, dense_evidence(kernel(X), y, noise))


@pytest.mark.parametrize("method", METHODS)
def test_no_time_at_all_still_gives_bounds(method):
    X, y = wavy(800)
    kernel = kernels.Matern32()
    found = log_evidence(X, y, kernel=kernel, noise_variance=0.01, method=method, time_limit=1e-9)
    assert math.isfinite(found.lower)
    assert_brackets(found, dense_evidence(kernel(X), y, 0.01))
    assert math.isnan(found.estimate) == (method != "exact")


def test_noise_lost_in_rounding_is_reported_and_proves_nothing():
    X, y = wavy(300, 1)
    with pytest.warns(RuntimeWarning, match="lost in rounding"):
        found = log_evidence(X, y, kernel=kernels.SquaredExponential(), noise_variance=1e-20)
    assert (found.lower, found.upper) == (-math.inf, math.inf)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("noise", [1e-10, 1e-12, 1e-13])
def test_bounds_widen_to_cover_rounding(method, noise):
    generator = np.random.default_rng(0)
    x = generator.uniform(-3, 3, 60)
    y = np.sin(x) + 1e-4 * generator.normal(size=60)
    with mpmath.workdps(50):
        K = mpmath.matrix([[mpmath.exp(-((mpmath.mpf(a) - b) ** 2) / 2) for a in x] for b in x])
        K += noise * mpmath.eye(60)
        quadratic = mpmath.fdot(y.tolist(), mpmath.lu_solve(K, y.tolist()))
        truth = float(-(quadratic + mpmath.log(mpmath.det(2 * mpmath.pi * K))) / 2)
    kernel = kernels.SquaredExponential()
    found = log_evidence(x[:, None], y, kernel=kernel, noise_variance=noise, method=method)
    assert_brackets(found, truth)


@pytest.mark.parametrize("method", ["cglb", "neighbours"])
@pytest.mark.parametrize("steps", [2, 6])
def test_a_solve_cut_short_does_not_understate_its_error(method, steps):
    X, y = wavy(900, 4)
    kernel = kernels.SquaredExponential(lengthscale=1.5)
    found = evidence_under(Policy(final_cg_steps=steps), X, y, kernel, 1e-6, method, tolerance=1e3)
    assert abs(found.estimate - dense_evidence(kernel(X), y, 1e-6)) < 3 * found.stderr


def test_evidence_says_what_it_is_of():
    X, y = wavy(30)
    first, shuffled, other = (
        log_evidence(*pair, kernel=kernels.Matern32(), noise_variance=0.1)
        for pair in ((X, y), (X[::-1], y[::-1]), (X, y + 1))
    )
    assert (first.rows, first.measure, first.stderr) == (30, "density", 0.0)
    assert first.targets == shuffled.targets != other.targets
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.lower = 0.0
    with pytest.raises(TypeError):
        Evidence(0.0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"noise_variance": 0.0}, "noise_variance must be a positive"),
        ({"kernel": "se"}, "must be a Kernel"),
        ({"method": "neighbors"}, "Did you mean 'neighbours'"),
        ({"kernel": kernels.Matern32(lengthscale=[1, 2])}, "2 lengthscales for 3"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        log_evidence(*wavy(9), **{"kernel": kernels.Matern32(), "noise_variance": 0.1} | options)
