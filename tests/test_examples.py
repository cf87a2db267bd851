"""Each example runs, and shows what it says it does."""

import runpy
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::Warning:botorch")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_table(run):
    assert 0.88 < run("table")["inside"] < 1
    assert "bmi" in Path("table.html").read_text(encoding="utf-8")


def test_forecast(run):
    assert np.sqrt(np.mean(run("forecast")["errors"] ** 2)) < 1.4
    assert Path("forecast.png").stat().st_size


def test_comparison(run, capsys):
    assert run("comparison")["ranking"].verdicts[0] == "likely"
    assert "error picks: too flexible\nThe evidence picks: right" in capsys.readouterr().out


def test_optimisation(run):
    found = run("optimisation")
    assert found["function"].optimal_value - found["y"].max() < 0.2
