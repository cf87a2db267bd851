"""Updates, gradients, samples as functions and certified predictions, for every method."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from custom_kernels import Cauchy
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    KERNELS,
    METHODS,
    assert_brackets,
    dense_evidence,
    dense_posterior,
    mixed_table,
    model_of,
    wavy,
    with_policy,
)

from occamgp import GPRegressor, kernels, load
from occamgp.algebra import certificates, nystrom
from occamgp.kernels import waves
from occamgp.kernels.geometry import Compression, Geometry
from occamgp.kernels.stationary import BY_NAME

pytestmark = pytest.mark.usefixtures("two_threads")

X, y = wavy(330)
NEW = wavy(7, seed=1)[0]
COMPOSED = kernels.Matern32() * kernels.Periodic(period=6, fixed=["period", "variance"]).on(
    0
) + kernels.Linear().on([0, 1])


@pytest.fixture(scope="module", params=METHODS)
def gp(request):
    return GPRegressor(average=False, kernel="matern52", method=request.param).fit(X[:300], y[:300])


def differences(function, rows, step=1e-4):
    steps = step * np.eye(rows.shape[1])
    return np.stack([(function(rows + s) - function(rows - s)) / (2 * step) for s in steps], axis=1)


def test_an_update_conditions_on_all_the_rows(gp, tmp_path):
    gp.save(tmp_path / "m")
    # The second batch repeats inputs, which changes rows that the first had merged.
    inputs, targets = np.vstack([X, X[100:104]]), np.append(y, y[100:104] + 0.1)
    more = load(tmp_path / "m").update(X[300:], y[300:]).update(inputs[330:], targets[330:])
    assert repr(more.kernel_) == repr(gp.kernel_)
    assert (more.noise_variance_, more.mean_) == (gp.noise_variance_, gp.mean_)
    truth = dense_evidence(gp.kernel_(inputs), targets - gp.mean_, gp.noise_variance_)
    assert_brackets(more.evidence_, truth)
    assert more.evidence_.rows == 334
    assert more.evidence_.lower > truth - 0.05 * 334
    mean, covariance = dense_posterior(gp, inputs, targets, X[298:])
    found = more.predict(X[298:], return_cov=True, latent=True)
    np.testing.assert_allclose(found[0], mean, atol=1e-9 if gp.method == "exact" else 3e-3)
    np.testing.assert_allclose(found[1], covariance, atol=1e-9 if gp.method == "exact" else 1e-3)
    assert "34 rows added" in more.summary(details=True)
    assert "far outside" not in more.summary(details=True)
    assert "far outside" in more.update(NEW[:1], 50.0).summary(details=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_refit_reaches_what_a_fresh_fit_does(method):
    options = {"kernel": "se", "method": method}
    gp = GPRegressor(**options).fit(X[:40], y[:40]).update(X[40:], y[40:], refit=True)
    fresh = GPRegressor(**options).fit(X, y)
    assert gp.evidence_.targets == fresh.evidence_.targets
    assert gp.evidence_.estimate == pytest.approx(fresh.evidence_.estimate, abs=1.0)
    assert gp.mean_ == pytest.approx(y.mean())


def test_an_update_keeps_a_warp_and_its_jacobian():
    positive = np.exp(y)
    gp = GPRegressor(kernel="se", warp=True).fit(X[:80], positive[:80])
    gp.update(X[80:120], positive[80:120])
    seen = positive[:120]
    slopes = (gp.warp_(seen * (1 + 1e-6)) - gp.warp_(seen * (1 - 1e-6))) / (2e-6 * seen)
    truth = dense_evidence(gp.kernel_(X[:120]), gp.warp_(seen) - gp.mean_, gp.noise_variance_)
    assert gp.evidence_.estimate == pytest.approx(truth + np.log(slopes).sum(), abs=1e-5)
    assert gp.evidence_chain().log_density.sum() == pytest.approx(gp.evidence_.estimate)


def test_an_update_with_known_noise_and_several_targets():
    both, noise = np.column_stack([y, -y])[:90], np.linspace(0.01, 0.05, 90)
    both[85, 1] = np.nan
    gp = GPRegressor(kernel="se").fit(X[:60], both[:60], noise_variance=noise[:60])
    with pytest.raises(ValueError, match="give noise_variance"):
        gp.update(X[60:90], np.nan_to_num(both[60:]))
    assert gp.evidence_.rows == 120
    with pytest.warns(UserWarning, match="missing in 1 row"):
        gp.update(X[60:90], both[60:], noise_variance=noise[60:])
    for i, kept in enumerate(~np.isnan(both.T)):
        K = gp.kernel_[i](X[:90][kept])
        truth = dense_evidence(K, both[kept, i] - gp.mean_[i], noise[kept])
        assert gp.evidences_[i].estimate == pytest.approx(truth)


def test_an_update_learns_a_new_category_and_a_refit_an_input_that_was_constant():
    frame = pd.DataFrame({"x": X[:120, 0], "site": ["a", "b"] * 45 + ["new"] * 30, "z": 1.0})
    frame.loc[60:, "z"] = X[60:120, 1]
    target = np.sin(frame["x"]) + frame["site"].map({"a": 0, "b": 1, "new": 3}) + frame["z"]
    target += 0.05 * X[:120, 2]
    gp = GPRegressor(kernel="se").fit(frame[:60], target[:60])
    gp.update(frame[60:110], target[60:110], refit=True)
    assert gp.score(frame[110:], target[110:]) > 0.95
    assert "Constant" not in gp.summary(details=True)


def test_a_refit_with_known_noise_follows_a_target_that_has_grown():
    t, noise = np.linspace(0, 10, 80)[:, None], np.linspace(0.009, 0.011, 80)
    target = 100 * np.sin(t[:, 0] - 2) * (t[:, 0] > 2) + 0.1 * X[:80, 0]
    gp = GPRegressor(kernel="matern52").fit(t[:12], target[:12], noise_variance=noise[:12])
    gp.update(t[12:], target[12:], noise_variance=noise[12:], refit=True)
    fresh = GPRegressor(kernel="matern52").fit(t, target, noise_variance=noise)
    assert gp.evidence_.estimate == pytest.approx(fresh.evidence_.estimate, abs=0.5)


def test_no_noise_stays_one_number_over_updates():
    gp = GPRegressor(kernel="se").fit(X[:20], X[:20, 0] / 9, noise_variance=0.0)
    gp.update(X[20:40], X[20:40, 0], noise_variance=0.0, refit=True)
    gp.update(X[40:50], X[40:50, 0], noise_variance=0.0).update(X[50:60], X[50:60, 0])
    assert np.ndim(gp.noise_variance_) == 0


def test_the_model_keeps_its_own_copy_of_the_rows():
    inputs, targets = X[:30].copy(), y[:30].copy()
    gp = GPRegressor(kernel="se").fit(inputs, targets)
    before = gp.leave_one_out().mean
    inputs[:], targets[:] = 0.0, 0.0
    assert (gp.leave_one_out().mean == before).all()


@pytest.mark.parametrize("latent", [False, True])
def test_gradients_of_the_mean_and_std(gp, latent):
    def std(rows):
        return np.sqrt(gp.predict(rows, return_cov=True, latent=latent)[1].diagonal())

    rows = np.vstack([NEW, X[:1]])
    of_mean, of_std = gp.predict_gradient(rows, return_std=True, latent=latent)
    np.testing.assert_allclose(of_mean, differences(gp.predict, rows), atol=1e-5)
    np.testing.assert_allclose(of_std, differences(std, rows, 1e-3), atol=2e-4)
    np.testing.assert_allclose(gp.predict_gradient(rows), of_mean)


def test_gradients_through_a_warp_and_a_varying_noise():
    noisy = np.exp(0.5 * y[:200] + 0.1 * np.exp(X[:200, 1]) * wavy(200, seed=2)[0][:, 0])
    gp = GPRegressor(kernel="se", warp=True, heteroscedastic=True).fit(X[:200], noisy)
    assert np.ptp(np.log(gp.noise_variance_)) > 1
    for i, found in enumerate(gp.predict_gradient(NEW, return_std=True)):
        expected = differences(lambda rows, i=i: gp.predict(rows, return_std=True)[i], NEW, 1e-5)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_gradients_of_a_solve_that_was_cut_short():
    gp = GPRegressor(kernel="se", method="neighbours", time_limit=1e-9).fit(X, y)
    assert gp.model_.targets[0].posterior.residual is not None
    np.testing.assert_allclose(
        gp.predict_gradient(NEW), differences(gp.predict, NEW, 1e-6), atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:Column")
def test_gradients_on_a_mixed_table():
    table = mixed_table(120)
    frame, new = table.drop(columns="yield"), table.drop(columns="yield")[2:5]
    gp = GPRegressor(kernel="se").fit(frame, table["yield"])
    found = pd.DataFrame(gp.predict_gradient(new), columns=frame.columns)
    assert found[["sample", "soil", "watered", "remark"]].isna().all(axis=None)
    assert found["seeds"].isna().tolist() == [False, True, False]
    hour = pd.Timedelta(hours=1)
    later, sooner = (gp.predict(new.assign(sown=new["sown"] + step)) for step in (hour, -hour))
    np.testing.assert_allclose(found["sown"][[0, 2]], 12 * (later - sooner)[[0, 2]], rtol=1e-4)


def test_sampled_functions_have_the_posteriors_moments(gp):
    rows = np.vstack([NEW, X[:2], NEW[:1] + 0.05, [[30.0, 30, 30]]])
    draws = gp.sample_functions(1500)(rows)
    mean, covariance = gp.predict(rows, return_cov=True, latent=True)
    std = np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(axis=1) - mean) / std).max() < 0.1
    np.testing.assert_allclose(
        np.cov(draws) / np.outer(std, std), covariance / np.outer(std, std), atol=0.2
    )


def test_a_sampled_function_is_one_function_and_differentiable(gp):
    function = gp.sample_functions(3, random_state=4)
    np.testing.assert_allclose(function(NEW[2:4]), function(NEW)[2:4], atol=1e-9)
    np.testing.assert_array_equal(gp.sample_functions(3, random_state=4)(NEW), function(NEW))
    x = torch.tensor(NEW, requires_grad=True)
    function(x)[:, 1].sum().backward()
    np.testing.assert_allclose(x.grad, differences(lambda r: function(r)[:, 1], NEW), atol=1e-4)


@pytest.mark.parametrize("name", KERNELS)
def test_sampled_functions_vary_enough_between_close_rows(name):
    """There the variance is a tiny part of the prior's, and comes from the spectrum's far tail."""
    t = np.linspace(0, 1, 60)[:, None]
    kernel = BY_NAME[name](lengthscale=3.0, variance=1e3, fixed=["lengthscale", "variance"])
    gp = GPRegressor(kernel=kernel).fit(t, np.sin(3 * t[:, 0]), noise_variance=0.0)
    between = np.append(t[5::10] + 0.008, 1.3)[:, None]
    std = gp.predict(between, return_std=True, latent=True)[1]
    np.testing.assert_allclose(gp.sample_functions(1000)(between).std(axis=1), std, rtol=0.1)


def shaped(kernel):
    kernel.geometry = Geometry((0,), (Compression(2, anchor=-1.0, width=0.3, typical=0.5),))
    return kernel


@pytest.mark.parametrize(
    "kernel",
    [
        *(shaped(BY_NAME[name](lengthscale=[1.5, 1, 2])) for name in KERNELS),
        kernels.RationalQuadratic(alpha=0.4, lengthscale=2.0),
        kernels.Periodic(period=[1.3, 2.0], lengthscale=1.5).on([1, 2]) * kernels.Matern32().on(1),
        kernels.Linear(variance=0.1, origin=1.0) + kernels.SquaredExponential(variance=0.5),
    ],
    ids=repr,
)
def test_random_features_have_the_kernels_covariance(kernel):
    x, generator = torch.tensor(X[:12]), np.random.default_rng(0)
    x[:, 0] = x[:, 0].round()
    found = torch.cat([waves.features(kernel, x.mean(0), generator)(x) for _ in range(12)], dim=1)
    torch.testing.assert_close(found @ found.T / found.shape[1], kernel(x), atol=0.035, rtol=0.03)


def test_a_users_kernel_has_gradients_but_no_sampled_functions():
    gp = GPRegressor(kernel=Cauchy()).fit(X[:40], y[:40])
    np.testing.assert_allclose(gp.predict_gradient(NEW), differences(gp.predict, NEW), atol=1e-5)
    with pytest.raises(ValueError, match=r"Cauchy.*use sample_y"):
        gp.sample_functions()


@pytest.mark.parametrize("dense", [True, False])
def test_certified_predictions_meet_their_tolerance(gp, dense):
    if not dense:
        gp = with_policy(gp, infer_exactly_up_to=0)
    mean, covariance = dense_posterior(gp, X[:300], y[:300], NEW)
    found = gp.predict_certified(NEW, tolerance=1e-3)
    assert (np.abs(found.mean - mean) <= found.mean_error + 1e-11).all()
    assert (np.abs(found.variance - covariance.diagonal()) <= found.variance_error + 1e-12).all()
    assert (found.mean_error < 1e-3 * np.sqrt(found.variance)).all()
    assert (found.variance_error < 1e-3 * found.variance).all()


def test_the_limits_allow_for_the_rounding_of_far_inputs():
    t = np.append(X[:40, 0], 2.0**20 + X[40:60, 0])[:, None]
    gp = GPRegressor(average=False, kernel=kernels.SquaredExponential(lengthscale=1.3)).fit(
        t, y[:60]
    )
    found = gp.predict_certified(2.0**20 + NEW[:, :1])
    # The two clusters are independent, and these shifts are exact.
    mean, _ = dense_posterior(gp, t[40:] - 2.0**20, y[40:60], (2.0**20 + NEW[:, :1]) - 2.0**20)
    assert (np.abs(found.mean - mean) <= found.mean_error).all()
    assert found.mean_error.max() < 1e-6


@settings(max_examples=40)
@given(
    name=st.sampled_from(KERNELS),
    length=st.floats(0.3, 5),
    noise=st.floats(1e-4, 1),
    count=st.integers(1, 40),
    tolerance=st.sampled_from([0.1, 10.0, 1e9]),
)
def test_the_limits_hold_however_early_the_solves_stop(name, length, noise, count, tolerance):
    kernel = BY_NAME[name](lengthscale=length)
    model = model_of(X[:80], y[:80], kernel, noise)
    low_rank = nystrom.Nystrom(model, nystrom.select_points(model, count))
    solver = certificates.Solver(model, low_rank.precondition, low_rank, 0.1 * model.targets)
    points = model.tiles.points(torch.from_numpy(NEW))
    mean, variance, *limits = certificates.certify(solver, points, tolerance).numpy()
    gain = np.linalg.solve(kernel(X[:80]) + noise * np.eye(80), kernel(X[:80], NEW)).T
    assert (np.abs(mean - gain @ y[:80]) <= limits[0] + 1e-9).all()
    excess = variance - 1 + np.sum(gain * kernel(NEW, X[:80]), axis=1)
    assert ((excess > -1e-10) & (excess <= limits[1] + 1e-10)).all()


def test_one_row_is_predicted_as_it_is_among_many(gp):
    together = gp.predict(NEW, return_std=True)
    twin = pickle.loads(pickle.dumps(gp))
    with torch.inference_mode():  # what is cached here must still serve autograd
        alone = np.hstack([twin.predict(row[None], return_std=True) for row in NEW])
    np.testing.assert_allclose(alone, together, rtol=1e-8)
    np.testing.assert_allclose(
        twin.predict_gradient(NEW, return_std=True),
        gp.predict_gradient(NEW, return_std=True),
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kernel", ["se", COMPOSED], ids=["se", "composed"])
def test_one_row_among_ties_categories_and_no_noise(method, kernel):
    grid = np.column_stack([X[:, :2].round(1), (X[:, 2] > 0) + 0.0])
    gp = GPRegressor(kernel=kernel, method=method, categorical=2)
    gp.fit(grid[:200], np.sin(grid[:200, 0]) + grid[:200, 1] * grid[:200, 2])
    alone = np.hstack([gp.predict(row[None], return_std=True) for row in grid[195:205]])
    np.testing.assert_allclose(
        alone, gp.predict(grid[195:205], return_std=True), rtol=1e-3, atol=1e-6
    )
