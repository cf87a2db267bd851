"""Priors, the mixture and the integrated evidence, against quadrature and simulation."""

import copy

import numpy as np
import pytest
from oracles import covariance, dense_evidence, wavy, with_policy
from scipy import stats
from scipy.special import logsumexp, softmax

from occamgp import GPClassifier, GPRegressor, compare, kernels, load
from occamgp.algebra.batched import Evidences
from occamgp.fitted.training_rows import training_rows
from occamgp.policy import Policy
from occamgp.selection import averaging

X, y = wavy(14, 1, noise=0.2)
NEW = np.array([[-3.0], [0.3], [6.0]])


def dense_parts(gp, inputs, targets, new):
    """Each component's weight, and its mean and covariance at new rows by dense algebra."""
    for each in gp.model_.targets[0].components:
        kernel, constant = each.gp.covariance, each.gp.mean.constant[0]
        noisy = kernel(inputs) + each.gp.likelihood.variance * np.eye(len(inputs))
        gain = np.linalg.solve(noisy, kernel(inputs, new)).T
        joint = kernel(new) - gain @ kernel(inputs, new)
        yield (
            each.weight,
            constant + gain @ (targets - constant),
            joint,
            each.gp.likelihood.variance,
        )


@pytest.fixture(scope="module")
def gp():
    return GPRegressor(kernel="matern52").fit(X, y)


@pytest.fixture(scope="module")
def quadrature():
    """Over a grid of the three logarithms, with the documented priors written out afresh."""
    spread, variance = X.std(), y.var()
    priors = [
        (np.log(2.5 * spread), np.hypot(1.2, 1.0), np.log(spread) + np.array([-6, 7])),
        (np.log(4 * variance), 3.5, np.log(variance * np.array([1e-8, 1e4]))),
        (np.log(1e-3 * variance), 5.5, np.log(variance * np.array([1e-6, 10]))),
    ]
    axes, logs = [], []
    for centre, deviation, ends in priors:
        edges = np.linspace(*ends, 41)
        axes.append(np.exp((edges[1:] + edges[:-1]) / 2))
        cells = np.diff(stats.norm.cdf(edges, centre, deviation))
        logs.append(np.log(cells / cells.sum()))
    both, values, means, variances = np.vstack([X, NEW]), [], [], []
    for length in axes[0]:
        K = axes[1][:, None, None, None] * covariance("matern52", both, both, length, 1.0)
        K = K + variance + axes[2][:, None, None] * np.eye(17)
        gain = np.linalg.solve(K[..., :14, :14], K[..., :14, 14:])
        squares = np.linalg.inv(K[..., :14, :14]) @ (y - y.mean()) @ (y - y.mean())
        values.append(-(squares + np.linalg.slogdet(2 * np.pi * K[..., :14, :14])[1]) / 2)
        means.append(y.mean() + (y - y.mean()) @ gain)
        variances.append(np.diagonal(K, 0, 2, 3)[..., 14:] - np.sum(gain * K[..., :14, 14:], -2))
    joint = (np.array(values) + sum(np.ix_(*logs))).ravel()
    return (
        logsumexp(joint),
        softmax(joint),
        np.reshape(means, (-1, 3)),
        np.reshape(variances, (-1, 3)),
    )


def test_the_integrated_evidence_and_its_error_against_quadrature(quadrature):
    fits = [GPRegressor(kernel="matern52", random_state=seed).fit(X, y) for seed in range(8)]
    found = np.array(
        [(each.integrated_evidence_.estimate, each.integrated_evidence_.stderr) for each in fits]
    )
    assert found[:, 0].mean() == pytest.approx(quadrature[0], abs=0.06)
    assert (np.abs(found[:, 0] - quadrature[0]) < 3 * found[:, 1] + 0.03).all() and found[
        :, 1
    ].max() < 0.1
    assert fits[0].integrated_evidence_.lower == -np.inf


def test_the_intervals_against_quadrature(gp, quadrature):
    _, weights, means, variances = quadrature
    for probability in (0.05, 0.5, 0.95):
        below = weights @ stats.norm.cdf(
            gp.predict_quantiles(NEW, probability), means, variances**0.5
        )
        np.testing.assert_allclose(below, probability, atol=0.06 if probability == 0.5 else 0.025)


def test_the_fitted_values_are_the_posteriors_mode(gp):
    table = gp.hyperparameters()
    assert (table["prior_lower"] < table["lower"]).any() and (
        table["prior_upper"] > table["value"]
    ).all()

    def log_posterior(logs):
        K = covariance("matern52", X, X, *np.exp(logs[:2]))
        steps = logs - np.log([2.5 * X.std(), 4 * y.var(), 1e-3 * y.var()])
        return (
            dense_evidence(K, y - y.mean(), np.exp(logs[2]))
            - np.sum((steps / [2.44**0.5, 3.5, 5.5]) ** 2) / 2
        )

    mode = np.log(table["value"].to_numpy())
    assert all(
        log_posterior(mode + step) < log_posterior(mode)
        for step in 0.1 * np.r_[np.eye(3), -np.eye(3)]
    )
    plain = GPRegressor(kernel="matern52", average=False).fit(X, y)
    assert plain.evidence_.estimate > gp.evidence_.estimate and plain.integrated_evidence_ is None


def test_every_answer_is_the_mixtures(gp, tmp_path):
    weights, means, joints, noises = map(np.array, zip(*dense_parts(gp, X, y, NEW), strict=True))
    mean = weights @ means
    joint = np.tensordot(weights, joints, 1) + (weights * (means - mean).T) @ (means - mean)
    np.testing.assert_allclose(gp.predict(NEW, return_cov=True, latent=True)[1], joint, atol=1e-8)
    std = np.sqrt(joint.diagonal() + weights @ noises)
    np.testing.assert_allclose(gp.predict(NEW, return_std=True), [mean, std], atol=1e-8)
    np.testing.assert_allclose(gp.predict(NEW[:1], return_std=True), [mean[:1], std[:1]], atol=1e-8)
    deviations = np.sqrt(joints.diagonal(0, 1, 2) + noises[:, None])
    np.testing.assert_allclose(
        weights @ stats.norm.cdf(gp.predict_interval(NEW)[1], means, deviations), 0.975
    )
    certified = gp.predict_certified(NEW)
    assert (np.abs(certified.mean - mean) <= certified.mean_error + 1e-9).all()
    assert (np.abs(certified.variance - joint.diagonal()) <= certified.variance_error + 1e-9).all()
    ahead, behind = (np.array(gp.predict(NEW + h, return_std=True)) for h in (1e-5, -1e-5))
    np.testing.assert_allclose(
        np.squeeze(gp.predict_gradient(NEW, return_std=True)), (ahead - behind) / 2e-5, atol=1e-5
    )
    high = gp.predict_quantiles(NEW, 0.9, latent=True)[:, None]
    for draws in (gp.sample_y(NEW, 3000, latent=True), gp.sample_functions(3000)(NEW)):
        np.testing.assert_allclose(np.mean(draws[:, :1500] < high, axis=1), 0.9, atol=0.03)
    gp.save(tmp_path / "m")
    again = load(tmp_path / "m")
    np.testing.assert_equal(again.predict_interval(NEW), gp.predict_interval(NEW))
    assert again.integrated_evidence_ == gp.integrated_evidence_


def test_an_update_is_bayes_rule_and_leaving_out_undoes_it(gp):
    row, value = NEW[1:2], 0.9
    weights, means, joints, noises = map(np.array, zip(*dense_parts(gp, X, y, row), strict=True))
    densities = stats.norm.pdf(value, means[:, 0], np.sqrt(joints[:, 0, 0] + noises))
    more = copy.copy(gp).update(row, [value])
    kept = np.array([each.weight for each in more.model_.targets[0].components])
    after = weights * densities / (weights @ densities)
    np.testing.assert_allclose(kept, after[after > 1e-4], atol=1e-3)
    gained = more.integrated_evidence_.estimate - gp.integrated_evidence_.estimate
    assert gained == pytest.approx(np.log(weights @ densities))
    assert more.leave_one_out().log_density[-1] == pytest.approx(gained, abs=0.05)
    again = GPRegressor(kernel="matern52").fit(np.r_[X, row], np.append(y, value))
    refitted = copy.copy(gp).update(row, [value], refit=True).integrated_evidence_
    assert refitted.estimate == pytest.approx(again.integrated_evidence_.estimate, abs=0.3)


@pytest.mark.parametrize("text", ["matern32", "se(x0) * periodic(x0) + linear(x0) + rq"])
@pytest.mark.parametrize("batched", [200, 0])
def test_many_evidences_at_once(text, batched):
    inputs, targets = wavy(30, 2)
    inputs[:, 1], inputs[25:] = inputs[:, 1].round(), inputs[:5]
    inputs[25:, 1] = inputs[:5, 1].round()
    fitted = GPRegressor(kernel=text, categorical=1, mean="linear", average=False).fit(
        inputs, targets
    )
    (rows,) = training_rows(fitted.model_, fitted.policy)
    model = rows.target.gp
    thetas = model.theta + 0.3 * np.random.default_rng(0).normal(size=(3, len(model.theta)))
    found = Evidences(model, rows.model.data, 0.7, Policy(batched_up_to=batched))(thetas)[0]
    for value, each in zip(found, map(model.at, thetas), strict=True):
        K = each.covariance(rows.inputs) + 0.7
        assert value == pytest.approx(
            dense_evidence(K, rows.centred, each.likelihood.variance), abs=1e-4
        )


def test_intervals_cover_problems_that_are_drawn_from_the_prior():
    generator, held = np.random.default_rng(0), []
    for _ in range(40):
        inputs = generator.normal(size=(110, 2))
        lengths = 2.5 * 2**0.5 * np.exp(generator.normal() + 1.2 * generator.normal(size=2))
        noise = np.clip(np.exp(generator.normal(-6.9, 5.5)), 1e-6, 10)
        K = covariance("matern32", inputs, inputs, lengths, 1.0) + noise * np.eye(110)
        targets = np.linalg.cholesky(K) @ generator.normal(size=110)
        found = GPRegressor(kernel="matern32").fit(inputs[:10], targets[:10])
        ends = found.predict_quantiles(inputs[10:], [0.025, 0.25, 0.75, 0.975])
        held.append(np.bincount(np.sum(ends < targets[10:, None], axis=1), minlength=5) / 100)
    shares = np.mean(held, axis=0)
    assert shares[1:4].sum() == pytest.approx(0.95, abs=0.03) and shares[2] == pytest.approx(
        0.5, abs=0.08
    )


@pytest.mark.parametrize("fades", [(60, 61), (20, 61), (59, 200)])
def test_nothing_jumps_where_the_mixture_starts_or_ends_to_fade(fades):
    inputs, targets = wavy(60, 2)
    shares = [
        averaging.share_of_draws(rows, Policy(averaging_fades=fades)) for rows in (59, 60, 61)
    ]
    nearest = (100, 200) if shares[1] > 0.5 else (10, 20)
    one, other = (
        with_policy(GPRegressor(kernel="se"), averaging_fades=each).fit(inputs, targets)
        for each in (fades, nearest)
    )
    (mean, std), (other_mean, other_std) = (
        each.predict(inputs + 0.2, return_std=True) for each in (one, other)
    )
    assert (
        np.abs((mean - other_mean) / std).max() < 0.03 and np.abs(std / other_std - 1).max() < 0.03
    )
    assert one.integrated_evidence_.estimate == pytest.approx(
        other.integrated_evidence_.estimate, abs=0.1
    )


def test_laplaces_integrated_evidence_is_near_the_sampled_one():
    inputs, targets = wavy(200, 2)
    sampled, laplace = (
        GPRegressor(kernel="se", method=m).fit(inputs, targets).integrated_evidence_
        for m in ("exact", "cglb")
    )
    assert abs(laplace.estimate - sampled.estimate) < laplace.stderr < 3


@pytest.mark.parametrize("seed", range(3))
def test_junk_inputs_cost_evidence(seed):
    generator = np.random.default_rng(seed)
    inputs = generator.random((40, 9))
    targets = np.sin(5 * inputs[:, 0]) + inputs[:, 1] + 0.3 * generator.normal(size=40)
    found = compare(
        {
            "junk": GPRegressor().fit(inputs, targets),
            "true": GPRegressor().fit(inputs[:, :2], targets),
        }
    )
    assert found.names[0] == "true" and sum(found.probabilities) == pytest.approx(1)
    odds = found.evidences[0].estimate - found.evidences[1].estimate
    assert np.log(np.divide(*found.probabilities)) == pytest.approx(odds)


def test_a_fit_without_priors_is_said_to_be_flattered(gp):
    assert "which flatters: 'model 1'" in str(compare([gp, GPRegressor(average=False).fit(X, y)]))


def test_a_simulator_without_noise_is_interpolated():
    inputs = np.random.default_rng(0).random((30, 2))
    targets = np.sin(4 * inputs[:, 0]) * inputs[:, 1]
    mean, std = GPRegressor().fit(inputs, targets).predict(inputs, return_std=True)
    assert max(np.abs(mean - targets).max(), std.max()) < 0.01 * targets.std()


def test_the_prior_holds_back_a_classifier_of_classes_that_do_not_overlap():
    inputs = wavy(30, 2)[0]
    with_prior, plain = (
        GPClassifier(kernel="se", average=each).fit(inputs, inputs[:, 0] > 0)
        for each in (True, False)
    )
    assert with_prior.kernel_.variance < plain.kernel_.variance
    assert with_prior.integrated_evidence_.elbo < with_prior.evidence_.elbo


def test_a_term_that_is_shorter_than_the_spacing_is_reported_as_noise():
    inputs, targets = wavy(80, 2, noise=0.5)
    short = kernels.Matern12(lengthscale=1e-3, variance=0.2, fixed=["lengthscale", "variance"])
    found = GPRegressor(kernel=kernels.Matern52() + short).fit(inputs, targets)
    assert (
        f"{found.noise_variance_ + 0.2:.4g} with the kernel's terms that are shorter"
        in found.summary(details=True)
    )
