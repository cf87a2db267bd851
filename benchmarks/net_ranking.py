"""Whether left-out rows rank a zoo of networks, and calibrate them, as test rows would."""

import time
import warnings
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.stats import spearmanr

from benchmarks.harness import Bench, Result, print_table
from benchmarks.networks import loader

_ROWS, _VALIDATING = 1000, 500
_SETS = {"Fashion-MNIST": "fashion", "MNIST": "mnist", "CIFAR-10": "cifar10_subset"}
_WAYS = {"`nets.train`": "train", "plain Adam": "plain"}


def _posterior(model: Any, batches: Any, way: str) -> Any:
    import torch

    from occamgp import nets

    if way == "train":
        return nets.train(model, batches, epochs=60)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for inputs, targets in (batch for _ in range(40) for batch in batches):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimiser.step()
    return nets.Laplace(model, batches)


def _scores(model: Any, task: Any, way: str) -> Result:
    import torch
    from torch.nn.functional import cross_entropy, nll_loss

    start = time.perf_counter()
    fitted = _posterior(model, loader(task.X[:_ROWS], task.y[:_ROWS], 100), way)
    calibrated = fitted.predict_proba(task.new_X).clamp(min=1e-30).log()
    seconds = time.perf_counter() - start
    with torch.no_grad():
        logits, held = model.eval()(task.new_X), model(task.X[_ROWS:])

    def validated(logarithm: float) -> float:
        return float(cross_entropy(held / np.exp(logarithm), task.y[_ROWS:]))

    temperature = np.exp(minimize_scalar(validated, bounds=(-2, 3)).x)
    return {
        "own": float(cross_entropy(logits, task.new_y)),
        "ours": float(nll_loss(calibrated, task.new_y)),
        "validated": float(cross_entropy(logits / temperature, task.new_y)),
        "left out": float(fitted.leave_one_out().log_density.mean()),
        "evidence": fitted.evidence_.estimate,
        "seconds": seconds,
    }


def zoo(data: str, name: str, way: str) -> Result:
    import torch

    from benchmarks.zoo import ZOO, images

    warnings.simplefilter("ignore")
    task, found = images(data, name, _ROWS + _VALIDATING), {}
    for network, make in ZOO.items():
        torch.manual_seed(0)
        found[network] = _scores(make(task.X.shape[1]), task, way)
    return {"networks": found}


def report(bench: Bench) -> None:
    ranks, losses = [], []
    for (title, name), (how, way) in ((s, w) for s in _SETS.items() for w in _WAYS.items()):
        found = bench.measure("net_ranking.zoo", data=bench.data, name=name, way=way)["networks"]
        of = {key: np.array([each[key] for each in found.values()]) for key in found["linear"]}
        correlations = (spearmanr(of[key], -of["own"])[0] for key in ("left out", "evidence"))
        first, best = (
            list(found)[int(each)] for each in (of["left out"].argmax(), of["own"].argmin())
        )
        ranks.append([title, how, *(f"{each:.2f}" for each in correlations), first, best])
        means = (f"{of[key].mean():.3f}" for key in ("own", "ours", "validated"))
        losses.append([title, how, *means, f"{(of['ours'] - of['own']).max():+.3f}"])
    print_table(["images", "training", "left out", "evidence", "first", "best on test"], ranks)
    print_table(
        ["images", "training", "own softmax", "`predict_proba`", "validated", "worst"], losses
    )
