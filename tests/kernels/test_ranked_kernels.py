"""Kernels of ranks, against their formulas on SciPy's ranks."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    METHODS,
    assert_brackets,
    assert_gradient,
    dense_evidence,
    model_of,
    wavy,
)
from scipy.stats import rankdata

from occamgp import GPRegressor, kernels, load, log_evidence
from occamgp.algebra import exact, vecchia
from occamgp.errors import InputError

LENGTHS, WEIGHTS = np.array([0.3, 2.0, 0.8]), np.array([0.5, 0.1, 1.5])


def table(rows, seed=0):
    """A skewed number, a number with ties, and a category."""
    X, y = wavy(rows, seed=seed)
    return np.column_stack([np.exp(3 * X[:, 0]), X[:, 1].round(), np.digitize(X[:, 2], [-1, 1])]), y


def ranked(X):
    parts = kernels.Trees(lengthscale=LENGTHS, variance=2), kernels.Effects(variance=WEIGHTS)
    for part in parts:
        part.rank_among(torch.from_numpy(X), np.array([False, False, True]))
    return parts


def formulas(X):
    ranks = rankdata(X, axis=0) / len(X)
    steps = np.abs(ranks[:, None] - ranks)
    steps[..., 2] = (X[:, None, 2] != X[:, 2]) / 2
    return 2 * np.exp(-steps @ (1 / LENGTHS)), (1 - steps) @ WEIGHTS


def test_they_and_their_compiled_tiles_match_the_formulas():
    X, y = table(100)
    (trees, effects), (first, second) = ranked(X), formulas(X)
    for kernel, K in ((trees, first), (effects, second), (trees * effects, first * second)):
        np.testing.assert_allclose(kernel(X), K, atol=1e-12)
        model = model_of(X, y, kernel, 0.1)
        assert "compiled" in model.tiles.name
        assert exact.objective(model).value == pytest.approx(dense_evidence(K, y, 0.1))


def test_their_gradients_match_finite_differences():
    X, y = table(60)
    trees, effects = ranked(X)
    model = model_of(X, y, trees + effects + kernels.Matern52(lengthscale=[9, 1, 1]), 0.1)
    assert_gradient(exact.objective, model)
    index = vecchia.find_neighbours(model.tiles, model.points, 15)
    assert_gradient(lambda each: vecchia.likelihood(each, index), model)


def test_they_stay_covariances_far_beyond_the_training_rows():
    X, _ = table(50)
    new = np.vstack([X, table(50, 1)[0] * [1e6, -1e3, 3], -X * [1, 1, 0]])
    for kernel in ranked(X):
        assert np.linalg.eigvalsh(kernel(new)).min() > -1e-10


@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from(METHODS), st.floats(1e-3, 1))
def test_the_bounds_hold_for_them(seed, method, noise):
    X, y = table(120, seed)
    trees, effects = ranked(X)
    found = log_evidence(X, y, kernel=trees + effects, noise_variance=noise, method=method)
    assert_brackets(found, dense_evidence(sum(formulas(X)), y, noise))


def test_only_the_order_of_an_inputs_values_matters(tmp_path):
    X, y = wavy(110)
    fits = [GPRegressor(kernel="trees + effects").fit(each, y) for each in (X, np.exp(4 * X))]
    fits[1].save(tmp_path / "m")
    again = load(tmp_path / "m").predict(np.exp(4 * X))
    np.testing.assert_allclose(fits[0].predict(X), again, atol=1e-3)


def test_ranks_of_other_inputs_are_refused():
    X, y = table(30)
    with pytest.raises(InputError, match="ranks of 3 inputs"):
        GPRegressor(kernel=ranked(X)[0]).fit(X[:, :2], y)
