"""Small experiments: the default, the plain maximum of the evidence, and BoTorch's default."""

import itertools
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc

from benchmarks.harness import Array, Bench, Result, print_table

FUNCTIONS = {
    "SixHumpCamel": {},
    "Rosenbrock": {"dim": 3},
    "StyblinskiTang": {"dim": 4},
    "Powell": {"dim": 4},
    "Cosine8": {},
}
RUNS_PER_INPUT, NOISES, SEEDS = (3, 5, 10), (0.0, 0.1), 3


def _ours(X: Array, y: Array, new_X: Array, **options: Any) -> tuple[Array, Array, Array]:
    from occamgp import GPRegressor

    gp = GPRegressor(**options).fit(X, y)
    return gp.predict(new_X), *gp.predict_interval(new_X)


def _botorch(X: Array, y: Array, new_X: Array) -> tuple[Array, Array, Array]:
    from botorch import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(torch.tensor(X), torch.tensor(y[:, None]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        found = model.posterior(torch.tensor(new_X), observation_noise=True)
        mean, reach = found.mean[:, 0].numpy(), 1.96 * found.variance[:, 0].sqrt().numpy()
    return mean, mean - reach, mean + reach


MODELS = {"default": _ours, "average=False": partial(_ours, average=False), "BoTorch": _botorch}


def _trial(model: str, name: str, runs: int, noise: float, seed: int) -> list[float]:
    """Coverage, interval score, RMSE and seconds, for a function of unit spread."""
    from botorch import test_functions

    function = getattr(test_functions, name)(**FUNCTIONS[name])
    generator, (low, high) = np.random.default_rng([seed, runs]), function.bounds.double().numpy()
    X = qmc.LatinHypercube(function.dim, seed=generator).random(runs * function.dim)
    new_X = generator.random((500, function.dim))
    f, new_f = (function(torch.tensor(low + (high - low) * x)).numpy() for x in (X, new_X))
    y, new_y = (each / new_f.std() + generator.normal(0, noise, len(each)) for each in (f, new_f))
    start = time.perf_counter()
    mean, lower, upper = MODELS[model](X, y, new_X)
    seconds, outside = time.perf_counter() - start, np.abs(new_y - new_y.clip(lower, upper))
    score = np.mean(upper - lower + outside * 2 / 0.05)  # Gneiting and Raftery (2007)
    return [np.mean(outside == 0), score, np.sqrt(np.mean((mean - new_y) ** 2)), seconds]


def run(model: str, runs: int) -> Result:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    cases = itertools.product(FUNCTIONS, [runs], NOISES, range(SEEDS))
    return {"trials": [_trial(model, *case) for case in cases]}


def report(bench: Bench) -> None:
    def row(runs: int, model: str) -> list[str]:
        trials = bench.measure("designs.run", model=model, runs=runs)["trials"]
        coverage, score, rmse, seconds = np.array(trials).T
        return [
            f"{runs}, {model}",
            f"{coverage.mean():.2f} / {coverage.min():.2f}",
            *(f"{np.exp(np.log(each).mean()):.2f}" for each in (score, rmse)),
            f"{np.median(seconds):.2f}",
        ]

    header = [
        "runs per input, model",
        "coverage, mean / worst",
        "interval score",
        "RMSE",
        "seconds",
    ]
    print_table(header, itertools.starmap(row, itertools.product(RUNS_PER_INPUT, MODELS)))
