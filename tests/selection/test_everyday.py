"""What the default chooses for a table: steps, codes, a warp, a varying noise and outliers."""

import numpy as np
import pandas as pd
import pytest
import torch
from oracles import assert_brackets, dense_evidence, wavy, with_policy
from scipy.stats import norm

from occamgp import GPClassifier, GPRegressor, load
from occamgp.integrations.botorch import BoTorchModel
from occamgp.kernels.ranked import has_ranks
from occamgp.policy import Policy
from occamgp.selection.outliers import outliers_among


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def steps(rows, seed=0):
    X, noise = wavy(rows, 4, seed=seed)[0], np.random.default_rng(seed + 7).normal(size=rows)
    f = 2.0 * (X[:, 0] > 0.3) + 1.5 * (X[:, 1] > -0.5) * (X[:, 2] > 0) + 0.3 * X[:, 3]
    return X, f + 0.1 * noise, f


def smooth(rows, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.uniform(-2, 2, (rows, 2))
    return X, np.sin(2 * X[:, 0]) + 0.5 * X[:, 1], generator.normal(size=rows)


def mistyped(rows, seed=0):
    X, f, noise = smooth(rows, seed)
    y = 20 + f + 0.1 * noise
    y[[7, 30]] *= [10, 0.1]
    return X, y, 20 + f


def skewed(rows, seed=0):
    X, f, noise = smooth(rows, seed)
    return X, np.exp(f + 0.3 * noise), np.exp(f + 0.045)


def fanning(rows, seed=0):
    X, f, noise = smooth(rows, seed)
    return X, f + 0.05 * np.exp(X[:, 0] + 1) * noise, f


def counts(rows, seed=0):
    X, f, _ = smooth(rows, seed)
    return X, np.random.default_rng(seed).poisson(np.exp(1.5 * f)) * 1.0, np.exp(1.5 * f)


KINDS = {each.__name__: each for each in (steps, mistyped, skewed, fanning, counts)}


@pytest.fixture(scope="module")
def fits():
    return {name: GPRegressor().fit(*make(220)[:2]) for name, make in KINDS.items()}


def test_steps_get_a_kernel_of_ranks_with_its_true_evidence(fits):
    gp, (X, y, _), (new, _, f) = fits["steps"], steps(220), steps(500, 1)
    plain = GPRegressor(kernel="matern32").fit(X, y)
    assert has_ranks(gp.kernel_)
    assert rmse(gp.predict(new), f) < 0.8 * rmse(plain.predict(new), f)
    assert_brackets(gp.evidence_, dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_))


@pytest.mark.parametrize("dense", [8192, 300])
def test_so_do_the_steps_of_a_long_table(dense):
    (X, y, _), (new, _, f) = steps(450), steps(500, 1)
    sizes = dict.fromkeys(["train_exactly_up_to", "infer_exactly_up_to", "block_rows"], 200)
    sizes |= {"structure_exactly_up_to": 100, "pilot_exactly_up_to": 100, "cheap_neighbours": 15}
    gp = with_policy(GPRegressor(tolerance=1.0), dense_up_to=dense, **sizes).fit(X, y)
    assert has_ranks(gp.kernel_) and rmse(gp.predict(new), f) < 0.25
    each = gp.model_.targets[0].row_noises  # errors are larger at the steps, so the noise may vary
    noise = gp.noise_variance_ if each is None else each
    assert_brackets(gp.evidence_, dense_evidence(gp.kernel_(X), y - gp.mean_, noise))


@pytest.mark.parametrize("seed", range(3))
def test_plain_data_get_the_plain_model(seed):
    X, f, noise = smooth(120, seed)
    gp = GPRegressor().fit(X, f + 0.1 * noise)
    target = gp.model_.targets[0]
    assert gp.warp_ is None and not target.outliers and target.row_noises is None
    assert not has_ranks(gp.kernel_) and not target.never_negative


@pytest.mark.parametrize("make", [mistyped, skewed, fanning])
def test_a_named_kernel_is_the_plain_gaussian_model(make):
    X, y, _ = make(80)
    gp = GPRegressor(kernel="se").fit(X, y)
    assert_brackets(gp.evidence_, dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_))


def test_mistyped_targets_are_named_and_change_nothing(fits):
    gp, (new, _, f) = fits["mistyped"], mistyped(500, 1)
    assert set(gp.model_.targets[0].outliers) == {7, 30} and gp.warp_ is None
    assert "row 7 (" in gp.summary(details=True) and "row 30 (" in gp.summary(details=True)
    low, high = gp.predict_interval(new)
    assert rmse(gp.predict(new), f) < 0.05 and np.median(high - low) < 0.5


def test_the_evidence_with_outliers_is_that_of_their_own_noises(fits):
    gp, (X, y, _) = fits["mistyped"], mistyped(220)
    noises = np.full(len(y), gp.noise_variance_)
    for row, multiple in gp.model_.targets[0].outliers.items():
        noises[row] *= multiple
    K = gp.kernel_(X) + np.diag(noises)
    assert_brackets(gp.evidence_, dense_evidence(K, y - gp.mean_, 0.0))


@pytest.mark.parametrize("freedoms", [3, 6, 1000])
def test_a_long_tail_is_no_outlier(freedoms):
    scores = np.random.default_rng(0).standard_t(freedoms, (10, 1000))
    assert sum(outliers_among(each, Policy()).any() for each in scores) <= 1


@pytest.mark.parametrize("name", ["skewed", "counts"])
def test_a_target_that_cannot_be_negative_never_is(fits, name):
    gp, (new, y, f) = fits[name], KINDS[name](1000, 1)
    low, high = gp.predict_interval(new)
    assert gp.warp_ is not None or gp.likelihood_.discrete
    assert np.mean((low <= y) & (y <= high)) > 0.9
    assert np.median(np.abs(gp.predict(new) / f - 1)[f > 1]) < 0.15
    for values in (low, gp.predict(new), gp.predict_quantiles(9 * new, 1e-4)):
        assert values.min() >= 0
    assert gp.sample_y(new[:50], 200).min() >= 0


def test_the_evidence_of_a_chosen_warp_has_its_jacobian(fits):
    gp, (X, y, _) = fits["skewed"], skewed(220)
    slopes = (gp.warp_(y * (1 + 1e-6)) - gp.warp_(y * (1 - 1e-6))) / (2e-6 * y)
    truth = dense_evidence(gp.kernel_(X), gp.warp_(y) - gp.mean_, gp.noise_variance_)
    assert gp.evidence_.estimate == pytest.approx(truth + np.log(slopes).sum(), abs=1e-3)


def test_intervals_follow_a_noise_that_varies(fits):
    new = np.column_stack([np.linspace(-1.5, 1.5, 7), np.zeros(7)])
    std = fits["fanning"].predict(new, return_std=True)[1]
    assert np.abs(np.log(std / (0.05 * np.exp(new[:, 0] + 1)))).max() < 0.4


def test_a_varying_noise_does_not_collapse_under_a_rough_function():
    (X, y, _), (new, fresh, _) = steps(250), steps(500, 1)
    scores = []
    for varies in (False, True):
        gp = GPRegressor(kernel="matern12", heteroscedastic=varies).fit(X, y)
        again = gp.predict(X, return_std=True)
        replicates = steps(250)[2] + 0.1 * np.random.default_rng(3).normal(size=250)
        scores.append(norm.logpdf(fresh, *gp.predict(new, return_std=True)).mean())
        scores.append(norm.logpdf(replicates, *again).mean())
    assert scores[2] > scores[0] - 0.1 and scores[3] > scores[1] - 1


def test_whole_numbers_may_be_codes():
    generator = np.random.default_rng(0)
    store, x = generator.integers(0, 40, 900), generator.uniform(size=900)
    X, f = pd.DataFrame({"store": store, "x": x}), generator.normal(size=40)[store] + 2 * x
    y = f + 0.3 * generator.normal(size=900)
    errors = [
        rmse(GPRegressor(categorical=given).fit(X[:300], y[:300]).predict(X[300:]), f[300:])
        for given in (None, "store")
    ]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("name", KINDS)
def test_a_wild_input_gets_a_wide_interval_and_a_sane_mean(fits, name):
    gp, (X, y, _) = fits[name], KINDS[name](220)
    wild = X[:4].copy()
    wild[:, -1] = [1e9, -1e9, 99999, -99999]
    (low, high), usual = gp.predict_interval(wild), gp.predict_interval(X[:4])
    assert np.abs(gp.predict_quantiles(wild, 0.5) - y.mean()).max() < 10 * np.ptp(y)
    assert np.isfinite(high).all() and np.max((high - low) / np.subtract(*usual[::-1])) > 2


@pytest.mark.parametrize("name", KINDS)
def test_every_method_works_on_what_was_chosen(fits, name, tmp_path):
    if name == "counts":  # a likelihood of counts lacks some, and has tests of its own
        fits = {name: GPRegressor(likelihood="gaussian").fit(*KINDS[name](220)[:2])}
    fits[name].save(tmp_path / "m")
    gp, (new, y, _) = load(tmp_path / "m"), KINDS[name](40, 1)
    mean, std = gp.predict(new, return_std=True)
    np.testing.assert_equal((mean, std), fits[name].predict(new, return_std=True))
    assert (
        gp.summary(details=True) == fits[name].summary(details=True)
        and len(gp.hyperparameters()) > 2
    )
    draws = gp.sample_y(new, 3000, random_state=0)
    unfloored = np.all(draws != 0, axis=1)
    assert np.abs((draws.mean(axis=1) - mean) / std)[unfloored].max() < 0.12
    np.testing.assert_allclose(gp.predict(new, return_cov=True)[1].diagonal(), std**2, rtol=0.02)
    step = 1e-6 * np.eye(new.shape[1])[0]
    slopes = (gp.predict(new + step) - gp.predict(new - step)) / 2e-6
    np.testing.assert_allclose(gp.predict_gradient(new)[:, 0], slopes, rtol=0.01, atol=0.01)
    function = gp.predict(new, return_std=True, latent=True)
    paths = gp.sample_functions(200, random_state=0)(new)
    assert np.abs((paths.mean(axis=1) - function[0]) / function[1]).max() < 0.5
    assert np.isfinite(gp.predict_certified(new[:3]).mean).all()
    assert np.isfinite(gp.leave_one_out().residual).all() and len(gp.sensitivity()) > 1
    assert len(gp.suggest(new, 2, goal="maximise")) == 2
    posterior = BoTorchModel(gp).posterior(torch.from_numpy(new[:, None]))
    theirs = posterior.mean.detach().numpy().ravel()
    theirs = theirs.clip(min=0) if y.min() >= 0 else theirs  # BoTorch's view has no floor
    assert np.abs((theirs - function[0]) / std).max() < 0.2
    gp.report(tmp_path / "r.html")
    assert gp.update(new[8:29], y[8:29]).evidence_.rows == 241
    assert gp.update(new[31:], y[31:], refit=True).evidence_.rows == 250


def test_the_classifier_finds_steps_too(tmp_path):
    (X, y, _), (new, fresh, _) = steps(250), steps(600, 1)
    GPClassifier().fit(X, y > 1.2).save(tmp_path / "m")
    truth = np.arange(600), (fresh > 1.2).astype(int)
    ours, plain = (
        -np.log(each.predict_proba(new)[truth]).mean()
        for each in (load(tmp_path / "m"), GPClassifier(kernel="matern52").fit(X, y > 1.2))
    )
    assert ours < 0.9 * plain


@pytest.mark.parametrize("options", [{}, {"kernel": "se", "heteroscedastic": True}])
def test_a_quiet_start_before_a_noisy_signal_gets_a_narrow_interval(options):
    generator = np.random.default_rng(0)
    x = generator.uniform(0, 60, 130).round(0)[:, None] + 0.5
    is_loud = x[:, 0] > 15
    y = is_loud * 80 * np.sin((x[:, 0] - 15) / 4) + np.where(is_loud, 25, 1.5) * generator.normal(
        size=130
    )
    quiet, loud = GPRegressor(**options).fit(x, y).predict([[6.0], [35.0]], return_std=True)[1]
    assert quiet < 5 and 18 < loud < 38


def test_near_copies_do_not_draw_a_varying_noise_to_nothing():
    generator = np.random.default_rng(0)
    x = generator.uniform(size=(150, 1))
    y = np.sin(6 * x[:, 0]) + 0.3 * generator.normal(size=150)
    again = x[:, 0] < 0.3  # entered twice, with other rounding
    X = np.vstack([x, x[again] + 1e-4])
    gp = GPRegressor(kernel="matern12", heteroscedastic=True).fit(X, [*y, *(y[again] + 1e-4)])
    assert gp.predict(x[again], return_std=True)[1].min() > 0.05
