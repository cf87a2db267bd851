"""Bayesian optimisation of the Branin function in BoTorch. It needs the extra `botorch`."""

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils.sampling import draw_sobol_samples

from occamgp import GPRegressor
from occamgp.integrations.botorch import BoTorchModel

torch.manual_seed(0)
function = Branin(negate=True)  # BoTorch maximises
X = draw_sobol_samples(function.bounds, n=10, q=1, seed=0)[:, 0]
y = function(X)

for _ in range(12):
    model = BoTorchModel(GPRegressor().fit(X, y))  # nothing to normalise
    acquisition = qLogExpectedImprovement(model, best_f=y.max())
    new, _ = optimize_acqf(acquisition, function.bounds, q=1, num_restarts=4, raw_samples=128)
    X, y = torch.cat([X, new]), torch.cat([y, function(new)])
    print(f"{len(y)} evaluations: regret {function.optimal_value - y.max():.4f}")
