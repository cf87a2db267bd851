"""The SVGP and inverse-free bounds against dense algebra, finite differences and direct search."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg
import torch
from custom_kernels import TorchMatern32
from custom_likelihoods import GammaNoise, OwnNormal, student
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import covariance, dense_evidence, gp_of, model_of, wavy, with_policy
from scipy import optimize, special, stats

from occamgp import GPClassifier, GPRegressor, kernels, log_evidence
from occamgp.algebra import inverse_free, natural, probed, shared_covariance
from occamgp.algebra.bounds import sgpr_objective
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.observed import GaussianRows, LatentRows
from occamgp.algebra.projection import Projection
from occamgp.inference.batches import batch_of, shuffled
from occamgp.likelihoods.classes import Bernoulli, Softmax
from occamgp.likelihoods.counts import Poisson
from occamgp.likelihoods.one_hot import Codes
from occamgp.model.dataset import unmerged
from occamgp.model.gp import GP
from occamgp.model.means import Mean
from occamgp.numerics import dense
from occamgp.numerics.optimise import Evaluation, maximise_many

CPU = torch.device("cpu")
CASES = {
    "bernoulli": (Bernoulli, lambda y: (y > np.median(y)) * 1.0),
    "softmax": (Softmax, lambda y: np.argsort(np.argsort(y)) * 3 // len(y) * 1.0),
    "poisson": (Poisson, lambda y: np.round(np.exp(y + 1))),
    "student_t": (lambda: student(4.0, 0.2), lambda y: y + 6 * (np.arange(len(y)) % 13 == 5)),
    "own": (GammaNoise, np.exp),
}


class Problem:
    """Its `point` holds the kernel's parameters, the likelihood's and the offsets' steps."""

    def __init__(self, name, rows=40, seed=0, kernel=None):
        self.X, y = wavy(rows, 2, seed=seed)
        self.y, self.likelihood = CASES[name][1](y), CASES[name][0]().double()
        self.data = unmerged(self.X, self.y, CPU)
        self.likelihood.initialise(self.data.targets)
        self.kernel = kernel or kernels.Matern32(lengthscale=[1.0, 2.0], variance=1.5)
        scale = self.likelihood.target_scale
        mean = Mean().centred_on(np.array(scale.centre), scale.spread)
        self.functions = len(scale.centre)
        self.gp = GP(
            mean.with_parameters(np.full(self.functions, 0.1)), self.kernel, self.likelihood
        )
        self.point = self.gp.theta

    def observed(self, point=None):
        return LatentRows(self.gp if point is None else self.gp.at(point), self.data)


def converged(observed, count, gain=1e-13):
    projection = Projection(observed.tiles, observed.points, torch.arange(count))
    start = natural.from_sites(observed, projection, observed.first_sites())
    return natural.converge(start, gain, lambda: True)[0]


def slopes_of(function, point, step=1e-5):
    return [
        (function(point + e) - function(point - e)) / (2 * step) for e in step * np.eye(len(point))
    ]


def dense_elbo(problem, observed, count, mean, spread):
    """Of q(u) = N(mean, spread) at the first rows, for one function, by quadrature."""
    K = problem.kernel(problem.X)
    prior, gain = K[:count, :count], np.linalg.solve(K[:count, :count], K[:count]).T
    variance = np.diag(K) - np.diag(gain @ (prior - spread) @ gain.T)
    nodes, weights = special.roots_hermitenorm(150)
    f = (gain @ mean + float(observed.offsets))[:, None] + np.sqrt(variance)[:, None] * nodes
    with torch.no_grad():
        logs = problem.likelihood.log_prob_at(problem.data.targets, torch.tensor(f)).numpy()
    ratio = np.linalg.solve(prior, spread)
    twice = (
        np.trace(ratio) + mean @ np.linalg.solve(prior, mean) - count - np.linalg.slogdet(ratio)[1]
    )
    return (logs @ weights).sum() / weights.sum() - twice / 2


@pytest.mark.parametrize("name", ["bernoulli", "poisson", "own"])
def test_natural_gradients_find_what_a_direct_search_does(name):
    problem, lower = Problem(name), np.tril_indices(4)
    observed = problem.observed()

    def loss(free):
        root = np.zeros((4, 4))
        root[lower] = free[4:]
        return -dense_elbo(problem, observed, 4, free[:4], root @ root.T)

    best = optimize.minimize(loss, np.append(np.zeros(4), 0.3 * np.eye(4)[lower]))
    assert converged(observed, 4).value == pytest.approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_gradient_of_the_best_bound(name):
    kernel = TorchMatern32(lengthscale=[1.0, 2.0], variance=1.5) if name == "own" else None
    problem = Problem(name, kernel=kernel)
    slopes = slopes_of(
        lambda point: converged(problem.observed(point), 15).value, problem.point, 1e-3
    )
    np.testing.assert_allclose(
        converged(problem.observed(), 15).gradient(), slopes, rtol=1e-3, atol=2e-3
    )


def test_one_step_is_exact_for_gaussian_noise():
    X, y = wavy(700, 2)
    kernel, likelihood, data = kernels.Matern32(), OwnNormal(0.3), unmerged(X, y, CPU)
    likelihood.initialise(data.targets)
    observed, rows = LatentRows(gp_of(kernel, likelihood), data), torch.arange(30)
    projection = Projection(observed.tiles, observed.points, rows)
    first = natural.from_sites(observed, projection, observed.first_sites())
    second = natural.NaturalPass(observed, projection, natural.Gaussians(first.target))
    K = covariance("matern32", X, X, 1.0, 1.0)
    Q = K[:, :30] @ np.linalg.solve(K[:30, :30], K[:30])
    assert second.value == pytest.approx(dense_evidence(Q, y, 0.09) - np.trace(K - Q) / 0.18)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=6)
@given(st.integers(0, 10**6), st.integers(1, 4))
def test_the_bounds_lie_below_the_evidence(name, seed, count):
    """With four rows, importance sampling gives the evidence.

    Half the draws are from the prior, and half from near q, as the first miss a narrow likelihood.
    """
    problem, generator = Problem(name, 4, seed), np.random.default_rng(seed)
    observed, root = problem.observed(), np.linalg.cholesky(problem.kernel(problem.X))
    sweep = converged(observed, count, 1e-6)
    found = observed.evidence(sweep.mean, sweep.variance, sweep.q.divergence, "svgp")
    shape, prior = (30_000, 4, problem.functions), stats.multivariate_normal(cov=root @ root.T)
    near = stats.t(3, (sweep.mean - observed.offsets).numpy(), sweep.variance.sqrt().numpy())
    draws = np.vstack([root @ generator.normal(size=shape), near.rvs(shape, generator)])
    ratios = near.logpdf(draws).sum(axis=(1, 2))
    ratios -= sum(prior.logpdf(each) for each in np.moveaxis(draws, 2, 0))
    f = observed.offsets + torch.tensor(draws)
    with torch.no_grad():
        y = problem.data.targets.expand(len(f), -1)
        joint = problem.likelihood.log_prob(y, f.squeeze(-1)).sum(dim=1).exp()
    joint *= torch.tensor(2 * special.expit(-ratios))
    highest = float((joint.mean() + 4 * joint.std() / len(f) ** 0.5).log())
    assert found.lower <= found.elbo + 4 * found.elbo_stderr + 1e-9
    assert max(found.lower, found.elbo - 4 * found.elbo_stderr) <= highest
    assert np.isfinite(found.lower) == (name != "own")


def test_a_weighted_batch_is_its_rows_repeated():
    X, y = wavy(30, 2)
    X[20:] = X[:10]
    kernel, rows = kernels.Matern52(), torch.arange(6)
    once, thrice = (
        model_of(X, y, kernel, 0.2),
        model_of(np.tile(X, (3, 1)), np.tile(y, 3), kernel, 0.2),
    )
    weighted = once.of(once.data.weighted(torch.full((20,), 3.0)))
    found, truth = (sgpr_objective(each, rows, per_point=False) for each in (weighted, thrice))
    assert found.value == pytest.approx(truth.value)
    np.testing.assert_allclose(found.gradient, truth.gradient)


def test_a_batch_holds_rare_classes_and_stands_for_all_rows():
    X, y = wavy(5000, 2)[0], (np.arange(5000) < 12) * 1.0
    order = shuffled(X, y, 0, classes=True)
    data = replace(unmerged(X[order], y[order], CPU), classes=True)
    batch = batch_of(data, 100, torch.arange(10)).data
    assert batch.targets.sum() == 12
    np.testing.assert_allclose(torch.bincount(batch.targets.long(), batch.counts), [4988, 12])


@pytest.mark.parametrize("rows", [None, 12])
def test_one_hot_evidence_and_left_out_means(rows):
    problem = Problem("softmax")
    codes, K = Codes(problem.data.targets), problem.kernel(problem.X)
    targets, model = (
        codes.targets(problem.data.targets),
        FiniteGP(gp_of(problem.kernel, 0.1), problem.data),
    )
    np.testing.assert_allclose(codes.means(targets), np.eye(3)[problem.y.astype(int)], atol=1e-12)
    truth = sum(dense_evidence(K, each, 0.1) for each in targets.numpy().T)
    if rows is None:
        found = shared_covariance.solve_exactly(model, targets)
        assert found.evidence.lower == pytest.approx(truth)
    else:
        found = shared_covariance.solve_sparsely(model, targets, torch.arange(40 - rows, 40), 5)
        assert found.evidence.lower < truth
        K = K[:, -rows:] @ np.linalg.solve(K[-rows:, -rows:], K[-rows:])
    without_first = K[0, 1:] @ np.linalg.solve(K[1:, 1:] + 0.1 * np.eye(39), targets[1:].numpy())
    np.testing.assert_allclose(found.left_out[0], without_first, rtol=1e-6)


def test_one_hot_gradient():
    problem = Problem("softmax")
    targets = Codes(problem.data.targets).targets(problem.data.targets)

    def at(point):
        gp = gp_of(problem.kernel, 1.0).at(point)
        return shared_covariance.objective(FiniteGP(gp, problem.data), targets)

    point = np.array([0.1, 0.5, 0.2, -2.0])
    np.testing.assert_allclose(
        at(point).gradient, slopes_of(lambda p: at(p).value, point), rtol=1e-5
    )


def relaxed(observed, count, values, noises, spoil=None):
    """With each root converged, and then changed by `spoil`."""
    rows, roots = torch.arange(count), []
    for each in noises.T:
        matrix = observed.tiles.block(observed.points[rows], observed.points[rows]) + each.diag()
        root = inverse_free.refine(matrix, None, 1e-12)
        lower = root.lower if spoil is None else spoil(root.lower).tril()
        roots.append(inverse_free.Root(lower, lower.T @ matrix @ lower, 0))
    return inverse_free.Relaxed(observed, rows, values, noises, roots), roots


@pytest.mark.parametrize("name", ["bernoulli", "poisson"])
@settings(max_examples=25)
@given(st.integers(0, 10**6), st.sampled_from([0.0, 1e-3, 0.03, 0.1]))
def test_inverse_free_never_exceeds_svgp_and_meets_it_at_the_optimum(name, seed, error):
    problem, generator = Problem(name, 25, seed), np.random.default_rng(seed)
    values, noises = generator.normal(size=(8, 1)), 10 ** generator.uniform(-1, 1, (8, 1))
    observed, change = problem.observed(), torch.tensor(error * generator.normal(size=(8, 8)))
    found, (root,) = relaxed(
        observed, 8, *map(torch.tensor, (values, noises)), lambda R: R + R @ change.tril()
    )
    prior, T = problem.kernel(problem.X[:8]), (root.lower @ root.lower.T).numpy()
    P = 2 * T - T @ (prior + np.diag(noises[:, 0])) @ T
    svgp = dense_elbo(problem, observed, 8, prior @ P @ values[:, 0], prior - prior @ P @ prior)
    assert found.value <= svgp + 1e-4
    assert (found.value > svgp - 1e-4) == (error == 0) or error == 1e-3


def test_inverse_free_is_the_evidence_when_every_row_is_a_point():
    X, y = wavy(50, 2)
    model = model_of(X, y, kernels.Matern32(), 0.05)
    found, _ = relaxed(GaussianRows(model), 50, model.targets[:, None], model.noise[:, None])
    assert found.value == pytest.approx(
        dense_evidence(covariance("matern32", X, X, 1.0, 1.0), y, 0.05)
    )


@pytest.mark.parametrize("name", ["gaussian", "softmax", "student_t"])
def test_inverse_free_gradient(name):
    problem, generator = (
        Problem("poisson" if name == "gaussian" else name),
        np.random.default_rng(0),
    )
    own, shape = len(problem.point), (2, 5, problem.functions)

    def at(point):
        observed = problem.observed(point[:own])
        if name == "gaussian":
            X, y = np.tile(problem.X[:20], (2, 1)), problem.y
            observed = GaussianRows(model_of(X, y, observed.gp.kernel, np.exp(point[own - 1])))
        values, logarithms = torch.tensor(point[own:]).view(shape)
        return relaxed(observed, 5, values, logarithms.exp())[0]

    point = np.append(problem.point, generator.normal(size=shape))
    slopes = slopes_of(lambda p: at(p).value, point)
    np.testing.assert_allclose(at(point).gradient, slopes, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["poisson", "softmax", "student_t"])
def test_probes_that_span_the_space_give_the_inverse_free_gradient(name):
    problem, generator = Problem(name), np.random.default_rng(0)
    values, logarithms = torch.tensor(generator.normal(size=(2, 6, problem.functions)))
    observed, change = problem.observed(), torch.tensor(0.05 * generator.normal(size=(6, 6)))
    plain, roots = relaxed(observed, 6, values, logarithms.exp(), lambda R: R + R @ change.tril())
    held, probes = [probed.HeldRoot.of(root.lower) for root in roots], torch.eye(6).double()
    found = probed.gradient(
        observed, observed.points[:6], values, logarithms.exp(), held, 6**0.5 * probes
    )
    np.testing.assert_allclose(found, plain.gradient, rtol=1e-8, atol=1e-9)


def test_minibatches_come_near_the_inverse_free_bound_of_all_rows():
    X, y = wavy(700, 2)
    options = {"method": "inverse_free", "kernel": "se"}
    whole = GPRegressor(**options).fit(X, y)
    small = {"probed_from": 1, "probed_rows": 128, "probed_steps": 150}
    found = with_policy(GPRegressor(**options), **small).fit(X, y)
    assert whole.evidence_.lower - 35 < found.evidence_.lower != whole.evidence_.lower
    assert found.noise_variance_ == pytest.approx(whole.noise_variance_, rel=0.2)


def test_the_root_recovers_from_a_large_change():
    X = wavy(80, 2)[0]
    old, new = (
        torch.tensor(covariance("se", X, X, each, 1.0) + 1e-4 * np.eye(80)) for each in (2, 0.5)
    )
    lower = inverse_free.refine(new, inverse_free.refine(old, None, 1e-6).lower, 1e-9).lower
    np.testing.assert_allclose(lower @ lower.T @ new, np.eye(80), atol=1e-6)
    assert lower.equal(lower.tril())


def test_the_optimiser_for_many_parameters_keeps_its_limits():
    def function(x):
        return Evaluation(-optimize.rosen(x), -optimize.rosen_der(x))

    limits = np.full(6, -2.0), np.array([2, 2, 0.5, 2, 2, 2])
    truth = optimize.minimize(optimize.rosen, np.zeros(6), bounds=list(zip(*limits, strict=True)))
    found = maximise_many(function, np.zeros(6), limits, gain=1e-9, most=500)
    assert found.converged
    assert found.value == pytest.approx(-truth.fun, abs=1e-5)


@contextlib.contextmanager
def no_factorisations(monkeypatch):
    class Factorised(BaseException):  # which no handler in the package catches
        pass

    def refuse(*arguments, **options):
        raise Factorised

    words = "chol|solve|inv|det$|determinant$|eig|svd|qr|lu|lstsq|ldl|substitute"
    fortran = dense.fortran
    with monkeypatch.context() as patch:
        for module in (torch, torch.linalg, np.linalg, scipy.linalg, dense):
            for name, value in list(vars(module).items()):
                solves = re.search(f"(^|_)(s?log|p|tensor)?({words})", name)
                if solves and callable(value) and not isinstance(value, type):
                    patch.setattr(module, name, refuse)
        patch.setattr(
            dense,
            "fortran",
            lambda *given: fortran(*given) if given[1] in ("dsyrk", "dtrmm") else refuse(),
        )
        yield Factorised


@pytest.mark.parametrize("task", ["gaussian", "poisson", "classes"])
def test_inverse_free_never_factorises_or_solves(task, monkeypatch):
    X, y = wavy(40, 2)

    def fit(method):
        if task == "classes":
            return GPClassifier(method=method, kernel="se").fit(X, y > 0).predict_proba(X)[:, 1]
        targets = y if task == "gaussian" else np.round(np.exp(y + 1))
        gp = GPRegressor(
            method=method, likelihood=task, kernel="auto" if task == "gaussian" else "se"
        )
        return gp.fit(X, targets).predict(X, return_std=True)[0]

    with no_factorisations(monkeypatch) as factorised:
        found = fit("inverse_free")
        with pytest.raises(factorised):
            fit("svgp")
    assert stats.pearsonr(found, fit("svgp"))[0] > 0.99


@pytest.mark.parametrize("method", ["svgp", "inverse_free"])
@pytest.mark.parametrize("rows", [60, 500])
def test_log_evidence_is_bounded_closely(method, rows):
    X, y = wavy(rows, 2)
    noise = np.linspace(0.01, 0.04, rows)
    found = log_evidence(
        X, y, kernel=kernels.Matern52(lengthscale=2.0), noise_variance=noise, method=method
    )
    truth = dense_evidence(covariance("matern52", X, X, 2.0, 1.0) + np.diag(noise), y, 0.0)
    assert truth - 0.05 * rows < found.lower <= truth + 1e-6 * (abs(truth) + rows)
    assert (found.method, found.elbo) == (method, found.lower)
    assert np.isnan(found.estimate)


def test_batches_reach_the_bound_of_all_rows(two_threads):
    X, y = wavy(9000, 2)
    gp = GPRegressor(method="svgp", kernel="se", verbose=False).fit(X, y)
    assert gp.stop_reason_ == "tolerance"
    assert (
        gp.evidence_.lower > GPRegressor(method="sgpr", kernel="se").fit(X, y).evidence_.lower - 90
    )
    assert gp.noise_variance_ == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("method", ["svgp", "inverse_free"])
def test_a_small_model_grows_its_points_when_updated(method):
    X = np.random.default_rng(0).uniform(0, 30, (150, 1))
    y = np.sin(3 * X[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=150)
    start = kernels.SquaredExponential(lengthscale=0.5)
    gp = GPRegressor(method=method, kernel=start).fit(X[:25], y[:25])
    gp.update(X[25:], y[25:], refit=True)
    truth = dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_)
    assert truth - 1 < gp.evidence_.lower < truth + 1e-3
    assert gp.noise_variance_ < 0.02
