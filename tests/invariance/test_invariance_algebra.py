"""The averaged kernel, its evidence and its bounds, against dense algebra and enumeration."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.special import expit, log_expit
from shapes import blobs, planes

from occamgp import kernels, log_evidence
from occamgp.algebra import polya_gamma
from occamgp.invariance import placement, sampled, solving
from occamgp.invariance.embedding import embedding_for
from occamgp.invariance.orbits import Orbits, fixed_noise
from occamgp.invariance.subset import OrbitParameters, Subset
from occamgp.kernels.averaged import Averaged
from occamgp.runtime import threads
from occamgp.tiles import orbits as tiles
from occamgp.transforms import Affine, Contrast, Deformation, groups
from occamgp.transforms.base import Chain

KERNEL = Averaged().forward


def normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def dense_evidence(covariance, targets):
    return stats.multivariate_normal(cov=covariance).logpdf(targets.T).sum()


def test_tiles_and_their_gradients_match_the_definition(two_threads):
    a, b = normal(0, 70, 12, 3).requires_grad_(), normal(1, 90, 5, 3).requires_grad_()
    weights, lower = normal(2, 70, 90), normal(3, 70, 70).tril()
    with threads.team():
        found, own = tiles.differentiable_cross(a, b), tiles.cross(c := a.detach(), c, lower=True)
        by_own = tiles.own_gradient(c, lower)
        gradients = torch.autograd.grad(found, (a, b), weights)
    torch.testing.assert_close(found, KERNEL(a, b))
    torch.testing.assert_close(gradients, torch.autograd.grad(KERNEL(a, b), (a, b), weights))
    torch.testing.assert_close(own.tril(), KERNEL(c, c).tril())
    torch.testing.assert_close(by_own, torch.autograd.grad(KERNEL(a, a), a, lower)[0])
    torch.testing.assert_close(tiles.paired(c, c), own.diagonal())


def small_subset(parts, group="none"):
    images, chain = planes(blobs(20, 60, side=6)[0]), Chain(parts)
    orbits = Orbits(
        group=groups.BY_NAME[group],
        chain=chain,
        ranges=torch.zeros(len(chain.ranges)),
        noise=fixed_noise(chain, [True] * len(chain.ranges), 4),
        embedding=embedding_for(images, columns=False),
    )
    return Subset(orbits, images, normal(0, 20, 2))


@pytest.mark.parametrize("lengthscales", [1, 36])
def test_the_subsets_gradient_matches_finite_differences(lengthscales):
    subset = small_subset([Affine(), Deformation(), Contrast()], "half_turn")
    ranges = np.array([0.5, 0.05, 0.08, 0.1, 0.2, 0.15, 0.03, 0.2, 0.3])
    setting = OrbitParameters(np.full(lengthscales, -0.4), np.array([-2.0]), ranges)
    gradient, generator = subset.differentiate(setting)[1], np.random.default_rng(0)
    for part, name in enumerate(OrbitParameters._fields):
        step = 1e-7 * generator.normal(size=len(setting[part]))
        up, down = (
            subset.score(setting._replace(**{name: setting[part] + s})) for s in (step, -step)
        )
        assert gradient[part] @ step == pytest.approx((up.value - down.value) / 2, rel=1e-4)


def test_ranges_of_zero_give_the_ordinary_gp():
    subset = small_subset([Affine()])
    score = subset.score(OrbitParameters(np.log([0.8]), np.log([0.1]), np.zeros(6)))
    X = subset.orbits.embedding(subset.images).numpy()
    kernel = kernels.SquaredExponential(lengthscale=0.8, variance=score.variance)
    each = [
        log_evidence(X, y, kernel=kernel, noise_variance=0.1 * score.variance, method="exact")
        for y in subset.targets.T.numpy()
    ]
    assert score.value == pytest.approx(sum(evidence.estimate for evidence in each))


@settings(max_examples=25)
@given(
    st.integers(0, 999), st.floats(-4, 1), st.sampled_from([None, 0.01, 30.0]), st.integers(1, 9)
)
def test_the_collapsed_bound_holds_and_is_exact_through_all_the_orbits(
    seed, noise, variance, count
):
    points, targets, noise = normal(seed, 9, 3, 4), 5 * normal(seed + 1, 9, 2), 10**noise
    options = {"noise": noise, "variance": variance, "left_out": 2}

    def solve(inducing):
        solved, _ = solving.gaussian(None, points, targets, inducing, **options)
        covariance = solved.variance * KERNEL(points, points) + solved.noise_variance * torch.eye(9)
        return solved, dense_evidence(covariance, targets)

    exact, truth = solve(None)
    assert (exact.evidence.lower, exact.evidence.upper) == pytest.approx((truth, truth))
    whole, truth = solve(points.reshape(-1, 1, 4))
    assert whole.evidence.lower == pytest.approx(truth, rel=1e-5)
    torch.testing.assert_close(
        KERNEL(points, whole.posterior.inputs) @ whole.weights,
        KERNEL(points, points) @ exact.weights,
    )
    few, truth = solve(normal(seed + 2, count, 1, 4))
    assert few.evidence.lower < truth and math.isnan(few.evidence.estimate)


def test_the_bounds_allow_for_rounding_far_from_the_centre():
    points, targets = normal(0, 30, 2, 2) + 1e6, normal(1, 30, 1)
    found = solving.gaussian(None, points, targets, None, noise=0.01, variance=1.0, left_out=1)[0]
    truth = dense_evidence(KERNEL(points, points) + 0.01 * torch.eye(30), targets)
    assert abs(found.evidence.estimate - truth) > 1e-3
    assert found.evidence.lower < truth < found.evidence.upper


def test_placing_points_descends_to_the_exact_quadratic_term_and_never_below():
    points, targets, start = normal(0, 24, 3, 4), normal(1, 24, 2), normal(2, 6, 1, 4)
    value, gradient = placement.quadratic(points, targets, start, 0.1)
    step = 1e-6 * normal(3, 6, 1, 4)
    up, down = (placement.quadratic(points, targets, start + s, 0.1)[0] for s in (step, -step))
    assert float(2 * (gradient() * step).sum()) == pytest.approx((up - down) / 2, rel=1e-4)
    options = {"steps": 40, "generator": np.random.default_rng(0), "proceed": lambda step: True}
    moved = placement.placed(points, targets, start, 0.1, **options)
    solved = torch.linalg.solve(KERNEL(points, points) + 0.1 * torch.eye(24), targets)
    exact = 0.1 * float((targets * solved).sum())
    assert exact < placement.quadratic(points, targets, moved, 0.1)[0] < 0.8 * value


def test_the_sampled_bound_is_unbiased_by_enumeration():
    """Over every pair of draws from an orbit of three, against SVGP under the averaged kernel."""
    points, inducing, targets = normal(0, 5, 3, 2), normal(1, 4, 1, 2), normal(2, 5, 2)
    variance, noise = torch.tensor(1.7).double(), torch.tensor(0.3).double()
    root, shifts = normal(3, 4, 4), normal(4, 4, 2)
    q = sampled.WhitenedDraws.of(root @ root.T, shifts)
    covariance = torch.linalg.inv(torch.eye(4) + root @ root.T)
    factor = torch.linalg.cholesky(variance * (KERNEL(inducing, inducing) + 1e-6 * torch.eye(4)))
    whitened = torch.linalg.solve(factor, variance * KERNEL(inducing, points)).T
    mean = whitened @ covariance @ shifts
    prior = variance * KERNEL(points, points) - whitened @ whitened.T
    spread = (prior + whitened @ covariance @ whitened.T).diagonal()[:, None]
    signs, tilts, found = targets.sign(), targets.abs(), []
    for i, j in itertools.product(range(3), repeat=2):
        sets = sampled.seen_through(inducing, variance, points[:, [i]], points[:, [j]])
        moments = sampled.moments(*sets, variance, q)
        both = sampled.gaussian(targets, *moments, noise), sampled.logistic(signs, *moments, tilts)
        found.append([float(each.value) for each in both])
    gaussian = (stats.norm.logpdf(targets, mean, 0.3**0.5) - spread.numpy() / 0.6).sum()
    logistic = polya_gamma.bound(signs, mean, mean.square() + spread, tilts).sum()
    assert np.mean(found, axis=0) == pytest.approx([gaussian, float(logistic)])
    normals = torch.distributions.MultivariateNormal
    prior = normals(torch.zeros(4).double(), torch.eye(4).double())
    divergence = torch.distributions.kl_divergence(normals(q.means.T, covariance), prior).sum()
    assert q.divergence == pytest.approx(float(divergence))


def test_each_stratified_draw_is_uniform():
    generator = np.random.default_rng(0)
    draws = torch.stack([sampled.stratified(4, 2, generator) for _ in range(500)])
    assert stats.kstest(draws[:, 0, 1], stats.uniform(-1, 2).cdf).pvalue > 0.01
    assert ((draws < 0).sum(dim=1) == 2).all()


@settings(max_examples=30)
@given(st.floats(-8, 8), st.floats(0.01, 5), st.floats(0, 10))
def test_the_polya_gamma_bound_holds_and_is_tight_without_variance(mean, deviation, tilt):
    def bound(*numbers):
        return float(polya_gamma.bound(*torch.tensor([1.0, *numbers], dtype=torch.float64)))

    truth, _ = integrate.quad(lambda z: stats.norm.pdf(z) * log_expit(mean + deviation * z), -9, 9)
    assert bound(mean, mean**2 + deviation**2, tilt) <= truth + 1e-9
    assert bound(mean, mean**2, abs(mean)) == pytest.approx(log_expit(mean))


@pytest.mark.parametrize("variance", [0.3, 9.0])
def test_the_logistic_solve_lies_just_below_the_evidence(variance):
    points, signs = normal(0, 3, 2, 2), torch.tensor([[1.0], [-1.0], [1.0]]).double()
    solved, _ = solving.logistic(
        None,
        points,
        signs,
        points.reshape(-1, 1, 2),
        variance=variance,
        left_out=1,
        permit=lambda: True,
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    grid = np.array(list(itertools.product(range(40), repeat=3)))
    f = nodes[grid] @ np.linalg.cholesky(variance * KERNEL(points, points).numpy()).T
    truth = math.log(
        (expit(f * signs.numpy().T) * weights[grid] / weights.sum()).prod(axis=1).sum()
    )
    assert truth - (0.02 if variance < 1 else 0.7) < solved.evidence.lower < truth
