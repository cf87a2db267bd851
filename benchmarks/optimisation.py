"""Bayesian optimisation in BoTorch, with occamgp's model and with SingleTaskGP."""

import warnings
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Bench, Result, print_table

SEEDS = 10
# Each function's evaluations at Sobol points, and then at points chosen one by one.
BUDGETS = {"Branin": (6, 24), "Hartmann": (14, 46)}


def _ours(X: torch.Tensor, y: torch.Tensor, bounds: torch.Tensor) -> Any:
    from occamgp import GPRegressor
    from occamgp.integrations.botorch import BoTorchModel

    return BoTorchModel(GPRegressor().fit(X, y))


def _single_task(X: torch.Tensor, y: torch.Tensor, bounds: torch.Tensor) -> Any:
    from botorch import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(X, y[:, None], input_transform=Normalize(X.shape[1], bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model


MODELS = {"occamgp": _ours, "SingleTaskGP": _single_task}


def run(problem: str, model: str, seed: int) -> Result:
    """The regret after each evaluation. A fit that fails ends the benchmark with its error."""
    from botorch import test_functions
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.optim import optimize_acqf
    from botorch.utils.sampling import draw_sobol_samples

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # so that a seed repeats on any number of cores
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(seed)
    function, (first, chosen) = getattr(test_functions, problem)(negate=True), BUDGETS[problem]
    bounds = function.bounds
    X = draw_sobol_samples(bounds, first, 1, seed=seed)[:, 0]
    for _ in range(chosen):
        y = function(X)
        acquisition = qLogExpectedImprovement(MODELS[model](X, y, bounds), best_f=y.max())
        new, _ = optimize_acqf(acquisition, bounds, q=1, num_restarts=8, raw_samples=256)
        X = torch.cat([X, new])
    regret = function.optimal_value - function(X).cummax(0).values
    return {"regret": regret.tolist()}


def report(bench: Bench) -> None:
    def runs(problem: str, model: str) -> list[Result]:
        return [
            bench.measure("optimisation.run", problem=problem, model=model, seed=seed)
            for seed in range(SEEDS)
        ]

    def row(problem: str, model: str) -> list[str]:
        found, peer = (
            np.array([each["regret"][-1] for each in runs(problem, name)])
            for name in (model, "SingleTaskGP")
        )
        midway = np.median(
            [each["regret"][len(each["regret"]) * 2 // 3 - 1] for each in runs(problem, model)]
        )
        return [
            f"{problem}, {sum(BUDGETS[problem])}",
            model,
            f"{midway:.2g}",
            f"{np.median(found):.2g}",
            f"{found.mean():.2g} ± {found.std(ddof=1) / SEEDS**0.5:.2g}",
            f"{np.sum(found < peer)} of {SEEDS}" if model == "occamgp" else "",
        ]

    header = [
        "function, evaluations",
        "model",
        "median, two thirds in",
        "median",
        "mean",
        "seeds won",
    ]
    print_table(header, (row(p, m) for p in BUDGETS for m in MODELS))
