"""One run of `nets.train` against a search over weight decay on validation rows."""

import math
import time
from statistics import mean
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Result, print_table
from benchmarks.networks import SEEDS, Task, digits, loader, mlp, table

_TASKS = ("concrete", "energy", "kin8nm", "mnist")
_DECAYS = np.geomspace(1e-6, 3e-2, 10)
_DIGITS, _STEPS, _RATE = 4000, 5000, 0.01  # the last two are the defaults of `nets.train`


def _task(data: str, name: str, seed: int) -> Task:
    return digits(data, _DIGITS, seed) if name == "mnist" else table(data, name)


def _network(task: Task, seed: int) -> Any:
    import torch

    torch.manual_seed(seed)
    widths = (50, 50, 1) if task.y.is_floating_point() else (100, 10)
    return mlp(task.X[0].numel(), *widths, activation="ReLU")


def _loss(outputs: Any, targets: Any) -> Any:
    from torch.nn import functional

    if targets.is_floating_point():
        return functional.mse_loss(outputs[:, 0], targets) / 2
    return functional.cross_entropy(outputs, targets)


def _nll(model: Any, task: Task, noise: float | None) -> float:
    loss = _loss(model(task.new_X), task.new_y).item()
    return loss if noise is None else loss / noise + math.log(2 * math.pi * noise) / 2


def _gaussian_nll(truth: Any, means: Any, stds: Any) -> float:
    return float(np.mean(((truth - means) / stds) ** 2 / 2 + np.log(stds * (2 * np.pi) ** 0.5)))


def _trained(task: Task, rows: Any, decay: float, seed: int) -> Any:
    """By the optimiser and schedule of `nets.train`."""
    import torch

    model, batches = _network(task, seed), loader(task.X[rows], task.y[rows])
    epochs = math.ceil(_STEPS / len(batches))
    optimiser = torch.optim.Adam(model.parameters(), _RATE, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for inputs, targets in batches:
            optimiser.zero_grad()
            _loss(model(inputs), targets).backward()
            optimiser.step()
        schedule.step()
    return model


def search(data: str, name: str, seed: int) -> Result:
    """A fifth of the rows choose the decay and the noise; then all of them train once more."""
    import torch

    task = _task(data, name, seed)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(task.y)))
    held, kept = order[: len(order) // 5], order[len(order) // 5 :]
    torch.optim.Adam([torch.zeros(1)])  # its first use imports for seconds
    start = time.perf_counter()
    models = [_trained(task, kept, decay, seed) for decay in _DECAYS]
    losses = [_loss(model(task.X[held]), task.y[held]).item() for model in models]
    seconds, best = time.perf_counter() - start, int(np.argmin(losses))
    noise = 2 * losses[best] if task.y.is_floating_point() else None
    again = _trained(task, order, _DECAYS[best], seed)
    scores = {"nll": _nll(models[best], task, noise), "refitted": _nll(again, task, noise)}
    return scores | {"seconds": seconds, "decay": _DECAYS[best]}


def ours(data: str, name: str, seed: int) -> Result:
    import torch

    from occamgp import nets

    task = _task(data, name, seed)
    torch.optim.Adam([torch.zeros(1)])
    model, start = _network(task, seed), time.perf_counter()
    fitted = nets.train(model, loader(task.X, task.y))
    seconds = time.perf_counter() - start
    if fitted.noise_variance_ is None:
        logarithms = fitted.predict_proba(task.new_X).log()
        nll = torch.nn.functional.nll_loss(logarithms, task.new_y).item()
    else:
        found = task.new_y, *fitted.predict(task.new_X, return_std=True)
        nll = _gaussian_nll(*(each.numpy() for each in found))
    return {"nll": nll, "network": _nll(model, task, fitted.noise_variance_), "seconds": seconds}


def gp(data: str, name: str) -> Result:
    from occamgp import GPClassifier, GPRegressor

    X, y, new_X, new_y = (part.numpy() for part in _task(data, name, SEEDS[0]))
    X, new_X = X.reshape(len(X), -1), new_X.reshape(len(new_X), -1)
    model = GPClassifier() if name == "mnist" else GPRegressor()
    model.fit(X[:60], y[:60])
    start = time.perf_counter()
    model.fit(X, y)
    seconds = time.perf_counter() - start
    if name == "mnist":
        nll = -np.log(model.predict_proba(new_X)[np.arange(len(new_y)), new_y]).mean()
    else:
        nll = _gaussian_nll(new_y, *model.predict(new_X, return_std=True))
    return {"nll": float(nll), "seconds": seconds}


def _mean_and_range(runs: list[Result], key: str) -> str:
    values = [run[key] for run in runs]
    return f"{mean(values):.2f} ± {(max(values) - min(values)) / 2:.2f}"


def report(bench: Bench) -> None:
    def row(name: str) -> list[str]:
        given = {"data": bench.data, "name": name}
        own, searched = (
            [bench.measure(f"net_training.{how}", **given, seed=seed) for seed in SEEDS]
            for how in ("ours", "search")
        )
        process = bench.measure("net_training.gp", **given)
        times = [runs[0]["seconds"] for runs in (own, searched)]
        return [
            name,
            *(_mean_and_range(own, key) for key in ("nll", "network")),
            *(_mean_and_range(searched, key) for key in ("nll", "refitted")),
            f"{process['nll']:.2f}",
            f"{times[0]:.1f} / {times[1]:.0f} / {process['seconds']:.1f}",
            f"{times[0] / times[1]:.2f}",
        ]

    header = ["test NLL", "`train`, linearised", "`train`, network", "search", "search, refitted"]
    print_table([*header, "GP", "seconds: `train` / search / GP", "share"], map(row, _TASKS))
