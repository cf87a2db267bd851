"""The scikit-learn contract, the kinds of input, and bad input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from oracles import quickened, wavy
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from occamgp import GPRegressor, kernels

X, y = wavy(60)


# A weight is a row's precision. Repeating a row instead would say that there is no noise.
AS_REPEATS = {"check_sample_weight_equivalence_on_dense_data": "weights are not repeats"}


@parametrize_with_checks([GPRegressor()], expected_failed_checks=lambda _: AS_REPEATS)
def test_scikit_learn_checks(estimator, check):
    check(quickened(estimator, check))


def test_matching_by_position_is_announced():
    gp = GPRegressor(kernel="se").fit(pd.DataFrame(X, columns=list("abc")), y)
    assert gp.feature_names_in_.tolist() == list("abc")
    with pytest.warns(UserWarning, match="matched by position"):
        gp.predict(X)


def test_pipeline_and_grid_search():
    choices = {"gpregressor__kernel": ["matern52", kernels.Matern52().on(1)]}
    search = GridSearchCV(make_pipeline(StandardScaler(), GPRegressor()), choices, cv=2, n_jobs=2)
    search.fit(*wavy(120))
    assert search.best_params_ == {"gpregressor__kernel": "matern52"}
    assert search.best_score_ > 0.9


@pytest.mark.parametrize(
    "convert",
    [
        lambda X, y: (torch.tensor(X, requires_grad=True), torch.tensor(y)),
        lambda X, y: (pd.DataFrame(X, columns=list("abc")), pd.Series(y)),
        lambda X, y: (pl.DataFrame(X, schema=list("abc")), pl.Series(y)),
        lambda X, y: (X.tolist(), y[:, None]),
    ],
)
def test_every_container_gives_the_same_fit(convert):
    inputs, targets = convert(X, y)
    expected = GPRegressor(kernel="se").fit(X, y).predict(X)
    np.testing.assert_array_equal(
        GPRegressor(kernel="se").fit(inputs, targets).predict(inputs), expected
    )


def spoiled(array, value):
    array = array.copy()
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("inputs", "targets", "words"),
    [
        (
            pd.DataFrame(spoiled(X, [0, np.inf, 0]), columns=list("abc")),
            y,
            "row 7 counting from 0, column 'b': an infinity",
        ),
        (X, spoiled(y, np.inf), "y holds an infinity at row 7"),
        (X, spoiled(y, 1e200), "rescale"),
        (X, y[:-1], "X has 60 rows but y has 59"),
        (X, y.reshape(60, 1, 1), "one number for each row"),
        (X[:, 0], y, "rows and columns"),
        ([[1], [2]], ["red", "blue"], "'red' is not a number"),
    ],
)
def test_bad_data_is_named_and_loses_no_earlier_fit(inputs, targets, words):
    gp = GPRegressor(kernel="se").fit(X[:, :2], y)
    before = gp.predict(X[:, :2])
    with pytest.raises(ValueError, match=words):
        gp.fit(inputs, targets)
    np.testing.assert_array_equal(gp.predict(X[:, :2]), before)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kernel": "matern"}, "Did you mean 'matern"),
        ({"method": "fast"}, "Unknown method"),
        ({"tolerance": 0}, "tolerance must be a positive"),
        ({"time_limit": "1m"}, "time_limit must be a positive"),
        ({"random_state": -1}, "random_state"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "finds no GPU"),
        ({"verbose": "loud"}, "verbose must be"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        GPRegressor(**options).fit(X, y)


def test_requests_that_cannot_fit_in_memory_are_refused():
    with pytest.raises(ValueError, match="use method 'auto'"):
        GPRegressor(method="exact").fit(*wavy(1_000_000, 1))
    with pytest.raises(ValueError, match="use return_std"):
        GPRegressor(kernel="se").fit(X, y).predict(np.zeros((50_000, 3)), return_cov=True)


def test_progress_goes_to_standard_error_only_when_asked(capsys):
    GPRegressor(kernel="se").fit(X, y)
    assert capsys.readouterr() == ("", "")
    GPRegressor(kernel="se", verbose=True).fit(X, y)
    out, err = capsys.readouterr()
    assert not out
    assert "trying starts" in err
