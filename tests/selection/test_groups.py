"""Groups and average effects, against statsmodels' mixed model."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from oracles import with_policy

from occamgp import GPRegressor, kernels, log_evidence
from occamgp.errors import InputError
from occamgp.tiles import tiles_for


def study(subjects, seed=0):
    generator = np.random.default_rng(seed)
    subject, dose = np.divmod(np.arange(8 * subjects), 8)
    start, slope = generator.normal([250, 10], [25, 6], (subjects, 2)).T
    y = start[subject] + slope[subject] * dose + 15 * generator.normal(size=len(dose))
    return pd.DataFrame({"subject": 300 + subject, "dose": dose, "y": y})


TABLE, INPUTS = study(20), ["subject", "dose"]


@pytest.fixture(scope="module")
def fits():
    peer = smf.mixedlm("y ~ dose", TABLE, groups="subject", re_formula="~dose").fit(reml=False)
    return GPRegressor().fit(TABLE[INPUTS], TABLE["y"]), peer


def test_the_evidence_of_a_mixed_kernel_is_the_mixed_models_likelihood(fits):
    peer = fits[1]
    (a, b), (_, c) = peer.cov_re.to_numpy()
    slopes = kernels.Linear(variance=c, origin=-b / c).on(1) * kernels.Intercepts(variance=1).on(0)
    kernel = kernels.Intercepts(variance=a - b**2 / c).on(0) + slopes
    rest = TABLE["y"] - peer.predict(TABLE)
    found = log_evidence(TABLE[INPUTS], rest, kernel=kernel, noise_variance=peer.scale)
    assert found.estimate == pytest.approx(peer.llf, abs=1e-6)


def test_known_and_new_subjects_are_predicted_as_by_the_mixed_model(fits):
    gp, peer = fits
    assert "* intercepts(subject)" in gp.summary(details=True)
    assert np.std(gp.predict(TABLE[INPUTS]) - peer.fittedvalues) < 3
    new = pd.DataFrame({"subject": 999, "dose": [0, 7]})
    design = np.column_stack([np.ones(2), new["dose"]])
    spread = np.sqrt(np.diag(design @ peer.cov_re.to_numpy() @ design.T) + peer.scale)
    mean, std = gp.predict(new, return_std=True)
    np.testing.assert_allclose(mean, peer.predict(new), atol=5)
    # The peer's spread takes its variances and its fixed effects as known.
    assert np.all((0.95 * spread < std) & (std < 1.35 * spread)), (std, spread)


def test_an_effect_is_the_populations(fits):
    gp, peer = fits
    (found,) = gp.effects().to_dicts()
    assert found["input"] == "dose" and found["effect"] == pytest.approx(
        peer.params["dose"], abs=0.7
    )
    assert found["stderr"] == pytest.approx(peer.bse["dose"], rel=0.25)
    assert found["upper"] - found["lower"] == pytest.approx(3.92 * found["stderr"], rel=0.15)


def test_contrasts_and_slopes_are_in_the_targets_units():
    generator = np.random.default_rng(1)
    X = pd.DataFrame(
        {"soil": generator.choice(list("aabc"), 200), "x": generator.uniform(0, 100, 200)}
    )
    X["wet"] = generator.integers(2, size=200)
    X["y"] = 3 * (X["soil"] == "b") + 0.05 * X["x"] - 2 * X["wet"] + generator.normal(size=200)
    peer = smf.ols("y ~ soil + x + wet", X).fit()
    found = GPRegressor().fit(X.drop(columns="y"), X["y"]).effects()
    assert found["level"].to_list() == ["b", "c", None, None] and found["baseline"][0] == "a"
    assert np.all(np.abs(found["effect"].to_numpy() - peer.params[1:]) < peer.bse[1:])
    np.testing.assert_allclose(found["stderr"], peer.bse[1:], rtol=0.35)


@pytest.mark.parametrize("exactly_up_to", [4000, 10])
def test_whole_groups_are_left_out(exactly_up_to):
    X, y = TABLE[INPUTS].to_numpy(float)[:96], TABLE["y"].to_numpy()[:96]
    gp = GPRegressor(kernel="se(x1) + intercepts(x0)", average=False).fit(X, y)
    found = with_policy(gp, infer_exactly_up_to=exactly_up_to).leave_one_out(groups="x0")
    K, kept = gp.kernel_(X) + gp.noise_variance_ * np.eye(96), X[:, 0] != 303
    expected = gp.mean_ + K[~kept][:, kept] @ np.linalg.solve(K[kept][:, kept], y[kept] - gp.mean_)
    np.testing.assert_allclose(found.mean[~kept], expected, rtol=1e-7)
    labelled = gp.leave_one_out(groups=[f"S{each}" for each in X[:, 0]])
    np.testing.assert_allclose(labelled.std, found.std)
    with pytest.raises(InputError, match="a label for each of the 96"):
        gp.leave_one_out(groups=[1, 2])


def test_groups_of_counts():
    generator = np.random.default_rng(2)
    X = TABLE[INPUTS].assign(subject="s" + TABLE["subject"].astype(str))
    y = generator.poisson(np.exp(1 + 0.1 * X["dose"] + generator.normal(size=20).repeat(8)))
    gp = GPRegressor(likelihood="poisson").fit(X, y)
    whole, single = gp.leave_one_out(groups="subject"), gp.leave_one_out()
    assert "intercepts(subject)" in gp.summary(details=True) and 0.75 < whole.residual.std() < 1.25
    assert whole.log_density.mean() < single.log_density.mean() - 0.3


def test_groups_that_differ_mostly_in_slope_get_their_own_under_another_likelihood():
    generator = np.random.default_rng(1)
    group, day = np.divmod(np.arange(200), 10)
    rate = np.exp(
        2.5
        + 0.3 * generator.normal(size=20)[group]
        + 0.15 * generator.normal(size=20)[group] * (day - 4)
    )
    X, known = pd.DataFrame({"subject": [f"s{each}" for each in group], "day": day}), day < 7
    gp = GPRegressor(likelihood="poisson").fit(X[known], generator.poisson(rate[known]))
    error = np.log(gp.predict(X[~known]) / rate[~known])
    assert np.sqrt(np.mean(error**2)) < 0.33  # one kernel of both columns errs by 0.5


def test_products_with_a_kernel_of_groups_skip_only_zeros():
    generator = np.random.default_rng(0)
    group = np.append(generator.integers(1, 200, 1200), np.zeros(400))
    x = torch.from_numpy(np.column_stack([generator.permutation(group), generator.random(1600)]))
    own = kernels.Matern32().on(1) * kernels.Intercepts().on(0)
    kernel = kernels.Matern52().on(1) + kernels.Linear().on(1) + kernels.Intercepts().on(0) + own
    tiles, right = tiles_for(kernel, x[0]), generator.normal(size=(1600, 2))
    found = tiles.products(tiles.points(x), 0.0)
    assert found.share != 1  # which is that of the plain product
    np.testing.assert_allclose(
        found.multiply(torch.from_numpy(right)), kernel(x.numpy()) @ right, atol=1e-8
    )
