import numpy as np
import pytest
import torch
from custom_kernels import Polynomial, composite
from oracles import KERNELS, covariance, wavy

from occamgp import kernels
from occamgp.kernels.stationary import BY_NAME


@pytest.mark.parametrize("name", KERNELS)
def test_matches_the_textbook_definition(name):
    X, _ = wavy(40)
    kernel = BY_NAME[name](lengthscale=[0.5, 1, 3], variance=2.5)
    expected = covariance(name, X, X[:9], np.array([0.5, 1, 3]), 2.5)
    np.testing.assert_allclose(kernel(X, X[:9]), expected, rtol=1e-11)


def test_sums_products_and_columns():
    X, _ = wavy(20)
    a, b = kernels.Matern12(variance=2.0), kernels.Matern52(lengthscale=[1, 2])
    combined = a.on(0) * b.on([1, 2]) + a
    np.testing.assert_allclose(combined(X), a(X[:, :1]) * b(X[:, 1:]) + a(X))
    assert combined[1] is a


def test_diag_is_the_diagonal():
    X = torch.from_numpy(wavy(150)[0])
    for kernel in (composite().double(), Polynomial(2).double()):
        torch.testing.assert_close(kernel.diag(X), kernel(X, X).diagonal())


@pytest.mark.parametrize("name", KERNELS)
def test_gradients_are_finite_at_repeated_points(name):
    X = torch.tensor([[0.0], [0.0], [1e-12], [1.0]], dtype=torch.float64, requires_grad=True)
    kernel = BY_NAME[name]()
    gradients = torch.autograd.grad(kernel(X, X).sum(), [X, *kernel.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_a_large_offset_costs_no_digits():
    X = np.arange(20.0)[:, None] / 8
    kernel = kernels.Matern32(lengthscale=0.3)
    np.testing.assert_allclose(kernel(X + 2.0**40), kernel(X), rtol=1e-13)
    np.testing.assert_allclose(kernel(np.vstack([[1e20], X]))[1:, 1:], kernel(X), rtol=1e-13)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: kernels.Matern32(lengthscale=-1), "lengthscale must be a positive"),
        (lambda: kernels.Matern32(variance=[1, 2]), "variance must be a positive"),
        (lambda: kernels.Matern32(fixed="noise"), "fixed may name"),
        (lambda: kernels.Matern32().on(["age"]), "positions counted from 0"),
        (lambda: kernels.Matern32().on(5)(np.ones((2, 3))), "uses column 5"),
        (lambda: kernels.Matern32(lengthscale=[1, 2])(np.ones((2, 3))), "2 lengthscales for 3"),
    ],
)
def test_mistakes_are_named(build, words):
    with pytest.raises(ValueError, match=words):
        build()
