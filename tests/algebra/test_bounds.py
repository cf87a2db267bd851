"""Every bound against dense algebra, at sizes too small to be accurate."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from custom_kernels import TorchMatern32, composite
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    KERNELS,
    assert_gradient,
    covariance,
    dense_evidence,
    gp_of,
    model_of,
    wavy,
    with_policy,
)

from occamgp import GPRegressor, kernels
from occamgp.algebra import bounds, exact, supernodes, vecchia
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.nystrom import Nystrom, select_points
from occamgp.algebra.solve import Solve, certified_solve, quick_solve
from occamgp.algebra.supernodes import SupernodalFactor, find_supernodes
from occamgp.kernels.stationary import BY_NAME
from occamgp.likelihoods.gaussian import Gaussian, NoiseForm
from occamgp.model.dataset import Groups


@st.composite
def problems(draw):
    """A model with some repeated inputs, and its dense evidence over all the rows."""
    generator = np.random.default_rng(draw(st.integers(0, 10**6)))
    size, dims = draw(st.integers(1, 90)), draw(st.integers(1, 5))
    name, variance = draw(st.sampled_from(KERNELS)), 10 ** generator.uniform(-1, 1)
    lengthscale, noise = 10 ** generator.uniform(-0.7, 1, dims), 10 ** generator.uniform(-5, 0)
    X = generator.normal(size=(size, dims))
    X = X[generator.integers(size, size=size)] if draw(st.booleans()) else X
    K = covariance(name, X, X, lengthscale, variance)
    y = generator.normal(size=size)
    y = np.linalg.cholesky(K + noise * np.eye(size)) @ y if draw(st.booleans()) else y
    kernel = BY_NAME[name](lengthscale=lengthscale, variance=variance)
    return model_of(X, y, kernel, noise), dense_evidence(K, y, noise)


def dense_terms(model):
    noisy = model.tiles.kernel(model.data.inputs.numpy()) + np.diag(model.noise.numpy())
    y = model.targets.numpy()
    return y @ np.linalg.solve(noisy, y), np.linalg.slogdet(noisy)[1]


def assert_ascending(*values):
    assert np.all(np.diff(values) >= -1e-7 * (np.abs(values[1:]) + 100)), values


def eye(model):
    return torch.eye(len(model), dtype=torch.float64)


def factor_of(model, size, **options):
    index = vecchia.find_neighbours(model.tiles, model.points, size)
    return vecchia.VecchiaFactor(model.tiles, model.points, model.noise, index, **options)


def steps(most):
    taken = count()
    return lambda columns: next(taken) < most


@given(problems())
def test_exact_evidence_with_merged_rows(problem):
    model, truth = problem
    assert exact.evidence(model)[0].estimate == pytest.approx(truth, rel=1e-7, abs=1e-6)


@settings(max_examples=200)
@given(problems(), st.integers(1, 40))
def test_inducing_point_bounds(problem, size):
    model, _ = problem
    quadratic, logdet = dense_terms(model)
    nystrom = Nystrom(model, select_points(model, size))
    assert_ascending(nystrom.quadratic_below(), quadratic, nystrom.quadratic(model.targets))
    assert_ascending(
        nystrom.logdet,
        nystrom.logdet_below(),
        nystrom.logdet_below(second_moment=True),
        logdet,
        nystrom.logdet_above(),
        nystrom.logdet_above(per_point=False),
    )


@given(problems(), st.integers(0, 12))
def test_neighbour_bound(problem, size):
    model, _ = problem
    logdet = dense_terms(model)[1]
    assert_ascending(logdet, factor_of(model, size + 3).logdet, factor_of(model, size).logdet)
    assert factor_of(model, len(model)).logdet == pytest.approx(logdet, abs=1e-6)


@given(problems(), st.integers(1, 40))
def test_supernodes_are_the_conditionals_of_each_row_on_what_they_name(problem, size):
    model, _ = problem
    nodes, noisy = find_supernodes(model.tiles, model.points, size), model.multiply(eye(model))
    U, seen = np.zeros(noisy.shape), set()
    for node in nodes:
        rows = node.rows.tolist()
        assert seen >= set(rows[: node.given]) and not seen & set(rows[node.given :])
        seen |= set(rows)
        for end in range(node.given + 1, len(rows) + 1):
            line = np.linalg.inv(noisy.numpy()[np.ix_(rows[:end], rows[:end])])[-1]
            U[rows[end - 1], rows[:end]] = line / np.sqrt(line[-1])
    factor, tolerance = SupernodalFactor(model, nodes), 1e-6 * np.abs(U).max() ** 2
    assert len(seen) == len(model)
    assert factor.logdet == pytest.approx(-2 * np.log(U.diagonal()).sum(), abs=1e-5)
    assert factor.logdet == supernodes.logdet(model, nodes)
    assert_ascending(dense_terms(model)[1], factor.logdet)
    np.testing.assert_allclose(factor.precondition(eye(model)), U.T @ U, atol=tolerance)
    np.testing.assert_allclose(U @ factor.coloured(np.eye(len(U))).numpy(), eye(model), atol=1e-5)


@settings(max_examples=200)
@given(problems(), st.integers(0, 6), st.integers(1, 10), st.booleans(), st.booleans())
def test_cg_brackets_the_quadratic_term_wherever_it_stops(problem, most, size, sparse, warm):
    model, _ = problem
    nystrom = Nystrom(model, select_points(model, size))
    preconditioner = factor_of(model, size) if sparse else nystrom
    start = torch.ones_like(model.targets) if warm else None
    solve = certified_solve(model, preconditioner, nystrom, start, lambda _: 1e-6, steps(most), 0)
    assert_ascending(solve.below, dense_terms(model)[0], solve.above)


def test_titsias_bound_matches_its_dense_definition():
    X, y = wavy(80)
    model = model_of(X, y, kernels.Matern32(), 0.1)
    chosen = select_points(model, 12)
    Z = model.data.inputs[chosen].numpy()
    cross = covariance("matern32", Z, X, 1.0, 1.0)
    Q = cross.T @ np.linalg.solve(covariance("matern32", Z, Z, 1.0, 1.0), cross)
    slack = (1 - Q.diagonal()) / 0.1
    for per_point, penalty in ((False, slack.sum()), (True, np.log1p(slack).sum())):
        found = bounds.sgpr_objective(model, chosen, per_point=per_point).value
        assert found == pytest.approx(dense_evidence(Q, y, 0.1) - penalty / 2)


def test_statistics_are_the_same_when_chunks_are_recomputed():
    model = model_of(*wavy(2500), kernels.Matern32(), 0.1)
    chosen = select_points(model, 30)
    kept = bounds.sgpr_objective(model, chosen)
    cramped = model.of(replace(model.data, room=32 * 30 * 1024))  # for one chunk of three
    streamed = bounds.sgpr_objective(cramped, chosen)
    assert streamed.value == kept.value
    np.testing.assert_array_equal(streamed.gradient, kept.gradient)


@pytest.fixture(params=["even noise", "uneven noise"])
def build(request):
    def uneven(X, y, kernel, noise):
        """Known relative noise, one input with gaps, and one curve."""
        features = np.column_stack([X[:, 0] > 0.5, np.cos(X[:, 1]), np.sin(X[:, 1])])
        groups = Groups(
            X,
            0,
            torch.device("cpu"),
            relative_noise=np.linspace(0.5, 2, len(y)),
            noise_features=features,
            gaps=1,
        )
        form, shape = NoiseForm(gaps=(0,), curves=(2,), floor=0.01), np.array([-1.0, 0.4, -0.7])
        return FiniteGP(gp_of(kernel, Gaussian(noise, form=form, shape=shape)), groups.merge(y))

    return uneven if request.param == "uneven noise" else model_of


@pytest.fixture(
    params=[
        *(lambda n=n: BY_NAME[n](lengthscale=[0.8, 1.5, 2.0], variance=1.3) for n in KERNELS),
        lambda: TorchMatern32(lengthscale=[0.8, 1.5, 2.0]),
        lambda: composite().double(),
    ],
    ids=[*KERNELS, "torch", "composite"],
)
def model(request, build):
    X, y = wavy(150)
    X[100:] = X[:50]
    return build(X, y, request.param(), 0.2)


def test_exact_gradient(model):
    assert_gradient(exact.objective, model)


@pytest.mark.parametrize("per_point", [False, True])
def test_sgpr_gradient(model, per_point):
    chosen = select_points(model, 15)
    assert_gradient(lambda m: bounds.sgpr_objective(m, chosen, per_point=per_point), model)


def test_cglb_gradient_at_an_unconverged_vector(model):
    chosen = select_points(model, 15)
    v = quick_solve(model, Nystrom(model, chosen), None, 1e-9, steps(2)).weights

    def objective(m):
        residual = m.targets - m.multiply(v[:, None])[:, 0]
        solve = Solve(v, residual, float(v @ (m.targets + residual)), 0.0, 0)
        return bounds.cglb_objective(Nystrom(m, chosen), solve)

    assert_gradient(objective, model)


def test_neighbour_gradients(model):
    index = vecchia.find_neighbours(model.tiles, model.points, 7)

    def bound(m):
        factor = vecchia.VecchiaFactor(m.tiles, m.points, m.noise, index)
        solve = quick_solve(m, factor, None, 1e-16, steps(99))
        logdet = vecchia.log_determinant(m, index)
        assert logdet.value == pytest.approx(factor.logdet)
        return bounds.vecchia_objective(m, logdet, solve, factor.precondition)

    assert_gradient(bound, model)
    assert_gradient(lambda m: vecchia.likelihood(m, index[::3]), model)


@pytest.mark.parametrize("steering", ["inducing", "neighbours", "supernodes"])
def test_the_standard_error_is_honest(steering):
    model = model_of(*wavy(400, 5), kernels.Matern52(lengthscale=2.0), 0.01)
    logdet = dense_terms(model)[1]
    nystrom = Nystrom(model, select_points(model, 30))
    preconditioner = nystrom if steering == "inducing" else factor_of(model, 10)
    if steering == "supernodes":
        preconditioner = SupernodalFactor(model, find_supernodes(model.tiles, model.points, 12))
    solves = [
        certified_solve(model, preconditioner, nystrom, None, lambda _: 0.01, steps(200), seed)
        for seed in range(60)
    ]
    errors = np.array([(solve.logdet - logdet) / solve.logdet_stderr for solve in solves])
    assert abs(errors.mean()) < 0.4
    assert 0.5 < errors.std() < 1.2
    assert np.abs(errors).max() < 3.5


@pytest.mark.parametrize("kernel", ["se", "se + matern12"])
def test_supernodes_grow_until_the_bound_is_within_the_tolerance(kernel):
    X, y = wavy(1500, 6)
    small = {"cheap_neighbours": 31, "steering_neighbours": 63, "infer_exactly_up_to": 100}
    gp = GPRegressor(kernel=kernel, method="neighbours", tolerance=0.002, warp=False, average=False)
    gp = with_policy(gp, **small).fit(X, y)
    truth = dense_evidence(gp.kernel_(X), y - gp.mean_, gp.noise_variance_)
    assert gp.model_.targets[0].diagnostics.neighbours > 63
    assert gp.stop_reason_ == "tolerance"
    assert truth - 0.004 * len(y) < gp.evidence_.lower < truth < gp.evidence_.upper
    assert gp.evidence_.estimate == pytest.approx(truth, abs=4 * gp.evidence_.stderr)
