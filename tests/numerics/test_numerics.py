import numpy as np
import pytest
import torch
from oracles import covariance, wavy
from threadpoolctl import threadpool_info, threadpool_limits

from occamgp.errors import NumericalError
from occamgp.numerics import dense
from occamgp.numerics.cg import ConjugateGradients
from occamgp.numerics.lanczos import estimate_log_determinant
from occamgp.numerics.optimise import Evaluation, maximise
from occamgp.numerics.pivoted import greedy_pivots
from occamgp.numerics.sparse import SparseTriangle
from occamgp.runtime import threads

pytestmark = pytest.mark.usefixtures("two_threads")


def spd(size, noise=0.1):
    X = wavy(size)[0]
    return torch.from_numpy(covariance("se", X, X, 1.0, 1.0) + noise * np.eye(size))


@pytest.mark.parametrize("size", [1, 6, 131])
@pytest.mark.parametrize("count", [1, 45])
def test_dense_routines(size, count):
    matrix = spd(size)
    right = torch.from_numpy(np.random.default_rng(0).normal(size=(count, size)))
    factor = dense.cholesky(matrix.tril())
    torch.testing.assert_close(factor @ factor.T, matrix)
    torch.testing.assert_close(dense.solve_rows(factor, right.clone()) @ factor.T, right)
    torch.testing.assert_close(
        dense.solve_rows(factor, right.clone(), transpose=True) @ factor, right
    )
    torch.testing.assert_close(
        dense.mirrored(dense.gram_lower(right, torch.full_like(matrix, torch.nan))), right.T @ right
    )
    torch.testing.assert_close(dense.mirrored(dense.inverse_lower(factor)), matrix.inverse())


def test_an_indefinite_matrix_is_noticed():
    with pytest.raises(NumericalError):
        dense.cholesky(spd(20, noise=-0.5))


def test_sparse_triangle():
    index = torch.tensor([[-1, -1, 0], [0, -1, 1], [1, 0, 2], [0, 2, 3]], dtype=torch.int32)
    values = torch.tensor([[0, 0, 2], [1, 0, 3], [4, 5, 6], [7, 8, 9]], dtype=torch.float64)
    U = torch.tensor([[2, 0, 0, 0], [1, 3, 0, 0], [5, 4, 6, 0], [7, 0, 8, 9]], dtype=torch.float64)
    right = torch.arange(44, dtype=torch.float64).reshape(4, 11)
    torch.testing.assert_close(SparseTriangle(index, values).gram_product(right), U.T @ U @ right)
    torch.testing.assert_close(U @ SparseTriangle(index, values).solve(right), right)


def test_every_pivot_has_at_least_half_the_largest_variance():
    K = spd(700, noise=0.0)
    pivots = greedy_pivots(lambda i, j: K[i][:, j], K.diagonal(), 150, 1e-12)
    assert len(set(pivots.tolist())) == 150
    for pivot in pivots:
        assert K[pivot, pivot] >= 0.499 * K.diagonal().max()
        K = K - torch.outer(K[pivot], K[pivot]) / K[pivot, pivot]


def test_pivoting_stops_at_the_rank():
    features = torch.from_numpy(wavy(300, 7)[0])
    K = features @ features.T
    assert len(greedy_pivots(lambda i, j: K[i][:, j], K.diagonal(), 50, 1e-12)) == 7


def test_cg_solves_and_its_coefficients_give_the_log_determinant():
    matrix = spd(40)
    probes = 40**0.5 * torch.eye(40, dtype=torch.float64)  # these make the trace exact
    cg = ConjugateGradients(matrix.matmul, torch.clone, probes)
    while (wanted := cg.healthy & (cg.energy > 1e-20)).any():
        cg.step(wanted)
    torch.testing.assert_close(matrix @ cg.solution, probes)
    found = estimate_log_determinant(cg.coefficients, [40.0] * 40, unit_diagonal=False)
    assert found.value == pytest.approx(float(matrix.logdet()), abs=1e-8)


def rosenbrock(point):
    a, b = point
    gradient = np.array([2 * (1 - a) + 400 * a * (b - a * a), -200 * (b - a * a)])
    return Evaluation(-((1 - a) ** 2) - 100 * (b - a * a) ** 2, gradient)


@pytest.mark.parametrize(("limit", "expected"), [(5.0, [1, 1]), (0.5, [0.5, 0.25])])
def test_the_optimiser_respects_its_bounds(limit, expected):
    bounds = np.full(2, -5.0), np.array([limit, 5.0])
    found = maximise(rosenbrock, np.array([-1.2, 1.0]), bounds, gain=1e-12, most=300)
    assert found.converged
    np.testing.assert_allclose(found.point, expected, atol=1e-4)


def test_the_optimiser_backs_away_from_failures():
    def cliff(point):
        if point[0] > 0.3:
            raise NumericalError
        return Evaluation(point[0], np.ones(1))

    found = maximise(cliff, np.zeros(1), (np.full(1, -9.0), np.full(1, 9.0)), gain=1e-4, most=99)
    assert 0.29 < found.value <= 0.3
    assert not found.converged


def test_thread_limits_are_respected_and_restored():
    before = torch.get_num_threads(), threadpool_info()
    with threadpool_limits(1, "blas"), threads.team() as workers:
        assert workers.size == 1
    with pytest.raises(ZeroDivisionError), threads.team():
        list(threads.run(lambda job: 1 / job, [1, 0, 2]))
    assert (torch.get_num_threads(), threadpool_info()) == before
