"""What kernel="auto" finds beyond a plain kernel, and what it leaves alone."""

import numpy as np
import pandas as pd
import pytest
from oracles import assert_brackets, dense_evidence, wavy, with_policy

from occamgp import GPRegressor, kernels, load
from occamgp.kernels.stationary import BY_NAME
from occamgp.selection.periods import Spectrum


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def periods(gp):
    found = (x for x in gp.kernel_.modules() if isinstance(x, kernels.Periodic | kernels.Season))
    return sorted(np.ravel(part.period)[0] for part in found)


def error(gp, X, truth):
    return np.sqrt(np.mean((gp.predict(X) - truth) ** 2))


def test_the_spectrum_needs_no_even_sampling():
    x = np.random.default_rng(0).uniform(1e6, 1e6 + 100, 300)
    y = np.sin(2 * np.pi * x / 3.7) + 0.5 * np.cos(2 * np.pi * x / 11) + (x - 1e6) / 10
    assert Spectrum(x).strongest(y, 2) == pytest.approx([3.7, 11], rel=0.01)
    assert Spectrum(x).sharpest(y, [], []).period == pytest.approx(3.7, rel=0.002)
    assert Spectrum(x).sharpest(y, [3.7], []).period == pytest.approx(11, rel=0.01)


@pytest.mark.parametrize("even", [True, False])
def test_a_trend_and_a_season_whose_overtone_is_stronger(even):
    def truth(t):
        return t / 20 + 0.5 * np.sin(2 * np.pi * t / 5) + np.sin(4 * np.pi * t / 5)

    t = np.linspace(0, 50, 160) if even else np.random.default_rng(0).uniform(0, 50, 160)
    gp = GPRegressor().fit(t[:, None], truth(t) + 0.1 * noise(160))
    assert periods(gp) == pytest.approx([5], abs=0.02)
    assert "above a plain kernel" in gp.summary(details=True)
    assert error(gp, t[:, None] + 50, truth(t + 50)) < 0.2


def test_a_growing_season_on_dates(tmp_path):
    months = np.arange(168)
    frame = pd.DataFrame({"month": pd.date_range("2000-01", periods=168, freq="MS")})
    y = (100 + 2.5 * months) * (1 + 0.15 * np.sin(2 * np.pi * months / 12)) + 4 * noise(168)
    GPRegressor().fit(frame[:144], y[:144]).save(tmp_path / "m")
    gp = load(tmp_path / "m")
    assert "season(month)" in gp.summary(details=True) and "period 365.2 days" in gp.summary(
        details=True
    )
    assert periods(gp) == pytest.approx([365.25], abs=1.5)
    assert error(gp, frame[144:], y[144:]) < 10


def test_a_season_in_one_of_several_inputs_on_a_larger_table():
    X = np.random.default_rng(0).uniform(size=(500, 3))
    y = np.sin(2 * np.pi * 40 * X[:, 1]) + 3 * X[:, 0] * X[:, 2] + 0.1 * noise(500)
    gp = with_policy(GPRegressor(), structure_exactly_up_to=0).fit(X[:400], y[:400])
    assert periods(gp) == pytest.approx([1 / 40], rel=0.002)
    assert error(gp, X[400:], y[400:]) < 0.13
    truth = dense_evidence(gp.kernel_(X[:400]), y[:400] - gp.mean_, gp.noise_variance_)
    assert_brackets(gp.evidence_, truth)


def test_separate_effects_are_found():
    X = np.random.default_rng(0).uniform(size=(300, 4))
    y = np.sin(6 * X).sum(axis=1)
    gp = GPRegressor().fit(X[:120], y[:120] + 0.1 * noise(120))
    assert [term.columns for term in gp.kernel_] == [[0], [1], [2], [3]]
    assert error(gp, X[120:], y[120:]) < 0.07


@pytest.mark.parametrize("seed", range(3))
def test_no_structure_is_seen_where_there_is_none(seed):
    t = np.arange(120.0)[:, None]
    for X, y in (t, noise(120, seed)), (t, noise(120, seed).cumsum()), wavy(120, seed=seed):
        found = GPRegressor().fit(X, y).model_.targets[0].diagnostics.kernels
        # Whole numbers count as time, whose sum has a random walk in it.
        assert sum(share for name, share in found if name in BY_NAME or "walk" in name) > 0.3
        assert sum(share for name, share in found if "periodic" in name or "season" in name) < 0.1


def test_a_named_kernel_is_left_plain():
    t = np.linspace(0, 40, 100)[:, None]
    assert (
        type(GPRegressor(kernel="se").fit(t, np.sin(t[:, 0])).kernel_) is kernels.SquaredExponential
    )


def test_a_season_that_differs_between_groups():
    t = np.arange(70.0)
    X = pd.DataFrame({"t": np.tile(t, 2), "shop": np.repeat(["a", "b"], 70)})
    y = np.append(np.sin(2 * np.pi * t / 7), 3 + 2 * np.sin(2 * np.pi * (t + 2) / 7))
    gp = GPRegressor().fit(X, y + 0.1 * noise(140, 1))
    assert error(gp, X.assign(t=X["t"] + 14), y) < 0.15
    assert "no effect" not in gp.summary(details=True)


def test_uneven_rows_show_a_period_shorter_than_their_spacing():
    t = np.random.default_rng(0).uniform(0, 400, 150)
    gp = GPRegressor().fit(t[:, None], np.sin(2 * np.pi * t / 1.5) + 0.1 * noise(150))
    assert periods(gp) == pytest.approx([1.5], rel=1e-3)


@pytest.mark.parametrize("kernel", ["auto", "periodic"])
@pytest.mark.parametrize("apart", [1 / 1440, 1 / 24])
def test_readings_in_pairs_do_not_lead_to_an_alias(apart, kernel):
    t = np.repeat(np.arange(50.0), 2) + np.tile([0, apart], 50)
    gp = GPRegressor(kernel=kernel).fit(t[:, None], np.sin(2 * np.pi * t / 7) + 0.1 * noise(100))
    assert error(gp, t[:, None] + 0.5, np.sin(2 * np.pi * (t + 0.5) / 7)) < 0.1


@pytest.mark.parametrize("seed", range(2))
def test_a_yearly_spike_is_not_taken_for_an_overtone(seed):
    t = np.arange(72.0)
    gp = GPRegressor().fit(t[:, None], 3 * (t % 12 == 11) + t / 30 + 0.1 * noise(72, seed))
    assert periods(gp) == pytest.approx([12], abs=0.05)
