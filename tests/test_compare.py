import json

import numpy as np
import pytest
from custom_kernels import Cauchy
from oracles import wavy
from sklearn.datasets import load_iris

from occamgp import Evidence, GPClassifier, GPRegressor, compare, load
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
    assert (found.names, found.verdicts) == (("whole", "blind"), ("likely",))
    assert "integrated out" in str(found)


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
    assert (first["model"], first["beats_those_below"]) == ("own", "likely")
    assert last["evidence"]["lower"] == models["rough"].evidence_.lower


def test_classifiers_compare_only_on_rows_that_are_known_to_be_the_same(tmp_path):
    flowers, kinds = load_iris(return_X_y=True)

    def fitted(rows, columns=slice(None), kernel="se", scale=1):
        gp = GPClassifier(kernel=kernel, likelihood="one_hot")
        return gp.fit(scale * flowers[rows][:, columns], kinds[rows])

    even, odd = np.arange(0, 150, 2), np.arange(1, 150, 2)
    shuffled = np.random.default_rng(0).permutation(even)
    for other in (odd, np.random.default_rng(1).permutation(odd)):
        halves = compare([fitted(even), fitted(other, [0])])
        assert halves.verdicts == ("open",) and "different rows" in str(halves)
    assert compare([fitted(shuffled), fitted(shuffled + 1)]).verdicts == ("open",)
    fitted(even).save(tmp_path / "m")
    for same in (
        [load(tmp_path / "m"), fitted(shuffled, [0])],  # they share an input
        [fitted(even, [1, 3], scale=10), fitted(shuffled, [0, 1])],  # in any units
        [fitted(shuffled, [2, 3], scale=10), fitted(shuffled, [0])],  # or an irregular order
    ):
        assert compare(same).verdicts == ("likely",) and "different rows" not in str(compare(same))


def test_ratings_from_different_rows_are_not_ranked():
    ratings = np.repeat([1.0, 2.0, 3.0, 4.0], 20)
    inputs = np.column_stack([ratings + 0.2 * X[:, 0], X[:, 1]])
    first = GPRegressor(kernel="se").fit(inputs[::2], ratings[::2])
    for rows, verdict in ((slice(1, None, 2), "open"), (slice(0, None, 2), "likely")):
        blind = GPRegressor(kernel="se").fit(inputs[rows, 1:], ratings[rows])
        assert compare([first, blind]).verdicts == (verdict,)
