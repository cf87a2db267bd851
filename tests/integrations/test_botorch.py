"""The adapter, inside BoTorch itself."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import (
    LogExpectedImprovement,
    qKnowledgeGradient,
    qLogExpectedImprovement,
    qMaxValueEntropy,
    qNegIntegratedPosteriorVariance,
)
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from oracles import METHODS, wavy, with_policy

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


@pytest.mark.parametrize("indices", [[1], [2, 0], [2, 1, 0]])
def test_each_chosen_output_gets_its_own_noise(indices):
    model = BoTorchModel(GPRegressor(kernel="se").fit(X, np.column_stack([y, 2 * y, X[:, 0]])))
    noise = torch.tensor([[1.0, 2.0, 3.0]], dtype=torch.float64)
    found = model.posterior(GROUPS, indices, observation_noise=noise).variance
    torch.testing.assert_close(found, (model.posterior(GROUPS).variance + noise)[..., indices])


def test_tiny_targets_keep_their_tiny_variances():
    gp = GPRegressor(kernel="se").fit(X, 1e-6 * np.column_stack([y, y[::-1]]))
    model, rows = BoTorchModel(gp), 0.3 * GROUPS[0, 0]
    std = gp.predict(rows, return_std=True, latent=True)[1]
    np.testing.assert_allclose(model.posterior(rows).variance.sqrt(), std, rtol=1e-3)
    np.testing.assert_allclose(model.posterior(rows, [0]).variance.sqrt(), std[:, :1], rtol=1e-3)
    summed = ScalarizedPosteriorTransform(torch.ones(2, dtype=torch.float64))
    found = model.posterior(rows, posterior_transform=summed).variance
    np.testing.assert_allclose(found[:, 0], np.sum(std**2, axis=1), rtol=1e-3)


def test_conditioning_on_observations_is_an_update():
    gp = GPRegressor(kernel="matern52", average=False).fit(X[:20], y[:20])
    more = BoTorchModel(gp).condition_on_observations(
        torch.tensor(X[20:23]), torch.tensor(y[20:23, None])
    )
    more = more.condition_on_observations(torch.tensor(X[23:]), torch.tensor(y[23:, None]))
    found = more.posterior(GROUPS[0, 0]).distribution
    mean, covariance = gp.update(X[20:], y[20:]).predict(GROUPS[0, 0], return_cov=True, latent=True)
    np.testing.assert_allclose(found.mean, mean, atol=1e-6)
    np.testing.assert_allclose(found.covariance_matrix, covariance, atol=1e-6)


def test_fantasies_keep_the_total_variance():
    model, row = BoTorchModel(GPRegressor().fit(X[:8], y[:8])), GROUPS[0, 0, :1]
    fantasies = model.fantasize(row + 0.2, SobolQMCNormalSampler(torch.Size([512]), seed=0))
    after = fantasies.posterior(row)
    assert fantasies.batch_shape == (512,) and after.mean.shape == (512, 1, 1)
    total = float(after.mean.var() + after.variance.mean())
    assert total == pytest.approx(float(model.posterior(row).variance), rel=0.02)


@pytest.mark.parametrize("name", ["knowledge gradient", "entropy search", "integrated variance"])
def test_acquisitions_that_look_ahead(name):
    torch.manual_seed(0)
    seen = X[:, 0] < 0  # so that the optimum, and most of the doubt, lie to the right
    model = BoTorchModel(with_policy(GPRegressor(), components=(4, 4)).fit(X[seen], y[seen]))
    points = 2 * torch.rand(64, 2, dtype=torch.float64) - 1
    acquisition = {
        "knowledge gradient": lambda: qKnowledgeGradient(model, num_fantasies=8),
        "entropy search": lambda: qMaxValueEntropy(model, points),
        "integrated variance": lambda: qNegIntegratedPosteriorVariance(model, points),
    }[name]()
    options = {"maxiter": 15, "raw_inner_samples": 32, "num_inner_restarts": 2}
    options = options if name == "knowledge gradient" else {"maxiter": 15}
    new, value = optimize_acqf(
        acquisition, BOUNDS, 1, num_restarts=2, raw_samples=16, options=options
    )
    assert value.isfinite() and new[0, 0] > 0
