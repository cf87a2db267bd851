"""Sobol indices against their closed form, and suggested runs against what they are for."""

import io

import numpy as np
import pandas as pd
import pytest
from oracles import wavy
from scipy import integrate, stats

from occamgp import GPRegressor
from occamgp.cli import run
from occamgp.fitted.acquisition import _log_improvement

generator = np.random.default_rng(0)
RUNS = pd.DataFrame(
    {
        "speed": generator.uniform(1, 5, 24),
        "catalyst": generator.choice(["a", "b", "c"], 24),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(0, 90, 24), "D"),
    }
)
COST = (RUNS["speed"] - 2) ** 2 + 3 * (RUNS["catalyst"] != "b") + 0.05 * generator.normal(size=24)


@pytest.fixture(scope="module")
def gp():
    return GPRegressor().fit(RUNS, COST.rename("cost"))


def test_sobol_indices_with_an_interaction():
    X = generator.uniform(-1, 1, (50, 4))
    found = GPRegressor(kernel="se").fit(X, X[:, 0] + 2 * X[:, 1] * X[:, 2] + X[:, 1])
    table = found.sensitivity([(-1, 1)] * 4).sort("input")
    for name, truth in (("first_order", [0.3, 0.3, 0, 0]), ("total", [0.3, 0.7, 0.4, 0])):
        np.testing.assert_allclose(table[name], truth, atol=0.03)
        assert (table[f"{name}_lower"] - 1e-3 <= np.array(truth)).all()
        assert (table[f"{name}_upper"] + 1e-3 >= np.array(truth)).all()


def test_few_runs_leave_the_indices_open():
    X = generator.uniform(-1, 1, (6, 3))
    table = GPRegressor(kernel="se").fit(X, np.sin(3 * X).sum(axis=1)).sensitivity()
    assert (table["total_upper"] - table["total_lower"]).max() > 0.4


@pytest.mark.parametrize("gain", [2.0, 0.0, -3.0, -20.0])
def test_expected_improvement_far_into_the_tail(gain):
    scaled = integrate.quad(lambda x: x * np.exp(x * gain - x**2 / 2), 0, 30)[0]
    assert _log_improvement(np.array(gain), np.array(1.0)) == pytest.approx(
        np.log(scaled) - gain**2 / 2
    )


def test_it_finds_the_optimum_among_numbers_categories_and_dates(gp):
    (best,) = gp.suggest(goal="minimise").to_dicts()
    assert best["catalyst"] == "b" and best["speed"] == pytest.approx(2, abs=0.4)
    bounds = {"speed": (2.5, 5.5), "catalyst": ["a", "b"], "day": "2024-02-01"}
    runs = gp.suggest(bounds, 3, goal="maximise")
    assert runs.row(0)[:2] == (5.5, "a") and runs.n_unique() == 3
    assert runs["speed"].min() >= 2.5 and set(runs["day"].dt.month()) == {2}
    assert gp.predict(runs).shape == (3,)


def test_candidates_come_back_as_they_were_given(gp):
    candidates = RUNS.assign(speed=np.linspace(0, 6, 24), catalyst="b", note=range(24))
    assert gp.suggest(candidates, goal="minimise")["speed"].item() == pytest.approx(2, abs=0.5)
    assert gp.suggest(candidates=candidates, n=24)["note"].nunique() == 24


def test_exploring_takes_more_variance_than_runs_at_random():
    X, y = wavy(12, 2)
    gp, region = (
        GPRegressor(kernel="matern52").fit(X, y),
        stats.qmc.Halton(2, seed=0).random(200) * 6 - 3,
    )

    def left(runs):
        joint = gp.predict(np.r_[runs, region], return_cov=True)[1]
        return np.trace(
            joint[6:, 6:] - joint[6:, :6] @ np.linalg.solve(joint[:6, :6], joint[:6, 6:])
        )

    assert left(gp.suggest([(-3, 3)] * 2, 6)) < min(
        left(each) for each in np.split(region[:60], 10)
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"goal": "minimse"}, "Did you mean 'minimise'"),
        ({"bounds": {"sped": (1, 2)}}, "speed"),
        ({"bounds": {"speed": (3, 1)}}, r"must be \(low, high\)"),
        ({"bounds": {"catalyst": "z"}}, "knows only these categories"),
        ({"bounds": {"speed": 1, "day": "2024-01-01"}, "n": 4}, "only 3 different runs"),
        ({"bounds": {}, "candidates": RUNS}, "not both"),
        ({"n": 1000}, "at most 256"),
    ],
)
def test_mistakes_are_named(gp, options, words):
    with pytest.raises(ValueError, match=words):
        gp.suggest(**options)


def test_the_command(gp, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gp.save("m")
    RUNS.assign(label=[f"=run {i}" for i in range(24)]).to_csv("possible.csv", index=False)
    assert run(["suggest", "m", "--goal", "minimise", "--bounds", "speed=3..4", "-n", "2"]) == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert found["speed"][0] == 3 and found["cost_mean"][0] == pytest.approx(1, abs=0.3)
    assert run(["suggest", "m", "possible.csv", "--goal", "maximise"]) == 0
    assert f"'=run {COST.argmax()}" in capsys.readouterr().out
    assert run(["suggest", "m", "--bounds", "speed"]) == 2
