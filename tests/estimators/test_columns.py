"""Categories, dates, gaps, identifiers and awkward numbers, from frames."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracles import METHODS, assert_brackets, dense_evidence, mixed_table, wavy

from occamgp import GPRegressor, kernels, load, log_evidence
from occamgp.tables import learning

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def rmse(gp, X, y):
    return np.sqrt(np.mean((gp.predict(X) - y) ** 2))


def overlap_covariance(gp, a, b):
    """Matern 3/2 on x and on whether the labels differ, written out."""
    by_label, by_x = gp.kernel_.lengthscale
    differ = a["label"].to_numpy(object)[:, None] != b["label"].to_numpy(object)
    r = np.sqrt(
        3 * (differ / by_label**2 + np.subtract.outer(a["x"].values, b["x"].values) ** 2 / by_x**2)
    )
    return gp.kernel_.variance * (1 + r) * np.exp(-r)


def labelled(rows, seed=0):
    generator = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"label": generator.choice(list("abcdef"), rows), "x": generator.normal(size=rows)}
    )
    effect = X["label"].map(dict(zip("abcdef", [0, 2, -1, 1.5, 0.2, -2], strict=True)))
    return X, (np.sin(2 * X["x"]) + effect + 0.1 * generator.normal(size=rows)).to_numpy()


@pytest.mark.parametrize("method", METHODS)
def test_categories_use_the_overlap_kernel_on_the_fast_path(method):
    X, y = labelled(300)
    gp = GPRegressor(average=False, kernel="matern32", method=method).fit(X, y)
    assert "compiled CPU tiles" in gp.summary(details=True)
    K = overlap_covariance(gp, X, X)
    assert_brackets(gp.evidence_, dense_evidence(K, y - gp.mean_, gp.noise_variance_))
    new = pd.DataFrame({"label": ["b", "new", "new", "other"], "x": [0.3, 0.3, 0.4, 0.3]})
    cross = overlap_covariance(gp, new, X)
    gain = np.linalg.solve(K + gp.noise_variance_ * np.eye(300), cross.T).T
    mean, found = gp.predict(new, return_cov=True, latent=True)
    np.testing.assert_allclose(mean, gp.mean_ + gain @ (y - gp.mean_), atol=0.02)
    np.testing.assert_allclose(found, overlap_covariance(gp, new, new) - gain @ cross.T, atol=0.02)
    assert found[1, 1] > 100 * found[0, 0]


def test_codes_are_categories_only_if_declared():
    X, y = labelled(150)
    expected = GPRegressor(kernel="se").fit(X, y).predict(X)
    codes = X.assign(label=X["label"].map(ord))
    for gp, inputs in (
        (GPRegressor(kernel="se", categorical="label"), codes),
        (GPRegressor(kernel="se", categorical=[0]), codes.to_numpy()),
        (GPRegressor(kernel="se"), codes.astype({"label": "category"})),
        (GPRegressor(kernel="se"), X.to_numpy()),
    ):
        np.testing.assert_allclose(gp.fit(inputs, y).predict(inputs), expected, atol=1e-3)
    assert "Categories" not in GPRegressor(kernel="se").fit(codes, y).summary(details=True)


def test_declared_levels_keep_their_letter_case():
    X, y = labelled(150)
    X["label"] = X["label"].map(
        dict(zip("abcdef", ["AA", "Aa", "aa", "BB", "Bb", "bb"], strict=True))
    )
    assert rmse(GPRegressor(kernel="se").fit(X.astype({"label": "category"}), y), X, y) < 0.12
    noise = np.random.default_rng(1).normal(size=150)
    assert "label (6)" in GPRegressor(kernel="se").fit(
        X.astype({"label": "category"}), noise
    ).summary(details=True)


@pytest.mark.parametrize(
    "levels",
    [
        pd.Categorical(["None", "-", "NA"]),
        pd.array([10**17, 10**17 + 1, 10**17 + 2], dtype="Int64"),
        pd.to_datetime([0, 1, 2], unit="D"),
        pd.to_timedelta([1, 2, 3], unit="h"),
    ],
)
def test_any_type_of_level_stays_apart_and_is_known_as_text(levels):
    X, y = pd.DataFrame({"c": levels.take([0, 1, 2] * 5)}), np.tile([0.0, 5.0, 2.0], 5)
    gp = GPRegressor(kernel="se", categorical="c").fit(X, y)
    assert rmse(gp, X, y) < 0.01
    if levels.dtype.kind != "m":
        assert rmse(gp, X.astype(str), y) < 0.01


def test_labels_that_are_numbers_and_several_targets_go_by_name():
    X, y = wavy(60)
    X, Y = pd.DataFrame(X, columns=[400, 500, 600]), pd.DataFrame({"a": y, "b": 100 * y})
    gp = GPRegressor(kernel="se").fit(
        X, Y, noise_variance=pd.DataFrame({"b": [100.0], "a": [0.01]})
    )
    np.testing.assert_array_equal(gp.noise_variance_, [0.01, 100.0])
    shuffled = X[[600, 400, 500]].assign(extra=[[1, 2]] * 60)
    assert gp.score(shuffled, Y[["b", "a"]]) == gp.score(X, Y) > 0.9


def test_measurements_read_as_text_are_mentioned():
    with pytest.warns(UserWarning, match="such as '5 mg'"):
        GPRegressor(kernel="se").fit(pd.DataFrame({"dose": ["5 mg", "1 g"] * 3}), np.arange(6))


def test_a_users_kernel_keeps_its_column_positions():
    X, y = labelled(120)
    X.insert(0, "id", [f"row{i}" for i in range(120)])
    gp = GPRegressor(kernel=kernels.Matern32().on(1) + kernels.Matern52().on(2)).fit(X, y)
    assert rmse(gp, *labelled(100, seed=1)) < 0.15


def test_pandas_polars_and_a_saved_model_agree(tmp_path):
    frame = mixed_table(150)
    X, y = frame.drop(columns="yield"), frame["yield"]
    with pytest.warns(UserWarning, match="is left out: it looks like (an identifier|free text)"):
        gp = GPRegressor(kernel="se").fit(X, y)
    cells = {name: [None if pd.isna(v) else v for v in X[name].astype(object)] for name in X}
    polars = pl.DataFrame(cells)
    assert GPRegressor(kernel="se").fit(polars, pl.Series(y.to_numpy())).evidence_ == gp.evidence_
    gp.save(tmp_path / "m")
    loaded, expected = load(tmp_path / "m"), gp.predict(X, return_std=True)
    assert loaded.summary(details=True) == gp.summary(details=True)
    shuffled = X.drop(columns="sample").iloc[:, ::-1].rename(columns=str.upper).assign(extra=1)
    nullable = X.convert_dtypes().astype({"soil": "category"})
    for same in (polars, shuffled, nullable, X.astype(str)):
        np.testing.assert_array_equal(loaded.predict(same, return_std=True), expected)
    with pytest.raises(ValueError, match="no column 'dose'; the closest is 'doze'"):
        gp.predict(X.rename(columns={"dose": "doze"}))


def test_time_zones_name_instants():
    times = pd.date_range("2024-03-29", periods=120, freq="h", tz="Europe/London")
    y = np.sin(np.arange(120) / 4)
    gp = GPRegressor(kernel="se").fit(pd.DataFrame({"t": times}), y)
    assert 0.2 < gp.kernel_.lengthscale[0] < 1  # days
    tokyo = pd.DataFrame({"t": times.tz_convert("Asia/Tokyo")})
    for same in (tokyo, tokyo.astype(str), pd.DataFrame({"t": times}).astype(str)):
        np.testing.assert_allclose(gp.predict(same), y, atol=1e-3)
    with pytest.raises(ValueError, match="is not a date with a time zone"):
        gp.predict(pd.DataFrame({"t": times.tz_localize(None)}))


def test_times_of_day_and_durations_are_hours():
    hours = np.linspace(0, 23.75, 96)
    spans = [timedelta(hours=each) for each in hours]
    clocks = [(datetime(2000, 1, 1, tzinfo=UTC) + span).time() for span in spans]
    expected = GPRegressor(kernel="se").fit(hours[:, None], np.sin(hours)).evidence_
    for frame in (
        pl.DataFrame({"t": spans}),
        pl.DataFrame({"t": clocks}),
        pd.DataFrame({"t": spans}),
        pd.DataFrame({"t": clocks}),
    ):
        assert GPRegressor(kernel="se").fit(frame, np.sin(hours)).evidence_ == expected


def test_unique_or_evenly_spaced_numbers_are_kept():
    X = pd.DataFrame({"id": np.arange(100) + 1000})
    assert (
        rmse(GPRegressor().fit(X, np.sin(X["id"] / 5)), X + 0.5, np.sin((X["id"] + 0.5) / 5)) < 0.01
    )


@pytest.mark.parametrize("kernel", ["se", "se(x0) * periodic + linear"])
def test_a_column_that_varies_only_by_rounding_has_no_effect(kernel):
    X, y = wavy(60)
    X[:, 1] = np.where(X[:, 1] > 0, 0.3, 0.1 + 0.2)
    gp = GPRegressor(kernel=kernel).fit(X, y)
    moved = gp.predict(X + np.array([0, 0.5, 0]), return_std=True)
    np.testing.assert_allclose(moved, gp.predict(X, return_std=True), atol=1e-6)


def test_a_constant_column_changes_nothing():
    X, y = wavy(100)
    plain, padded = GPRegressor().fit(X, y), GPRegressor().fit(np.insert(X, 1, 7.0, axis=1), y)
    np.testing.assert_allclose(
        padded.predict(np.insert(X, 1, -50.0, axis=1)), plain.predict(X), atol=1e-6
    )
    assert "Constant      x1" in padded.summary(details=True)


@pytest.mark.parametrize("method", ["exact", "cglb", "neighbours"])
def test_gaps_widen_their_own_rows_and_spare_the_rest(method):
    (X, y), (new, new_y) = wavy(400), wavy(1000, seed=1)
    X[::5, 0] = np.nan
    gp = GPRegressor(kernel="matern52", method=method).fit(X, y)
    assert gp.evidence_.rows == 400
    assert rmse(gp, new, new_y) < 0.14
    whole = gp.predict(new, return_std=True)[1]
    new[:, 0] = np.nan
    mean, std = gp.predict(new, return_std=True)
    assert np.median(whole) < 0.14 < 0.5 < np.median(std)
    assert np.mean(np.abs(new_y - mean) < 2 * std) > 0.9


def test_a_gap_first_met_at_prediction_gets_an_honest_interval():
    gp, (new, new_y) = GPRegressor(kernel="se").fit(*wavy(200)), wavy(500, seed=1)
    new[:, 0] = np.nan
    mean, std = gp.predict(new, return_std=True)
    assert np.mean(np.abs(new_y - mean) < 2 * std) > 0.9
    assert std.mean() < 1.2


def test_gaps_in_interacting_or_rarely_set_inputs_get_honest_intervals():
    X, _ = wavy(600)
    X[:, 2] = np.arange(600) % 30 == 0
    y = X[:, 0] * X[:, 1] + 5 * X[:, 2] + 0.1 * wavy(600, seed=1)[0][:, 0]
    gp = GPRegressor(kernel="se").fit(X[:200], y[:200])
    for gaps in ([0, 1], [2]):
        new = X[200:].copy()
        new[:, gaps] = np.nan
        mean, std = gp.predict(new, return_std=True)
        assert 0.25 < np.mean(((y[200:] - mean) / std) ** 2) < 2


def test_a_gap_is_filled_from_a_related_column():
    X, y = wavy(500)
    X[:, 1] = np.exp(X[:, 0] + 0.05 * X[:, 1])
    X[::4, 0] = X[1::4, 1] = np.nan
    assert rmse(GPRegressor(kernel="se").fit(X[:300], y[:300]), X[300:], y[300:]) < 0.2


def test_that_a_value_is_missing_can_itself_tell():
    X, y = wavy(200)
    X[::4, 1], y[::4] = np.nan, y[::4] + 3
    assert rmse(GPRegressor(kernel="se").fit(X[:140], y[:140]), X[140:], y[140:]) < 0.3


@pytest.mark.parametrize("wild", [1e4, -1e12])
def test_wild_values_in_an_input_spoil_only_their_rows(wild):
    X, y = wavy(300)
    X[:4, 0], X[4:7, 1] = wild * np.arange(1, 5), wild
    assert rmse(GPRegressor().fit(X, y), *wavy(300, seed=1)) < 0.15


def test_a_skewed_input_is_compressed_only_if_that_helps():
    (X, y), (new, new_y) = wavy(300), wavy(300, seed=1)
    skewed, new_skewed = np.exp(3 * X), np.exp(3 * new)
    gp = GPRegressor().fit(skewed, y)
    assert rmse(gp, new_skewed, new_y) < 0.2
    assert "Compressed    x0" in gp.summary(details=True)
    again = log_evidence(skewed, y - gp.mean_, kernel=gp.kernel_, noise_variance=gp.noise_variance_)
    assert again.lower == pytest.approx(gp.evidence_.lower)
    assert_brackets(again, dense_evidence(gp.kernel_(skewed), y - gp.mean_, gp.noise_variance_))
    skewed = np.exp(X[:, :1])
    assert "Compressed" not in GPRegressor().fit(
        skewed, np.sin(2 * skewed[:, 0]) + 0.1 * X[:, 1]
    ).summary(details=True)


def wide(signal, rows=120, columns=200):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(rows + 400, columns))
    y = signal(X) + 0.1 * generator.normal(size=len(X))
    gp = GPRegressor().fit(X[:rows], y[:rows])
    mean, std = gp.predict(X[rows:], return_std=True)
    errors = y[rows:] - mean
    return gp, np.sqrt(np.mean(errors**2)) / y.std(), np.mean(np.abs(errors) < 1.96 * std)


def test_a_wide_table_with_a_few_real_inputs():
    gp, error, coverage = wide(lambda X: np.sin(2 * X[:, 7]) + 0.5 * X[:, 50] ** 2 + X[:, 120])
    assert set(np.argsort(gp.kernel_.lengthscale)[:3]) == {7, 50, 120}
    assert error < 0.25
    assert coverage > 0.88


@pytest.mark.parametrize(
    ("signal", "rows"), [(lambda X: X[:, 3] * X[:, 9], 150), (lambda X: X[:, :5].sum(axis=1), 60)]
)
def test_a_wide_table_whose_inputs_pay_only_together(signal, rows):
    assert wide(signal, rows)[1] < 0.25


@pytest.mark.parametrize("method", METHODS)
def test_shared_lengthscales_train_with_every_method(method):
    X, y = wavy(200, 40)
    X[::9, 5] = np.nan
    gp = GPRegressor(kernel="matern52", method=method).fit(X, y)
    assert "one shared by 39 inputs" in gp.summary(details=True)
    assert rmse(gp, *wavy(200, 40, seed=1)) < 0.16


def test_a_wide_table_in_which_every_input_counts_a_little():
    _, error, coverage = wide(lambda X: X.sum(axis=1) / 10, rows=150, columns=100)
    assert error < 0.2
    assert coverage > 0.88


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_small_table_of_a_few_inputs_is_not_overfitted(seed):
    X = np.random.default_rng(seed).normal(size=(440, 10))
    X, y = X[:, 1:], X[:, 0] + X[:, 1]
    low, high = GPRegressor().fit(X[:40], y[:40]).predict_interval(X[40:])
    assert np.mean((low < y[40:]) & (y[40:] < high)) > 0.8


def test_a_wide_table_of_noise_is_not_overfitted():
    gp, error, coverage = wide(lambda X: 0.0)
    assert error < 1.1
    assert coverage > 0.88
    assert "as noise" in gp.summary(details=True)


def test_limits_are_named(monkeypatch):
    with pytest.raises(ValueError, match="limit is 16,384"):
        GPRegressor().fit(np.zeros((3, 20_000)), [1, 2, 3])
    monkeypatch.setattr(learning, "MOST_CATEGORIES", 5)
    with pytest.raises(ValueError, match="'label' of X has 6 categories and the limit is 5"):
        GPRegressor().fit(*labelled(100))
