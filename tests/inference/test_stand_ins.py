"""Neighbours under likelihoods that are not Gaussian, against dense variational inference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import with_policy
from scipy.special import expit, log_expit
from scipy.stats import poisson

from occamgp import GPClassifier, GPRegressor, kernels, load
from occamgp.inference.stand_ins import StandInVecchia
from occamgp.likelihoods.classes import Bernoulli
from occamgp.likelihoods.counts import Poisson
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.policy import Policy
from occamgp.runtime.run import Run
from occamgp.selection.tasks import TargetRows, task_for
from occamgp.tiles import tiles_for

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
LOG_PROBS = {
    Poisson: lambda y, f: poisson.logpmf(y, np.exp(f)),
    Bernoulli: lambda y, f: log_expit((2 * y - 1) * f),
}
EARLY = Policy(neighbours_from=300, kernel_comparison_work=0.0, subset_rows=300)


def field(rows, kernel, seed=0):
    generator = np.random.default_rng(seed)
    X = generator.uniform(size=(rows, 2))
    f = np.linalg.cholesky(kernel(X) + 1e-8 * np.eye(rows)) @ generator.normal(size=rows)
    return X, f, generator


def dense_optimum(K, constant, y, log_prob):
    """The best Gaussian q by damped fixed points: its ELBO, means and variances."""
    precisions, shifts = np.ones(len(y)), np.zeros(len(y))
    for _ in range(150):
        S = K - K @ np.linalg.solve(K + np.diag(1 / precisions), K)
        mean, deviation = S @ shifts, np.sqrt(S.diagonal())
        each = log_prob(y[:, None], constant + mean[:, None] + deviation[:, None] * NODES)
        aim = -(each * (NODES**2 - 1)) @ WEIGHTS / deviation**2  # by Stein's lemma
        shifts += 0.3 * (each * NODES @ WEIGHTS / deviation + aim * mean - shifts)
        precisions += 0.3 * (aim - precisions)
    ratio = np.linalg.solve(K, S)
    twice = np.trace(ratio) + mean @ np.linalg.solve(K, mean) - len(y) - np.linalg.slogdet(ratio)[1]
    return (each @ WEIGHTS).sum() - twice / 2, mean, deviation**2


def inferred_and_dense(kind, kernel, seed, policy):
    X, f, generator = field(60, kernel, seed)
    y = generator.poisson(np.exp(f)) if kind is Poisson else np.append([0, 1], f[2:] > 0)
    rows = TargetRows(inputs=X, targets=y.astype(float), categorical=np.zeros(2, bool))
    task = task_for(GP(Mean(), kernel, kind()), rows, run := Run(policy=policy))
    found = StandInVecchia(task.data, run).infer(task.gp)
    X, y = task.data.inputs.numpy(), task.data.targets.numpy()
    return found, task, dense_optimum(kernel(X), task.gp.mean.constant[0], y, LOG_PROBS[kind])


@pytest.mark.parametrize("kind", LOG_PROBS)
def test_with_all_rows_for_neighbours_it_is_dense_variational_inference(kind):
    kernel, policy = kernels.Matern12(lengthscale=0.3), Policy(fewest_neighbours=63)
    found, task, (elbo, mean, variance) = inferred_and_dense(kind, kernel, 0, policy)
    assert found.evidence.estimate == pytest.approx(elbo, abs=0.02)
    assert elbo - 0.06 * 60 < found.evidence.lower <= elbo
    tiles = tiles_for(kernel, task.data.centre)
    ours = found.posterior.marginals(tiles, tiles.points(task.data.inputs))
    np.testing.assert_allclose(ours[0][:, 0], mean, atol=0.02)
    np.testing.assert_allclose(ours[1][:, 0], variance, rtol=0.03)


@settings(max_examples=12)
@given(st.sampled_from(list(LOG_PROBS)), st.floats(0.03, 1), st.floats(0.1, 3), st.integers(0, 99))
def test_the_lower_bound_holds_with_few_neighbours(kind, lengthscale, variance, seed):
    kernel = kernels.Matern32(lengthscale=lengthscale, variance=variance)
    policy = Policy(fewest_neighbours=3, cheap_neighbours=3, local_neighbours=3)
    found, _, (elbo, *_) = inferred_and_dense(kind, kernel, seed, policy)
    assert -np.inf < found.evidence.lower <= elbo + 1e-3


def test_the_default_resolves_a_rough_field_of_counts(tmp_path):
    X, f, generator = field(1300, kernels.Matern12(lengthscale=0.05))
    y, new = generator.poisson(np.exp(1 + f)), slice(1000, None)
    gp = with_policy(GPRegressor(likelihood="poisson"), EARLY).fit(X[:1000], y[:1000])
    assert gp.evidence_.method == "neighbours" and "neighbours" in gp.summary(details=True)
    assert isinstance(gp.kernel_, kernels.Matern12)
    np.testing.assert_allclose(gp.kernel_.lengthscale, 0.05, rtol=0.35)
    low, high = np.log(gp.predict_interval(X[new], latent=True)) - 1
    assert 0.9 < np.mean((low < f[new]) & (f[new] < high)) < 0.99
    gp.save(tmp_path / "m")
    np.testing.assert_array_equal(load(tmp_path / "m").predict(X[new]), gp.predict(X[new]))
    assert gp.sample_y(X[new][:5], 3).shape == (5, 3)
    before = np.abs(np.log(gp.predict(X[new])) - 1 - f[new]).mean()
    assert gp.update(X[new], y[new]).evidence_.method == "neighbours"
    assert np.abs(np.log(gp.predict(X[new])) - 1 - f[new]).mean() < 0.8 * before


def test_a_smooth_field_keeps_its_inducing_points():
    X, f, generator = field(600, kernels.Matern52(lengthscale=0.6))
    gp = with_policy(GPClassifier(kernel="se"), EARLY).fit(X, generator.random(600) < expit(2 * f))
    assert gp.evidence_.method == "svgp"


def test_neighbours_by_name_learn_a_likelihoods_own_parameter():
    X, f, generator = field(900, kernels.Matern32(lengthscale=0.2))
    y = generator.negative_binomial(2, 2 / (2 + np.exp(2 + f)))
    options = {"kernel": "matern32", "likelihood": "negative_binomial"}
    ours, peer = (GPRegressor(method=m, **options).fit(X, y) for m in ("neighbours", "svgp"))
    assert ours.likelihood_.dispersion == pytest.approx(peer.likelihood_.dispersion, rel=0.1)
    assert ours.evidence_.estimate == pytest.approx(peer.evidence_.elbo, abs=6)
    with pytest.raises(ValueError, match="two classes or ordered ones"):
        GPClassifier(method="neighbours").fit(X[:30], np.arange(30) % 3)


def test_leaving_out_does_not_depend_on_the_order_of_many_rows():
    generator = np.random.default_rng(0)
    X = np.sort(generator.uniform(0, 30, 6000))[:, None]
    y = generator.poisson(np.exp(2 + np.sin(X[:, 0])))
    gp = GPRegressor(kernel="se", likelihood="poisson", method="svgp").fit(X, y)
    np.testing.assert_allclose(gp.leave_one_out().mean, gp.predict(X), rtol=0.05)


def test_learned_noise_does_not_hide_a_rough_field():
    X, f, generator = field(3000, kernels.Matern12(lengthscale=0.06), seed=1)
    y, seen = f + 0.2 * generator.normal(size=len(f)), slice(2400)
    model = GPRegressor().fit(X[seen], np.minimum(y, 0.8)[seen], censored=y[seen] > 0.8)
    low, high = model.predict_interval(X[2400:], latent=True)
    assert isinstance(model.kernel_, kernels.Matern12)
    assert 0.9 < np.mean((low < f[2400:]) & (f[2400:] < high)) < 0.98
