"""The layers and their bound, against dense algebra, quadrature and autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import multivariate_normal
from torch import nn
from torch.distributions import MultivariateNormal, kl_divergence

from occamgp import kernels
from occamgp.deep import BayesianLinear, ConvGPLayer, GlobalGPLayer, GPLayer, PatchSum, Stack
from occamgp.deep.conditional import factorised, projected, whitened
from occamgp.deep.posteriors import LearnedPosterior, NaturalPosterior, Regressed
from occamgp.tiles import patches as tiles

seeded = settings(max_examples=10, deadline=None, derandomize=True)


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


def table(rows=30, columns=2, seed=0):
    X = normal(rows, columns, seed=seed)
    return X, X[:, 0].sin() + 0.3 * normal(rows, seed=seed + 1)


def se(a, b, lengthscale=1.0):
    return torch.exp(
        -0.5 * ((a[..., :, None, :] - b[..., None, :, :]) / lengthscale).square().sum(-1)
    )


def jittered(matrix):
    return matrix + 1e-6 * matrix.diagonal().diag()


def exact(covariance, stack, y):
    total = covariance + stack.likelihood.variance * torch.eye(len(y)).double()
    return multivariate_normal(cov=total.detach()).logpdf((y - stack.offsets).detach())


def solved(stack, X, y):
    """With its last layer at the optimum, for Gaussian noise."""
    stack.elbo(X, y)
    stack.natural_step(1.0)
    return stack


@torch.no_grad()
def shake(module, seed, size=0.3):
    for number, each in enumerate(module.parameters()):
        each += size * normal(*each.shape, 1, seed=seed + number)[..., 0] * each.requires_grad


@seeded
@given(st.integers(0, 999), st.integers(1, 30), st.booleans())
def test_one_layer_is_the_collapsed_bound_and_lies_below_the_evidence(seed, count, rough):
    X, y = table(seed=seed)
    kernel = kernels.Matern32(variance=0.7) if rough else None
    stack = Stack(layer := GPLayer(2, 1, inducing_points=count, kernel=kernel))
    stack.elbo(X, y)
    shake(stack, seed)
    bound, Z = solved(stack, X, y).evidence(X, y), layer.inducing

    def k(a, b):
        return layer.log_amplitudes.exp() ** 2 * layer.kernel(a, b)

    Q = k(X, Z) @ torch.linalg.solve(jittered(k(Z, Z)), k(Z, X))
    trace = ((k(X, X) - Q).trace() / stack.likelihood.variance).item()
    assert bound.elbo == pytest.approx(exact(Q, stack, y) - trace / 2, rel=1e-7)
    assert bound.elbo_stderr == 0
    assert bound.elbo < exact(k(X, X), stack, y)


def test_two_layers_match_quadrature_and_a_silent_hidden_layer_changes_only_the_divergence():
    X, y = table(20, 1)
    stack = Stack(
        first := GPLayer(1, 1, inducing_points=5), last := GPLayer(1, 1, inducing_points=6)
    )
    stack.elbo(X, y)
    shake(first, 0)
    first.q.log_scales.data += 2
    solved(stack, X, y)

    def marginals(layer, x, mean, covariance):
        length, amplitude = layer.kernel.log_lengthscale.exp(), layer.log_amplitudes.exp()
        factor = torch.linalg.cholesky(jittered(se(layer.inducing, layer.inducing, length)))
        a = torch.linalg.solve(factor, se(layer.inducing, x, length))
        variance = 1 - a.square().sum(0) + (a * (covariance @ a)).sum(0)
        return amplitude * (mean @ a), amplitude**2 * variance

    def divergence(mean, covariance):
        prior = MultivariateNormal(0 * mean, torch.eye(len(mean)).double())
        return kl_divergence(MultivariateNormal(mean, covariance), prior)

    root = first.q._triangle() * first.q.log_scales[:, 0].exp()
    gram = last.q.natural[0, :-1] + last.q.natural[0, :-1].tril(-1).T + torch.eye(6)
    hidden, top = (
        (first.q.means[:, 0], root @ root.T),
        (gram.inverse() @ last.q.natural[0, -1], gram.inverse()),
    )

    def by_quadrature():
        mean, variance = marginals(first, X, *hidden)
        total, noise = -divergence(*hidden) - divergence(*top), stack.likelihood.variance
        for node, weight in zip(*np.polynomial.hermite_e.hermegauss(60), strict=True):
            f, spread = marginals(last, X + (mean + node * variance.sqrt())[:, None], *top)
            squares = (y - stack.offsets - f).square() + spread
            each = squares / noise + torch.log(2 * np.pi * noise)
            total = total - 0.5 * weight / (2 * np.pi) ** 0.5 * each.sum()
        return total.item()

    found = [stack.evidence(X, y, random_state=seed) for seed in range(40)]
    values, error = [each.elbo for each in found], np.mean([each.elbo_stderr for each in found])
    assert np.mean(values) == pytest.approx(by_quadrature(), abs=4 * error / 40**0.5)
    assert np.std(values) == pytest.approx(error, rel=0.35)
    first.log_amplitudes.data -= 30
    assert stack.evidence(X, y).elbo == pytest.approx(by_quadrature(), rel=1e-8)


@seeded
@given(st.integers(0, 999), st.booleans())
def test_one_global_layer_at_the_data_gives_the_exact_evidence(seed, linear):
    X, y = table(12, 3, seed)
    stack = Stack(layer := (BayesianLinear if linear else GlobalGPLayer)(3, 1, inducing_points=12))
    stack.elbo(X, y)
    shake(stack, seed)
    with torch.no_grad():
        unit = 1.0 if linear else layer.log_amplitudes.exp().item()
        stack.inducing.copy_(X)
        layer.pseudo.assign(
            (y - stack.offsets)[:, None] / unit, unit**2 / stack.likelihood.variance.item()
        )
        K = (
            (X @ X.T + 1) * layer.log_scale.exp() ** 2 / 4
            if linear
            else unit**2 * layer.kernel(X, X)
        )
    assert stack.evidence(X, y).elbo == pytest.approx(
        exact(K, stack, y), rel=1e-10 if linear else 1e-4
    )


@seeded
@given(st.integers(0, 999))
def test_a_diluted_posteriors_divergence_is_that_of_its_draws(seed):
    q = Regressed(normal(1, 4, 4, seed=seed), normal(4, 3), normal(4, seed=seed + 1).mul(3).exp())
    odds, eye = 4 * normal(3, seed=seed + 2), torch.eye(8).double()
    # A draw is linear in its noise, so unit vectors reveal its covariance.
    drawn, divergence = q.diluted(odds, *eye[:, :, None].expand(8, 8, 3).chunk(2, dim=1))
    roots = (drawn - q.means).permute(2, 1, 0)
    prior = MultivariateNormal(torch.zeros(4).double(), eye[:4, :4])
    expected = kl_divergence(MultivariateNormal(q.means[0].T, roots @ roots.mT), prior).sum()
    assert divergence.item() == pytest.approx(expected.item(), rel=1e-8)


@pytest.mark.parametrize("kind", ["factorised", "global linear", "local", "global"])
def test_a_trained_deep_bound_lies_just_below_the_evidence_found_from_the_prior(kind):
    X, y = table(5, 1)
    linear = "linear" in kind or kind == "factorised"
    count = None if kind == "factorised" else 5
    layer = BayesianLinear if linear else GPLayer if kind == "local" else GlobalGPLayer
    first, last = layer(1, 2, inducing_points=count), layer(2, 1, inducing_points=count)
    stack = Stack(first, nn.Tanh(), last).fit(X, y, steps=150)
    with torch.no_grad():  # the last layer is integrated exactly
        if linear:
            hidden = (
                (nn.functional.pad(X, (0, 1), value=1) @ normal(20_000, 2, 2))
                * first.log_scale.exp()
                / 2**0.5
            )
            K = (hidden.tanh() @ hidden.tanh().mT + 1) * last.log_scale.exp() ** 2 / 3
        else:
            own = torch.linalg.cholesky(jittered(first.kernel(X, X))) @ normal(20_000, 5, 2)
            hidden = (X @ first.shortcut + own * first.log_amplitudes.exp()).tanh()
            K = (
                se(hidden, hidden, last.kernel.log_lengthscale.exp())
                * last.log_amplitudes.exp() ** 2
            )
        given_hidden = MultivariateNormal(
            stack.offsets.expand(5), K + stack.likelihood.variance * torch.eye(5).double()
        )
        evidence = given_hidden.log_prob(y).logsumexp(0).item() - np.log(20_000)
    assert evidence - 40 < stack.evidence_.elbo < evidence + 3 * stack.evidence_.elbo_stderr


def test_the_written_gradients_are_autograds():
    points = normal(9, 2).requires_grad_()
    q, weights = NaturalPosterior(4, 3), normal(1, 5, 4, seed=1)
    q.step(normal(7, 4), normal(7, 3), normal(7, 3).exp(), 1.0)

    def value(project):
        features, left = project(
            se(points[:4], points[:4]), se(points[None, 4:], points[:4]), torch.ones(1, 5)
        )
        return (features * weights).sum() + left.square().sum()

    ours, plain = value(projected), value(lambda own, *rest: whitened(factorised(own), *rest))
    torch.testing.assert_close(*(torch.autograd.grad(each, points) for each in (ours, plain)))
    assert torch.autograd.gradcheck(q.moments, weights.requires_grad_())


def test_a_shared_covariance_is_the_best_for_the_outputs_mean_precision(monkeypatch):
    monkeypatch.setattr("occamgp.deep.posteriors._MOST_UNTIED", 0)
    q, a, slopes, precisions = (
        NaturalPosterior(4, 3),
        normal(7, 4),
        normal(7, 3),
        normal(7, 3, seed=2).exp(),
    )
    q.step(a, slopes, precisions, 1.0)
    S = (torch.eye(4) + a.T * precisions.mean(1) @ a).inverse()
    mean, variance = q.moments(a)
    torch.testing.assert_close(mean, a @ S @ a.T @ slopes)
    torch.testing.assert_close(variance, (a @ S @ a.T).diagonal()[:, None].expand(7, 3))
    prior = MultivariateNormal(torch.zeros(4).double(), torch.eye(4).double())
    each = kl_divergence(MultivariateNormal((S @ a.T @ slopes).T, S), prior)
    torch.testing.assert_close(q.divergence(), each.sum())
    shake(learned := LearnedPosterior(4, 3), 0)
    root = learned._triangle() * learned.log_scales.T.exp()[:, None]
    each = kl_divergence(MultivariateNormal(learned.means.T, root @ root.mT), prior)
    torch.testing.assert_close(learned.divergence(), each.sum())


@pytest.mark.parametrize("compiled", [True, False])
def test_patch_sums_and_their_gradients(compiled, monkeypatch):
    monkeypatch.setattr(tiles, "_IMAGES", 2)
    patches = normal(3, 150, 4).float().clamp(min=0).requires_grad_(not compiled)  # some are blank
    columns, length = (
        normal(70, 4, seed=1).requires_grad_(),
        torch.tensor(0.2).double().requires_grad_(),
    )
    towards, half = (normal(150, n, seed=n).requires_grad_() for n in (70, 150))
    wanted, x = [columns, length, towards, half, *[patches] * (not compiled)], patches.double()
    found = (
        tiles.patch_sums(patches, columns, towards, length),
        tiles.own_sums(patches, half + half.T, length),
    )
    true = (
        (se(x, columns, length.exp()) * towards).sum(1),
        (se(x, x, length.exp()) * (half + half.T)).sum((1, 2)),
    )
    for pair in zip(found, true, strict=True):
        slopes = [
            torch.autograd.grad(
                each, wanted, normal(*each.shape), materialize_grads=True, retain_graph=True
            )
            for each in pair
        ]
        for a, b in [pair, *zip(*slopes, strict=True)]:
            torch.testing.assert_close(a, b, rtol=0, atol=3e-5 * b.abs().max().item())


@pytest.mark.parametrize("kernel", ["equal", "weighted", "tick"])
@pytest.mark.parametrize("size", [2, 9])
def test_the_convolutional_bound_is_that_of_the_kernel_written_out(kernel, size):
    images, y = normal(14, 2, 5, 4), normal(14, seed=1)
    stack = Stack(
        layer := PatchSum((2, 5, 4), 1, kernel=kernel, patch_size=size, stride=2, inducing_points=6)
    )
    stack.elbo(images, y)
    shake(stack, 3, 0.1)
    bound = solved(stack, images, y).evidence(images, y).elbo
    window = (min(size, 5), min(size, 4))
    patches = nn.functional.unfold(images, window, stride=2).mT
    places = torch.tensor([[-1, -1], [-1, 1], [1, -1], [1, 1]] if size == 2 else [[0, 0]]) / 5
    Z, w = (layer.inducing * layer.unit, layer.inducing_places), layer.weights / len(places)
    assert (kernel == "equal") == bool((layer.weights == 1).all())

    def g(a, b):
        near = se(a[1], b[1], layer.log_reach.exp()) if kernel == "tick" else 1
        return layer.log_amplitudes.exp() ** 2 * se(a[0], b[0], layer.log_lengthscale.exp()) * near

    cross, own = w @ g((patches, places), Z), g((patches, places), (patches, places)) @ w @ w
    Q = cross @ torch.linalg.solve(jittered(g(Z, Z)), cross.T)
    trace = ((own.sum() - Q.trace()) / stack.likelihood.variance).item()
    assert bound == pytest.approx(exact(Q, stack, y) - trace / 2, rel=1e-4)


def test_equal_weights_ignore_a_shift_and_so_does_tick_with_an_endless_reach():
    image = torch.zeros(1, 1, 10, 10).double()
    image[..., 2:5, 2:5] = normal(3, 3)
    both = torch.cat([image, image.roll((2, 3), (2, 3))])

    def gap(kernel, log_reach):
        shake(
            (layer := PatchSum((1, 10, 10), 1, kernel=kernel, patch_size=3, inducing_points=8)).q, 0
        )
        layer.log_reach.data.fill_(log_reach)
        mean = layer.marginals(both[None]).mean.flatten()
        return abs(mean[0] / mean[1] - 1).item()

    assert max(gap("equal", -2), gap("tick", 20)) < 1e-5 < 1e-2 < gap("tick", -2)


def test_a_hidden_convolution_applies_one_gp_at_each_place():
    shake(layer := ConvGPLayer(2, 3, patch_size=2, stride=2, inducing_points=5), 0)
    images = normal(1, 2, 2, 6, 4)
    maps, one = (
        layer.marginals(images),
        layer.of_patch.marginals(images[..., 4:6, 0:2].flatten(2)),
    )
    assert layer(images[0].float()).shape == (2, 3, 3, 2)
    torch.testing.assert_close((maps.mean[..., 2, 0], maps.variance[..., 2, 0]), one[:2])
