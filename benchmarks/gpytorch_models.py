"""GPyTorch's SGPR, SVGP and conjugate-gradient GP, trained with Adam as in its tutorials."""

import time
from typing import Any

import gpytorch
import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Array, Result, scores, split

INDUCING = BATCH = 1024


class _Prior:
    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.level(x), self.kernel(x))


class _Collapsed(_Prior, gpytorch.models.ExactGP):
    pass


class _Variational(_Prior, gpytorch.models.ApproximateGP):
    def __init__(self, inducing: Tensor, natural: bool) -> None:
        forms = gpytorch.variational
        form = (
            forms.NaturalVariationalDistribution
            if natural
            else forms.CholeskyVariationalDistribution
        )
        super().__init__(forms.VariationalStrategy(self, inducing, form(len(inducing))))


def build(
    method: str, X: Tensor, y: Tensor, count: int = INDUCING, natural: bool = False
) -> tuple[Any, Any]:
    """The model and its objective, per row."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    likelihood.noise = 0.135
    matern = gpytorch.kernels.MaternKernel(nu=1.5, ard_num_dims=X.shape[1])
    matern.lengthscale = X.shape[1] ** 0.5
    kernel, inducing = gpytorch.kernels.ScaleKernel(matern), X[:count].clone()
    if method == "sgpr":
        kernel = gpytorch.kernels.InducingPointKernel(kernel, inducing, likelihood)
    model = _Variational(inducing, natural) if method == "svgp" else _Collapsed(X, y, likelihood)
    model.level, model.kernel = gpytorch.means.ConstantMean(), kernel
    if method == "svgp":
        return model, gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
    return model, gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)


def curve(data: str, table: str, method: str, checkpoints: list[float]) -> Result:
    """Test scores at several training times; each point's time includes its own prediction."""
    *arrays, new_y = split(data, table)
    X, y, new_X = map(torch.from_numpy, arrays)
    model, objective = build(method, X, y)
    optimiser = torch.optim.Adam(objective.parameters(), 0.01 if method == "svgp" else 0.1)
    trained, steps, points = 0.0, 0, []
    for checkpoint in checkpoints:
        objective.train()
        while trained < checkpoint:
            start = time.perf_counter()
            batch = torch.randint(len(y), (BATCH,)) if method == "svgp" else slice(None)
            optimiser.zero_grad()
            objective(model(X[batch]), y[batch]).neg().backward()
            optimiser.step()
            trained, steps = trained + time.perf_counter() - start, steps + 1
        objective.eval()
        start = time.perf_counter()
        with torch.no_grad(), gpytorch.settings.fast_pred_var(method == "cg"):
            found = [objective.likelihood(model(rows)) for rows in new_X.split(2048)]
            mean = torch.cat([each.mean for each in found]).numpy()
            variance = torch.cat([each.variance for each in found]).numpy()
        seconds = trained + time.perf_counter() - start
        points.append({"seconds": seconds, "steps": steps, **scores(mean, variance, new_y)})
    return {"points": points}


def bound_curve(
    data: str,
    table: str,
    count: int,
    rate: float,
    natural: bool,
    seconds: float,
    held: bool = False,
    fitted: str = "",
) -> Result:
    """SVGP's bound per row on all the rows, as it trains. Evaluating it is off the clock.

    Adam at `rate` moves the hyperparameters; q(u), unless `natural`; and the inducing points,
    unless they are `held` at those in the file `fitted`.
    """
    X, y = map(torch.from_numpy, split(data, table)[:2])
    model, objective = build("svgp", X, y, count, natural)
    if held:
        inducing = model.variational_strategy.inducing_points.requires_grad_(False)
        inducing.copy_(torch.from_numpy(np.load(fitted)))
    optimisers = [torch.optim.Adam(objective.hyperparameters(), rate)]
    if natural:
        optimisers.append(gpytorch.optim.NGD(model.variational_parameters(), len(y), lr=0.1))
    else:
        optimisers[0].add_param_group({"params": model.variational_parameters()})
    trained, points = 0.0, []
    while trained < seconds:
        checkpoint = min(seconds, max(1.0, 1.4 * trained))
        while trained < checkpoint:
            start, batch = time.perf_counter(), torch.randint(len(y), (BATCH,))
            objective.zero_grad()
            objective(model(X[batch]), y[batch]).neg().backward()
            for optimiser in optimisers:
                optimiser.step()
            trained += time.perf_counter() - start
        with torch.no_grad():
            spans = zip(X.split(2048), y.split(2048), strict=True)
            bound = sum(len(b) * float(objective(model(a), b)) for a, b in spans) / len(y)
        points.append((trained, bound))
    return {"points": points}


def tutorial(X: Array, y: Array, new_X: Array) -> tuple[Array, Array]:
    """The introductory regression model, in float64: one lengthscale, and 50 steps of Adam."""
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    inputs, targets, new = map(torch.from_numpy, (X, y, new_X))
    model = _Collapsed(inputs, targets, gpytorch.likelihoods.GaussianLikelihood())
    model.level = gpytorch.means.ConstantMean()
    model.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(50):
        optimiser.zero_grad()
        objective(model(inputs), targets).neg().backward()
        optimiser.step()
    objective.eval()
    with torch.no_grad():
        found = model.likelihood(model(new))
        return found.mean.numpy(), found.variance.numpy()
