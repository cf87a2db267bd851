"""Bayesian optimisation by `suggest`, beside BoTorch's default model and acquisition."""

import warnings
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Bench, Result, print_table

SEEDS, FIRST, CHECKED = 10, 5, (10, 20, 50)  # the first runs are at Sobol points
PROBLEMS = {
    "Branin": ("Branin", {}),
    "Hartmann 3": ("Hartmann", {"dim": 3}),
    "Levy 4": ("Levy", {"dim": 4}),
    "Hartmann 6": ("Hartmann", {"dim": 6}),
}


def _ours(X: torch.Tensor, y: torch.Tensor, bounds: torch.Tensor) -> Any:
    from occamgp import GPRegressor

    gp = GPRegressor().fit(X, y)
    return torch.tensor(gp.suggest(bounds.T.numpy(), goal="maximise", random_state=len(y)))


def _single_task(X: torch.Tensor, y: torch.Tensor, bounds: torch.Tensor) -> Any:
    from botorch import fit_gpytorch_mll
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(X, y[:, None], input_transform=Normalize(X.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    acquisition = qLogExpectedImprovement(model, best_f=y.max())
    return optimize_acqf(acquisition, bounds, q=1, num_restarts=8, raw_samples=256)[0]


MODELS = {"occamgp": _ours, "BoTorch": _single_task}


def run(problem: str, model: str, seed: int) -> Result:
    """The regret after each run. A fit that fails ends the benchmark with its error."""
    from botorch import test_functions
    from botorch.utils.sampling import draw_sobol_samples

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # so that a seed repeats on any number of cores
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    name, options = PROBLEMS[problem]
    function = getattr(test_functions, name)(negate=True, **options)
    X = draw_sobol_samples(function.bounds, FIRST, 1, seed=seed)[:, 0]
    while len(X) < max(CHECKED):
        X = torch.cat([X, MODELS[model](X, function(X), function.bounds)])
    return {"regret": (function.optimal_value - function(X).cummax(0).values).tolist()}


def report(bench: Bench) -> None:
    def regrets(problem: str, model: str) -> Any:
        given = {"problem": problem, "model": model}
        found = [bench.measure("optimisation.run", **given, seed=seed) for seed in range(SEEDS)]
        return np.array([each["regret"] for each in found])[:, np.array(CHECKED) - 1].T

    def cells(problem: str) -> list[str]:
        return [
            f"{np.median(ours):.2g} / {np.median(peer):.2g} ({sum(ours < peer)}:{sum(ours > peer)})"
            for ours, peer in zip(*(regrets(problem, model) for model in MODELS), strict=True)
        ]

    header = ["function", *(f"after {count} runs" for count in CHECKED)]
    print_table(header, ([problem, *cells(problem)] for problem in PROBLEMS))
