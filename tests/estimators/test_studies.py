"""Designed studies, with treatments, replicates and coded factors."""

import itertools

import numpy as np
import pandas as pd
import pytest

from occamgp import GPRegressor


def test_a_treatment_of_whole_groups_is_not_absorbed_by_their_own_slopes():
    generator = np.random.default_rng(0)
    animal, day = np.divmod(np.arange(240), 8)
    rates = 5 + 2.5 * (np.arange(30) % 3) + generator.normal(0, 1.5, 30)
    weight = 40 + rates[animal] * day + 4 * np.sin(day) + generator.normal(0, 0.5, 240)
    X = pd.DataFrame({"day": day, "animal": animal, "diet": animal % 3})
    gp = GPRegressor(categorical=["animal", "diet"]).fit(X, weight)
    found = gp.effects().filter(input="diet", level="2").row(0, named=True)
    observed = weight[animal % 3 == 2].mean() - weight[animal % 3 == 0].mean()
    assert found["effect"] == pytest.approx(observed, rel=0.25)
    assert 0 < found["lower"] < observed < found["upper"]


@pytest.mark.parametrize("seed", range(3))
def test_rounded_replicates_that_tie_by_chance_all_count(seed):
    age = np.repeat(np.arange(8.0), 25)
    weight = np.round(40 + 20 * age + (1 + 6 * age) * np.random.default_rng(seed).normal(size=200))
    assert len(np.unique(np.column_stack([age, weight]), axis=0)) < 170
    assert GPRegressor(kernel="se").fit(age[:, None], weight).evidence_.rows == 200


def test_suggestions_keep_to_the_levels_of_a_code():
    runs = pd.DataFrame(
        itertools.product([0, 1], [1, 2, 3], [50, 70]), columns=["on", "pot", "heat"]
    )
    output = runs["on"] - (runs["pot"] - 1.6) ** 2 + np.cos(runs.index) / 10
    gp = GPRegressor(kernel="se").fit(runs, output)
    found = gp.suggest(n=4, goal="maximize")
    assert set(found["on"]) <= {0, 1} and set(found["pot"]) <= {1, 2, 3}
    assert set(found["heat"]) - {50, 70}
    assert 1.2 < gp.suggest({"pot": (1, 3)}, goal="maximise")["pot"][0] < 1.99
