"""GPyTorch's two-layer deep GP, started as Salimbeni and Deisenroth (2017) start theirs.

Its outputs share their inducing points and kernel, and it takes one sample for each row, in single
precision. All three make it quicker than the model of GPyTorch's tutorial.
"""

import time

import gpytorch
import torch
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from sklearn.cluster import KMeans


class Layer(DeepGPLayer):
    def __init__(self, inducing: torch.Tensor, outputs: int | None) -> None:
        shape = torch.Size([] if outputs is None else [outputs])
        q = gpytorch.variational.CholeskyVariationalDistribution(len(inducing), batch_shape=shape)
        strategy = gpytorch.variational.VariationalStrategy(self, inducing, q)
        super().__init__(strategy, inducing.shape[1], outputs)
        base = gpytorch.kernels.RBFKernel(ard_num_dims=inducing.shape[1])
        base.lengthscale = 0.5 * inducing.shape[1] ** 0.5
        self.kernel = gpytorch.kernels.ScaleKernel(base)
        self.kernel.outputscale = 1.0
        if outputs is not None:
            strategy.variational_params_initialized.fill_(1)
            q.chol_variational_covar.data.mul_(1e-2)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


class TwoLayers(DeepGP):
    def __init__(self, inducing: torch.Tensor) -> None:
        super().__init__()
        self.hidden, self.last = Layer(inducing, inducing.shape[1]), Layer(inducing, None)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()
        self.likelihood.noise = 0.05

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        # The hidden layer's own call would expand the inputs, and so its work, for each output.
        found = gpytorch.models.ApproximateGP.__call__(self.hidden, x)
        paths = gpytorch.settings.num_likelihood_samples.value()
        noise = torch.randn(paths, *x.shape)
        return self.last(x + found.mean.T + found.variance.T.sqrt() * noise, are_samples=True)

    @torch.no_grad()
    def log_likelihood(self, x: torch.Tensor, y: torch.Tensor) -> float:
        with gpytorch.settings.num_likelihood_samples(paths := 50):
            each = self.likelihood.log_marginal(y, self(x))
        return float(each.logsumexp(0).mean() - torch.tensor(paths).log())


def trained(X, y, new_X, new_y, *, batch: int, rate: float, steps: int):
    """Yields the steps, the seconds of training and the test log likelihood, every 50 steps."""
    torch.manual_seed(0)
    start = time.perf_counter()
    centres = KMeans(100, n_init=1, random_state=0).fit(X).cluster_centers_
    X, y, new_X, new_y, centres = (torch.tensor(a).float() for a in (X, y, new_X, new_y, centres))
    model = TwoLayers(centres)
    elbo = gpytorch.mlls.DeepApproximateMLL(
        gpytorch.mlls.VariationalELBO(model.likelihood, model, len(X))
    )
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = rate * min(1, 2.5 * (1 - step / steps))
        rows = torch.randperm(len(X))[:batch]
        with gpytorch.settings.num_likelihood_samples(1):
            loss = -elbo(model(X[rows]), y[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 50 == 0:
            paused = time.perf_counter()
            yield step, paused - start, model.log_likelihood(new_X, new_y)
            start += time.perf_counter() - paused
