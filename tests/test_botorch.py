"""The adapter, inside BoTorch itself."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from oracles import METHODS, wavy

from occamgp import GPRegressor
from occamgp.integrations.botorch import BoTorchModel

pytestmark = pytest.mark.filterwarnings("ignore::Warning:botorch")
X = np.random.default_rng(0).uniform(-1, 1, (25, 2))
y = -np.sum((X - [0.3, -0.2]) ** 2, axis=1) + 0.003 * wavy(25)[0][:, 0]
BOUNDS = torch.tensor([[-1.0, -1], [1, 1]], dtype=torch.float64)
GROUPS = torch.tensor(wavy(12, 2)[0]).view(2, 2, 3, 2)


@pytest.mark.parametrize("method", METHODS)
def test_the_posterior_is_the_models_and_leads_to_the_optimum(method):
    torch.manual_seed(0)
    gp = GPRegressor(kernel="matern52", method=method).fit(X, y)
    model = BoTorchModel(gp)
    for noise in (False, True):
        found = model.posterior(GROUPS, observation_noise=noise).distribution
        mean, covariance = gp.predict(GROUPS[1, 0], return_cov=True, latent=not noise)
        np.testing.assert_allclose(found.mean[1, 0], mean, atol=1e-7)
        np.testing.assert_allclose(found.covariance_matrix[1, 0], covariance, atol=1e-7)
    acquisition = qLogExpectedImprovement(model, best_f=y.max())
    for q in (1, 2):
        new, _ = optimize_acqf(acquisition, BOUNDS, q=q, num_restarts=2, raw_samples=64)
        assert (new - torch.tensor([0.3, -0.2])).norm(dim=1).min() < 0.05


def test_the_acquisitions_gradient():
    model = BoTorchModel(GPRegressor(kernel="matern32").fit(X, y))
    near = (0.3 * GROUPS[0]).requires_grad_()
    assert torch.autograd.gradcheck(
        qLogExpectedImprovement(model, -0.05), near, eps=1e-5, atol=1e-3, rtol=1e-2
    )


def test_several_targets_can_be_weighed():
    gp = GPRegressor(kernel="se").fit(X, np.column_stack([y, X[:, 0] + y]))
    model, weights = BoTorchModel(gp), torch.tensor([1.0, 0.5], dtype=torch.float64)
    np.testing.assert_allclose(
        model.posterior(GROUPS).mean[0, 1], gp.predict(GROUPS[0, 1]), atol=1e-7
    )
    weighed = ScalarizedPosteriorTransform(weights)
    acquisition = LogExpectedImprovement(model, 0.0, posterior_transform=weighed)
    assert acquisition(GROUPS[0, :, :1]).isfinite().all()


def test_draws_are_of_the_target_itself_under_a_warp():
    torch.manual_seed(0)
    gp = GPRegressor(kernel="se", warp=True).fit(X, np.exp(3 * y))
    rows = 0.3 * GROUPS[0, 0]
    draws = BoTorchModel(gp).posterior(rows).rsample(torch.Size([2001]))[..., 0]
    median = gp.predict_quantiles(rows, 0.5, latent=True)
    np.testing.assert_allclose(draws.median(dim=0).values, median, rtol=0.01)


def test_categories_in_a_tensor_must_be_numbers():
    coded = np.column_stack([X, np.tile([5, 9], 13)[:25]])
    gp = GPRegressor(kernel="se", categorical=2).fit(coded, y + coded[:, 2])
    found = BoTorchModel(gp).posterior(torch.tensor(coded[:4])).mean[:, 0]
    np.testing.assert_allclose(found, gp.predict(coded[:4]))
    named = GPRegressor(kernel="se").fit(pd.DataFrame({"x": X[:, 0], "c": [*"abcde"] * 5}), y)
    with pytest.raises(ValueError, match="a tensor cannot hold"):
        BoTorchModel(named).posterior(GROUPS)


def test_student_t_noise_is_served_and_counts_are_refused():
    inputs, targets = wavy(30, 1)
    gp = GPRegressor(likelihood="student_t", kernel="se").fit(inputs, targets)
    found = BoTorchModel(gp).posterior(torch.tensor(inputs[:3]), observation_noise=True)
    mean, std = gp.predict(inputs[:3], return_std=True)
    np.testing.assert_allclose([found.mean[:, 0], found.variance[:, 0]], [mean, std**2], rtol=1e-6)
    with pytest.raises(ValueError, match="Gaussian or Student-t"):
        BoTorchModel(GPRegressor(likelihood="poisson", kernel="se").fit(inputs, np.arange(30)))
