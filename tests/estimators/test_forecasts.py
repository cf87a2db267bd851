"""Series in time at the defaults, and what `forecast` and `backtest` make of them."""

import io
from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from oracles import assert_brackets, dense_evidence, with_policy
from scipy.signal import lfilter

from occamgp import GPRegressor, kernels, load, plots, read_table
from occamgp.errors import InputError
from occamgp.integrations.botorch import BoTorchModel
from occamgp.kernels.temporal import has_time
from occamgp.tables.future import Cadence, checked_horizon
from occamgp.tables.layout import DATE, ZONED_DATE, Column
from occamgp.tables.zones import zone_of

SHAPE = np.array([-9, -14, -2, 3, 8, 15, 19, 11, 1, -6, -12, -14.0])


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def months(count):
    k = np.arange(count)
    f = 150 + 0.6 * k + SHAPE[k % 12]
    return (
        pd.DataFrame({"month": pd.date_range("2016", periods=count, freq="MS")}),
        f,
        f + 2 * noise(count),
    )


def shop(count):
    X = pd.DataFrame(
        {"day": pd.date_range("2024-01-01", periods=count), "offer": noise(count, 1) > 1}
    )
    f = 50 + np.array([0, 1, 2, 3, 9, 15, -8])[np.arange(count) % 7] + 12.0 * X["offer"].to_numpy()
    return X, f, f + noise(count)


@pytest.fixture(scope="module")
def monthly():
    X, _, y = months(60)
    return GPRegressor().fit(X, y)


def test_two_years_of_months_show_the_year():
    X, f, y = months(36)
    assert rmse(GPRegressor().fit(X[:24], y[:24]).predict(X[24:]), f[24:]) < 3


def test_a_freak_value_does_not_spoil_the_forecast():
    X, f, y = months(72)
    y[31] *= 10
    gp = GPRegressor().fit(X[:60], y[:60])
    assert rmse(gp.predict(X[60:]), f[60:]) < 3 and "row 31 (" in gp.summary(details=True)


def test_a_random_walks_intervals_widen_as_they_should():
    X = pd.DataFrame({"day": pd.date_range("2020", periods=400)})
    std = GPRegressor().fit(X, np.cumsum(noise(400))).forecast(64).steps["y_std"].to_numpy()
    np.testing.assert_allclose(std[[0, 15, 63]], [1, 4, 8], rtol=0.3)


def test_a_shop_that_closes_at_weekends():
    X = pd.DataFrame({"day": pd.date_range("2023-01-02", periods=308)})
    is_open = np.arange(308) % 7 < 5
    steps = (
        GPRegressor().fit(X[:280], (is_open * (80 + 15 * noise(308)))[:280]).forecast("4w").steps
    )
    assert steps["y_lower"].min() >= 0 and rmse(steps["y_mean"], 80 * is_open[280:]) < 6


def test_the_trend_of_a_long_series_of_whole_numbers():
    t = np.arange(1800.0)[:, None]
    y = 0.02 * t[:, 0] + lfilter([1], [1, -0.9], noise(1800))
    gp = GPRegressor().fit(t[:1400], y[:1400])
    assert rmse(gp.forecast(400).steps["y_mean"], y[1400:]) < 4


@pytest.mark.parametrize("saved", [False, True])
def test_zoned_times_follow_the_local_clock(saved):
    at = pd.date_range("2024-10-20", "2024-11-07", freq="2h", tz="America/Chicago")
    f = 20 * np.exp(-(((at.hour.to_numpy() - 13) / 4) ** 2))
    X = pd.DataFrame({"at": at})
    X = read_table(io.BytesIO(X.assign(f=f).to_csv(index=False).encode()))[["at"]] if saved else X
    gp = GPRegressor().fit(X[:160], f[:160] + 0.2 * noise(160))
    assert rmse(gp.predict(X[160:]), f[160:]) < 1


def test_a_zone_is_known_by_its_name_as_pytz_gives_it():
    winter = datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=1), "Europe/Rome"))
    assert zone_of([winter]) == "Europe/Rome"


def test_weekends_have_a_day_of_their_own():
    at = pd.date_range("2024-01-01", periods=12 * 35, freq="2h")
    f = 10 * np.exp(-(((at.hour - np.where(at.day_of_week < 5, 8, 14)).to_numpy() / 3) ** 2))
    gp = GPRegressor(warp=False).fit(pd.DataFrame({"at": at[:336]}), f[:336] + 0.3 * noise(336))
    forecast = gp.forecast("1w")
    assert rmse(forecast.steps["y_mean"], f[336:]) < 0.4 and "y_weekend" in forecast.parts.columns


def test_a_period_outside_the_calendar_is_found():
    X, f = months(260)[0], 5 * np.sin(2 * np.pi * np.arange(260) / 31.7)
    assert rmse(GPRegressor().fit(X[:200], f[:200] + noise(200)).predict(X[200:]), f[200:]) < 1


def test_a_season_beside_a_strong_input():
    X, f, y = months(72)
    X["price"] = noise(72, 3)
    f, y = (each - 60 * X["price"].to_numpy() for each in (f, y))
    assert rmse(GPRegressor().fit(X[:60], y[:60]).forecast("1y", X).steps["y_mean"], f[60:]) < 4


@pytest.mark.parametrize("stores", [3, 30])
def test_a_panel_has_a_series_for_each_store(stores):
    X, f, _ = months(42)
    X = pd.concat([X.assign(store=f"S{i:02}") for i in range(stores)], ignore_index=True)
    f = np.concatenate(
        [
            f + 30 * level + slope * np.arange(42)
            for level, slope in noise(2 * stores).reshape(-1, 2)
        ]
    )
    past = np.arange(len(f)) % 42 < 36
    gp = GPRegressor().fit(X[past], (f + noise(len(f), 1))[past])
    forecast = gp.forecast(6)
    assert gp.evidence_.method == "state_space" and rmse(forecast.steps["y_mean"], f[~past]) < 2.5
    assert forecast.totals["store"].to_list() == sorted(set(X["store"]))
    assert plots.forecast(forecast, "S01").get_title("left") == "S01"


def test_a_long_series_is_trained_on_some_rows_and_is_exact_on_all():
    X, _, y = shop(900)
    gp = with_policy(GPRegressor(warp=False), series_rows=200).fit(X[["day"]], y - 12 * X["offer"])
    K = gp.kernel_(19723.0 + np.arange(900))
    assert_brackets(
        gp.evidence_, dense_evidence(K, y - 12 * X["offer"] - gp.mean_, gp.noise_variance_)
    )
    assert gp.evidence_.method == "state_space" and 0.8 < gp.forecast(1).steps[0, 2] < 1.25


def test_auto_filters_a_long_table_of_one_input_with_known_noise():
    t, variances = np.cumsum(np.exp(noise(300))), np.exp(noise(300, 1)) / 10
    y = np.sin(t / 5) + variances**0.5 * noise(300, 2)
    gp = with_policy(
        GPRegressor(kernel="matern32"), train_exactly_up_to=100, infer_exactly_up_to=100
    )
    gp.fit(t[:, None], y, noise_variance=variances)
    assert gp.evidence_.method == "state_space"
    assert_brackets(
        gp.evidence_, dense_evidence(gp.kernel_(t) + np.diag(variances), y - gp.mean_, 0)
    )


def test_the_method_says_which_kernels_it_takes():
    X, _, y = shop(50)
    with pytest.raises(InputError, match="needs a sum of walk"):
        GPRegressor(kernel="se", method="state_space").fit(X, y)
    assert has_time(GPRegressor(method="state_space").fit(X, y).kernel_)
    with pytest.raises(InputError, match="takes one input, the time"):
        GPRegressor(kernel=kernels.RandomWalk()).fit(X.assign(offer=noise(50)), y)


def test_a_kernel_of_time_written_as_text():
    X, f, y = shop(120)
    gp = GPRegressor(kernel="walk(day) + season(day) + intercepts(offer)").fit(X[:99], y[:99])
    assert gp.kernel_[1].kernel.period == pytest.approx(7, abs=0.02)
    assert rmse(gp.predict(X[99:]), f[99:]) < 1


def test_a_forecast_is_the_prediction_at_the_next_dates(monthly):
    new, forecast = months(72)[0][60:], monthly.forecast("1y", level=0.8)
    assert forecast.steps["month"].to_list() == new["month"].dt.date.tolist()
    truth = [*monthly.predict(new, return_std=True), *monthly.predict_interval(new, level=0.8)]
    np.testing.assert_allclose(forecast.steps[:, 1:].to_numpy().T, truth)
    covariance, (mean, std, lower, upper) = (
        monthly.predict(new, return_cov=True)[1],
        forecast.totals.row(0),
    )
    assert mean == pytest.approx(truth[0].sum()) and std == pytest.approx(
        covariance.sum() ** 0.5, rel=0.1
    )
    assert upper - lower == pytest.approx(2.56 * std, rel=0.2)
    parts = forecast.parts
    np.testing.assert_allclose(parts[:, 1:].to_numpy().sum(axis=1), truth[0], rtol=1e-3)
    assert rmse(parts["y_yearly"], SHAPE) < 2.5


def test_future_inputs_are_asked_for_by_name():
    X, f, y = shop(84)
    gp = GPRegressor().fit(X[:70], y[:70])
    with pytest.raises(InputError, match="also uses 'offer'"):
        gp.forecast(7)
    with pytest.raises(InputError, match="0 rows for day '2024-03-25'"):
        gp.forecast("3w", X)
    forecast = gp.forecast("2w", X[::-1])
    assert rmse(forecast.steps["y_mean"], f[70:]) < 1
    assert np.ptp(forecast.parts["y_inputs"].to_numpy()) == pytest.approx(12, abs=2)


def test_a_backtest_fits_afresh_and_sees_no_later_row(monthly):
    (X, _, y), found = months(60), monthly.backtest("6mo", folds=2)
    assert [str(each) for each in found["origin"]] == ["2019-12-01", "2020-06-01"]
    own = GPRegressor().fit(X[:48], y[:48]).predict(X[48:54])
    errors = np.abs(own - y[48:54]).mean(), np.abs(y[36:42] - y[48:54]).mean()
    assert found.row(0)[1:4] == pytest.approx((6, *errors))
    with pytest.raises(InputError, match="too short"):
        monthly.backtest("5y")


def test_every_method_works_on_a_series(monthly, tmp_path):
    monthly.save(tmp_path / "m")
    gp, (X, f, y) = load(tmp_path / "m"), months(70)
    assert gp.forecast(3).steps.equals(monthly.forecast(3).steps)
    mean, std = gp.predict(X[60:], return_std=True, latent=True)
    paths = gp.sample_functions(300)(X[60:])
    assert np.abs((paths.mean(axis=1) - mean) / std).max() < 0.3
    np.testing.assert_allclose(paths.std(axis=1), std, rtol=0.3)
    certified = gp.predict_certified(X[60:63])
    assert np.all(np.abs(certified.mean - mean[:3]) <= certified.mean_error + 1e-6)
    days = torch.tensor([[[18700.0]], [[18800.0]]], dtype=torch.float64)
    assert BoTorchModel(gp).posterior(days).variance.min() > 0
    assert np.isfinite(gp.predict_gradient(X[60:], return_std=True)).all()
    assert 0.7 < gp.leave_one_out().residual.std() < 1.3 and len(gp.hyperparameters()) == 10
    assert "season" in gp.report()
    for rows, refit in ((slice(60, 64), False), (slice(64, 68), True)):
        gp.update(X[rows], y[rows], refit=refit)
        assert gp.evidence_.method == "state_space" and len(gp.model_.targets[0].components) > 5
    assert rmse(gp.forecast(2).steps["y_mean"], f[68:]) < 3


@pytest.mark.parametrize("y", [[3, 3, 3, 3], [0, 0, 0, 5], [1, 2, 3], [-1e9, 4e9, 2e9, 0, 1e9]])
def test_the_shortest_and_dullest_series(y):
    steps = GPRegressor().fit(months(len(y))[0], y).forecast(2).steps
    assert (
        np.isfinite(steps[:, 1:].to_numpy()).all() and (steps["y_lower"] <= steps["y_upper"]).all()
    )


@pytest.mark.parametrize(
    ("spacing", "zone", "horizon", "count"),
    [
        ("MS", None, "1y", 12),
        ("ME", None, "3mo", 3),
        ("QE", None, 5, 5),
        ("YS", None, "2 years", 2),
        ("W", None, "8w", 8),
        ("B", None, "2w", 10),
        ("B", None, 12, 12),
        ("bh", None, 50, 50),
        ("D", "Europe/London", 400, 400),
        ("h", "Europe/London", 6000, 6000),
        ("10s", None, "2min", 12),
    ],
)
def test_the_next_times_are_those_of_pandas(spacing, zone, horizon, count):
    rows = 130 if spacing == "YS" else 200
    dates = pd.date_range("2001-01-03", periods=rows + count, freq=spacing, tz=zone)
    days = dates.as_unit("ms").asi8 / 8.64e7
    cadence = Cadence.of(
        Column("t", ZONED_DATE if zone else DATE, zone=zone), np.delete(days[:rows], [5, 9])
    )
    found = cadence.after(days[rows - 1], checked_horizon(horizon))
    np.testing.assert_allclose(found, days[rows:], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("horizon", "words"),
    [
        (0, "number of steps"),
        ("6m", "6mo"),
        (2.5, "number"),
        ("3d", "before the next"),
        (10**6, "at most"),
    ],
)
def test_bad_horizons(monthly, horizon, words):
    with pytest.raises(InputError, match=words):
        monthly.forecast(horizon)


def test_a_table_without_time_is_refused():
    X = pl.DataFrame({"a": noise(20), "b": noise(20, 1)})
    with pytest.raises(InputError, match="needs an input that is the time"):
        GPRegressor(kernel="se").fit(X, noise(20, 2)).forecast(3)


def test_a_trend_that_keeps_bending_is_carried_on():
    X, f, y = months(440)
    bend = 2e-3 * np.arange(440) ** 2
    gp = GPRegressor(warp=False).fit(X[:400], (y + bend)[:400])
    assert rmse(gp.predict(X[400:]), (f + bend)[400:]) < 3 and "matern52" in gp.summary(
        details=True
    )
