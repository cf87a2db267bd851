"""`occamgp forecast`."""

import io

import numpy as np
import pandas as pd
import pytest

from occamgp import GPRegressor
from occamgp.cli import run

DAYS = pd.date_range("2025-01-06", periods=63)
SALES = (
    40
    + np.array([0, 1, 2, 3, 9, 15, -8])[np.arange(63) % 7]
    + np.random.default_rng(0).normal(size=63)
)
TABLE = pd.DataFrame({"day": DAYS, "sales": SALES})


@pytest.fixture
def forecast(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(table, *flags, status=0):
        table.to_csv("data.csv", index=False)
        given = ["forecast", "data.csv", "--target", "sales", "--horizon", "1w", *flags]
        assert run(given) == status
        out, err = capsys.readouterr()
        return pd.read_csv(io.StringIO(out)) if out else None, err

    return call


def test_it_gives_the_librarys_forecast_with_a_backtest_and_a_chart(forecast, tmp_path):
    found, notes = forecast(TABLE, "--chart", "c.png", "--parts", "--backtest", "1")
    own = GPRegressor().fit(TABLE[["day"]], TABLE["sales"]).forecast("1w").steps
    np.testing.assert_allclose(found.iloc[:, -4:], own[:, 1:].to_numpy(), rtol=1e-6)
    assert found["day"][0] == "2025-03-10" and "sales_weekly" in found and "seasonal naive" in notes
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_it_replaces_only_its_own_outputs(forecast, tmp_path):
    for _ in range(2):
        forecast(TABLE, "--totals", "--backtest", "0", "--output", "f.csv", "--chart", "c.png")
    assert pd.read_csv("f.csv")["sales_mean"].item() == pytest.approx(302, abs=5)
    (tmp_path / "mine.png").write_text("a photograph")
    assert "--force" in forecast(TABLE, "--chart", "mine.png", status=2)[1]


def test_future_inputs_come_from_a_file_or_from_rows_without_a_target(forecast):
    offer = np.random.default_rng(1).integers(0, 2, 63)
    table = TABLE.assign(offer=offer, sales=SALES + 20 * offer)
    assert "'offer'" in forecast(table[:56], status=2)[1]
    table[56:].drop(columns="sales").to_csv("future.csv", index=False)
    given = forecast(table[:56], "--future", "future.csv", "--backtest", "0")[0]
    open_ended = forecast(table.assign(sales=table["sales"][:56]), "--backtest", "0")[0]
    pd.testing.assert_frame_equal(given, open_ended)
    assert np.abs(given["sales_mean"] - table["sales"][56:].to_numpy()).max() < 4


def test_a_series_that_fails_is_named_and_the_others_are_kept(forecast):
    parts = {"=north": TABLE, "new": TABLE[:1], "South": TABLE.assign(sales=SALES * 10)[:49]}
    table = pd.concat([each.assign(store=name) for name, each in parts.items()])
    found, notes = forecast(table, "--series", "store", status=1)
    assert "series 'new' failed" in notes
    assert found.groupby("store")["day"].min().to_dict() == {
        "'=north": "2025-03-10",
        "South": "2025-02-24",
    }
    assert found["sales_mean"][7:].mean() == pytest.approx(431, abs=25)
