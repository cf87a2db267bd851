"""The team's factorisation and inverse, against NumPy's."""

import numpy as np
import pytest
import torch

from occamgp.errors import NumericalError
from occamgp.numerics import dense

pytestmark = pytest.mark.usefixtures("two_threads")


def covariance(size):
    roots = np.random.default_rng(0).normal(size=(size, 40))
    return roots @ roots.T + np.eye(size)


@pytest.mark.parametrize("size", [3, 401, 897, 1300])
def test_the_factor_and_the_inverse(size):
    matrix = covariance(size)
    factor = dense.cholesky(
        torch.tensor(np.tril(matrix) + np.triu(np.full_like(matrix, np.nan), 1))
    )
    np.testing.assert_allclose(factor, np.linalg.cholesky(matrix), atol=1e-11)
    np.testing.assert_allclose(
        dense.inverse_lower(factor), np.tril(np.linalg.inv(matrix)), atol=1e-11
    )


@pytest.mark.parametrize("row", [0, 500, 999])
def test_a_fault_in_any_job_is_found(row):
    matrix = covariance(1000)
    matrix[row, row] = -1.0
    with pytest.raises(NumericalError):
        dense.cholesky(torch.tensor(matrix))
