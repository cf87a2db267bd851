"""Periodic, linear and rational quadratic kernels, and kernels written as text."""

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import METHODS, assert_brackets, dense_evidence, wavy
from sklearn.gaussian_process import kernels as reference

from occamgp import GPRegressor, kernels, load
from occamgp.kernels import text

NAMES = ["t", "dose (mg)", "a+b", "soil"]
INPUTS = text.Inputs(find=NAMES.index, usable=[0, 1, 2, 3], numeric=[0, 1, 2])


def test_they_match_scikit_learns():
    X, _ = wavy(30, 2)
    one, other = (reference.ExpSineSquared(*given) for given in ((0.7, 1.3), (2.0, 0.4)))
    for ours, theirs in (
        (
            kernels.Periodic(period=[1.3, 0.4], lengthscale=[0.7, 2], variance=3),
            3 * one(X[:, :1]) * other(X[:, 1:]),
        ),
        (
            kernels.RationalQuadratic(lengthscale=0.8, alpha=0.3),
            reference.RationalQuadratic(0.8, 0.3)(X),
        ),
        (
            kernels.Linear(variance=[4, 9], origin=[1, -1]),
            reference.DotProduct(0)((X - [1, -1]) * [2, 3]),
        ),
    ):
        np.testing.assert_allclose(ours(X), theirs, atol=1e-12)
        np.testing.assert_allclose(ours.diag(torch.from_numpy(X)).detach(), theirs.diagonal())


@pytest.mark.parametrize("columns", [2, 5])
def test_a_periodic_kernel_is_valid_on_several_inputs(columns):
    X, _ = wavy(200, columns)
    assert np.linalg.eigvalsh(reference.ExpSineSquared()(X)).min() < -1  # the trap
    assert np.linalg.eigvalsh(kernels.Periodic()(X)).min() > -1e-10


@pytest.mark.parametrize("even", [True, False])
@pytest.mark.parametrize(
    "shape",
    [np.sin, lambda angle: 0.5 * np.sin(angle) + np.sin(2 * angle)],
    ids=["sine", "strong overtone"],
)
def test_a_period_of_five_is_found_and_continued(shape, even):
    generator = np.random.default_rng(0)
    t = np.linspace(0, 60, 140) if even else generator.uniform(0, 60, 140)
    y = shape(2 * np.pi * t / 5) + 0.05 * generator.normal(size=140)
    gp = GPRegressor(kernel="periodic").fit(t[:, None] + 1e6, y)
    assert gp.kernel_.kernel.period == pytest.approx(5, abs=0.01)
    np.testing.assert_allclose(
        gp.predict(t[:, None] + 1e6 + 60), shape(2 * np.pi * t / 5), atol=0.1
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_season_and_a_trend_with_every_method(method, tmp_path):
    days = np.arange(300)
    frame = pd.DataFrame({"When": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    y = days / 50 + np.cos(2 * np.pi * days / 7) + 0.1 * wavy(300)[0][:, 0]
    GPRegressor(kernel="periodic(when) + linear", method=method).fit(frame[:230], y[:230]).save(
        tmp_path / "m"
    )
    gp = load(tmp_path / "m")
    assert np.sqrt(np.mean((gp.predict(frame[230:]) - y[230:]) ** 2)) < 0.13
    K = gp.kernel_(19723.0 + days[:230])  # days since 1970
    assert_brackets(gp.evidence_, dense_evidence(K, y[:230] - gp.mean_, gp.noise_variance_))


def test_a_wild_time_does_not_hide_the_period():
    t = np.append(-99999, np.random.default_rng(0).uniform(0, 10, 120))
    y = np.append(0.0, np.sin(2 * np.pi * t[1:] / 1.3)) + 0.1 * wavy(121)[0][:, 0]
    period = GPRegressor(kernel="periodic").fit(t[:, None], y).kernel_.kernel.period
    assert period == pytest.approx(1.3, abs=0.02)


def test_a_linear_kernel_is_linear_regression_in_any_units():
    X, _ = wavy(60)
    y = X @ [1.0, -2.0, 0.5] + 0.01 * wavy(60, seed=1)[0][:, 0]
    units = np.array([1e-6, 1.0, 1e6])
    gp = GPRegressor(kernel=kernels.Linear()).fit((X + 50) * units, y)
    np.testing.assert_allclose(gp.predict((10 * X + 50) * units), 10 * X @ [1, -2, 0.5], atol=0.2)


def test_additive_and_rational_quadratic_kernels_fit(tmp_path):
    X, _ = wavy(400, 4)
    y = np.sin(2 * X).sum(axis=1)
    additive, joint = (GPRegressor(kernel=name).fit(X[:70], y[:70]) for name in ("additive", "rq"))
    assert additive.score(X[70:], y[70:]) > 0.98 > joint.score(X[70:], y[70:])
    joint.save(tmp_path / "m")
    assert load(tmp_path / "m").kernel_.kernel.alpha == joint.kernel_.kernel.alpha != 1


def test_the_text_form():
    se, periodic, linear = kernels.SquaredExponential(), kernels.Periodic(), kernels.Linear()
    for written, expected in {
        "se(t) * periodic(t) + linear": se.on(0) * periodic.on(0) + linear.on([0, 1, 2]),
        " SE ( a+b, 'dose (mg)' )*(linear(t)+se) ": se.on([2, 1])
        * (linear.on(0) + se.on(range(4))),
        "additive(t, soil)": kernels.Matern52().on(0) + kernels.Matern52().on(3),
    }.items():
        assert repr(text.parse(written, INPUTS)) == repr(expected)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("", "a kernel's name at its end"),
        ("se(t) linear", r"a \+ or a \* before 'linear'"),
        ("(se + rq", "a closing bracket"),
        ("se(t", "a comma or a closing bracket"),
        ("se()", "a column's name"),
        ("se(tt)", "no column 'tt'; the closest is 't'"),
        ("periodic(t, period=7)", "not values such as 'period=7'"),
        ("periodc", "Did you mean 'periodic'"),
        ("linear(soil)", "cannot use 'soil'"),
        ("__import__('os')", "Unknown kernel '__import__'"),
        ("(" * 5000, "fewer brackets"),
        (kernels.Periodic(), "cannot use column 1, a category"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(written, words):
    with pytest.raises(ValueError, match=words):
        GPRegressor(kernel=written).fit(
            pd.DataFrame({"t": range(6), "soil": list("ab") * 3}), range(6)
        )
