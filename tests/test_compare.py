import json

import pytest
from custom_kernels import Cauchy
from oracles import wavy

from occamgp import Evidence, GPRegressor, compare
from occamgp.cli import run

X, y = wavy(80)


def between(lower, estimate, upper, stderr=1.0):
    return Evidence(lower=lower, estimate=estimate, upper=upper, stderr=stderr, rows=10)


@pytest.mark.parametrize(
    ("evidences", "verdicts"),
    [
        ([between(9, 10, 20), between(-5, 0, 8)], ("proven",)),
        ([between(9, 10, 20), between(-5, 0, 12)], ("likely",)),
        ([between(9, 10, 20), between(-5, 6, 12)], ("open",)),
        ([between(1 + 1e-9, 1 + 1e-9, 1 + 1e-9, 0), between(1, 1, 1, 0)], ("open",)),
        ([between(9, 10, 20), Evidence(lower=0, upper=30, rows=10)], ("open",)),
        # The first is proven above the second, but not above the third's loose bound.
        ([between(9, 10, 20), between(-1, 0, 1), between(-99, -1, 50)], ("likely", "open")),
    ],
)
def test_verdicts(evidences, verdicts):
    found = compare(evidences[::-1])
    assert found.evidences == tuple(evidences)
    assert found.verdicts == verdicts
    assert found.names[-1] == "model 0"


def test_fitted_models_with_other_inputs_and_row_orders_compare():
    found = compare(
        {
            "blind": GPRegressor(kernel="se").fit(X[:, 1:], y),
            "whole": GPRegressor(kernel="se").fit(X[::-1], y[::-1]),
        }
    )
    assert (found.names, found.verdicts) == (("whole", "blind"), ("proven",))
    assert "at the fitted hyperparameters" in str(found)


def test_what_does_not_compare_is_refused():
    gp = GPRegressor(kernel="se").fit(X, y)
    for other, words in (
        (GPRegressor(kernel="se").fit(X, 2 * y), "different targets"),
        (GPRegressor(kernel="se").fit(X[1:], y[1:]), r"different rows \(80 and 79"),
        (Evidence(measure="probability"), "a density and that of 'model 1' a probability"),
        (GPRegressor(), "give a fitted model"),
    ):
        with pytest.raises(ValueError, match=words):
            compare([gp, other])
    with pytest.raises(ValueError, match="at least two"):
        compare([gp])


def test_the_command_needs_no_kernel_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    models = {"own": GPRegressor(kernel=Cauchy()), "rough": GPRegressor(kernel="matern12")}
    for name, gp in models.items():
        gp.fit(X, y).save(name)
    assert run(["compare", "rough", "own"]) == 0
    assert capsys.readouterr().out == f"{compare(models)}\n"
    assert run(["compare", "rough", "own", "--json"]) == 0
    first, last = json.loads(capsys.readouterr().out)["ranking"]
    assert (first["model"], first["beats_those_below"]) == ("own", "proven")
    assert last["evidence"]["lower"] == models["rough"].evidence_.lower
