"""The summary's figures, against refits and held-out rows."""

import re

import numpy as np
import pandas as pd
import pytest
from oracles import wavy

from occamgp import GPClassifier, GPRegressor, load
from occamgp.cli import run
from occamgp.numerals import rounded


def errors_in(summary):
    return [float(each.replace(",", "")) for each in re.findall(r"off by\s+([\d,.]*\d)", summary)]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (43_217.0, "43,200"),
        (-0.001234, "-0.00123"),
        (2.5e9, "2,500,000,000"),
        (0.0, "0"),
        (1e-9, "1e-09"),
    ],
)
def test_numbers_are_written_as_people_do(value, words):
    assert rounded(value) == words


def test_it_leads_with_the_error_of_dense_refits_in_the_users_units(tmp_path):
    X, y = wavy(80)
    X = pd.DataFrame(X[:, :2], columns=["size", "age"]).assign(
        dice=np.random.default_rng(3).random(80)
    )
    y = pd.Series(
        4e5 + 1e5 * np.sin(X["size"]) + 2e4 * X["age"] + 3e3 * y.std() * np.cos(range(80)),
        name="price",
    )
    gp = GPRegressor(kernel="se", average=False).fit(X, y)
    K, centred = gp.kernel_(X.to_numpy()) + gp.noise_variance_ * np.eye(80), y.to_numpy() - gp.mean_
    others = [np.arange(80) != row for row in range(80)]
    means = [
        K[~rows][0, rows] @ np.linalg.solve(K[rows][:, rows], centred[rows]) for rows in others
    ]
    summary = gp.summary()
    assert summary.startswith("Error         price is typically off by")
    assert errors_in(summary) == pytest.approx(
        [np.sqrt(np.mean((means - centred) ** 2)), y.std(ddof=0)], rel=0.005
    )
    assert "Inputs        size" in summary and "little or no effect: dice" in summary
    assert sum("nats" in line for line in summary.splitlines()) == 1
    assert not re.search(r"tiles|jitter|Kernel|\de[+-]\d", summary)
    assert max(map(len, summary.splitlines())) <= 100
    assert "Kernel        se" in gp.summary(details=True)
    gp.save(tmp_path / "model.occam")
    assert load(tmp_path / "model.occam").summary() == summary


@pytest.mark.parametrize("method", ["sgpr", "cglb", "neighbours", "svgp"])
def test_on_a_long_table_the_error_is_that_of_new_rows(method):
    generator = np.random.default_rng(0)
    X = generator.uniform(-2, 2, (9000, 3))
    y = np.sin(2 * X[:, 0]) * X[:, 1] + X[:, 2] + generator.normal(0, 0.2, 9000)
    gp = GPRegressor(kernel="se", method=method, average=False).fit(X[:4500], y[:4500])
    held_out = np.sqrt(np.mean((gp.predict(X[4500:]) - y[4500:]) ** 2))
    assert errors_in(gp.summary())[0] == pytest.approx(held_out, rel=0.06)
    assert "they hold" in gp.summary()


def test_counts_are_set_against_the_average_rate():
    generator = np.random.default_rng(0)
    X, exposure = generator.random((200, 1)), generator.uniform(1, 30, 200)
    y = generator.poisson(exposure * np.exp(2 * X[:, 0]))
    summary = GPRegressor(kernel="se", likelihood="poisson").fit(X, y, exposure=exposure).summary()
    error, naive = errors_in(" ".join(summary.split()))
    assert naive == pytest.approx(
        np.sqrt(np.mean((y - exposure * y.sum() / exposure.sum()) ** 2)), rel=0.005
    )
    assert error == pytest.approx(np.sqrt(y.mean()), rel=0.2)


def test_outliers_do_not_make_a_good_model_look_like_noise():
    generator = np.random.default_rng(0)
    X = generator.random((400, 2))
    y = X[:, 0] + generator.normal(0, 0.3, 400)
    y[:20] += generator.choice([-1, 1], 20) * generator.uniform(10, 30, 20)
    summary = " ".join(GPRegressor().fit(X, y).summary().split())
    assert "20 outliers set apart" in summary and "as noise" not in summary
    assert errors_in(summary)[0] == pytest.approx(0.3, rel=0.15)


def test_a_classifier_is_set_against_the_commonest_class():
    X, y = wavy(120)
    labels = np.where(y > np.quantile(y, 0.75), "High", "Low")
    summary = " ".join(GPClassifier(kernel="se").fit(X, labels).summary().split())
    assert summary.startswith("Accuracy") and "guessing the commonest gets 75.0%" in summary


def test_the_command_gives_details_when_asked(tmp_path, capsys):
    X, y = wavy(40)
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    command = ["fit", str(tmp_path / "t.csv"), "--target", "y", "--kernel", "se"]
    for flags in ([], ["--details"]):
        assert run([*command, "--output", str(tmp_path / "m.occam"), *flags]) == 0
        assert ("Method" in capsys.readouterr().out) == bool(flags)
