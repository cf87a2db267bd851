"""`nets.learn_architecture` against an exhaustive search of sharing, and against a wide network."""

import itertools
import time
from statistics import mean
from typing import Any

from benchmarks.harness import Bench, Result, print_table
from benchmarks.networks import SEEDS, digits, loader, mlp, table

_INPUTS, _WIDTH, _ROWS, _EPOCHS, _NOISE = 10, 32, 1200, 200, 0.2
_TASKS = "abc"
# Which teacher's features each task's targets are made of.
_KINDS = {"related": (0, 0, 0), "unrelated": (0, 1, 2), "mixed": (0, 0, 1)}
_PARTITIONS = (0, 0, 0), (0, 0, 2), (0, 1, 0), (0, 1, 1), (0, 1, 2)
_DECAYS = 1e-4, 1e-3, 1e-2


def _tasks(kind: str, seed: int) -> tuple[Any, Any, Any, Any]:
    """Each training row has one task's target; each test row has all three."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    X, found = torch.randn(_ROWS + 4000, _INPUTS, generator=generator), {}
    shapes = (_INPUTS, 5), (5, 4)
    teachers = [
        [1.5 * torch.randn(s, generator=generator) / s[0] ** 0.5 for s in shapes] for _ in _TASKS
    ]
    for task, teacher in zip(_TASKS, _KINDS[kind], strict=True):
        first, second = teachers[teacher]
        f = ((X @ first).tanh() @ second).tanh() @ torch.randn(4, generator=generator)
        found[task] = f / f.std() + _NOISE * torch.randn(len(X), generator=generator)
    own = torch.arange(_ROWS) % len(_TASKS)
    known = {t: y[:_ROWS].where(own == i, torch.nan) for i, (t, y) in enumerate(found.items())}
    return X[:_ROWS], known, X[_ROWS:], {task: y[_ROWS:] for task, y in found.items()}


def _batches(X: Any, y: Any, rows: slice) -> list[Any]:
    starts = range(rows.start, rows.stop, 120)
    return [(X[i : i + 120], {task: each[i : i + 120] for task, each in y.items()}) for i in starts]


def _loss(model: Any, X: Any, y: Any) -> Any:
    errors = [
        (model[task](X)[:, 0] - each.nan_to_num())[each.isfinite()] for task, each in y.items()
    ]
    return sum(each.square().mean() for each in errors) / len(errors)


def _patterned(pattern: Any) -> Any:
    from torch import nn

    layers = [[nn.Linear(size, _WIDTH) for _ in _TASKS] for size in (_INPUTS, _WIDTH)]
    chains = (
        nn.Sequential(layers[0][a], nn.Tanh(), layers[1][b], nn.Tanh(), nn.Linear(_WIDTH, 1))
        for a, b in zip(*pattern, strict=True)
    )
    return nn.ModuleDict(dict(zip(_TASKS, chains, strict=True)))


def _trained(pattern: Any, decay: float, batches: list[Any]) -> Any:
    import torch

    model = _patterned(pattern)
    optimiser = torch.optim.Adam(model.parameters(), 0.01, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, _EPOCHS)
    for _ in range(_EPOCHS):
        for X, y in batches:
            optimiser.zero_grad()
            _loss(model, X, y).backward()
            optimiser.step()
        schedule.step()
    return model


def search(kind: str, seed: int) -> Result:
    """Every tree of sharing at three weight decays. A fifth of the rows choose; then all train."""
    import torch

    X, y, new_X, new_y = _tasks(kind, seed)
    torch.manual_seed(seed)
    start, kept = time.perf_counter(), 4 * _ROWS // 5
    trees = [
        (a, b)
        for a in _PARTITIONS
        for b in _PARTITIONS
        if all(a[i] == a[j] for i, j in enumerate(b))
    ]
    held = X[kept:], {task: each[kept:] for task, each in y.items()}
    tried = itertools.product(trees, _DECAYS)
    best = min(
        tried, key=lambda e: _loss(_trained(*e, _batches(X, y, slice(0, kept))), *held).item()
    )
    model = _trained(*best, _batches(X, y, slice(0, _ROWS)))
    return {"loss": _loss(model, new_X, new_y).item(), "seconds": time.perf_counter() - start}


def ours(kind: str, seed: int) -> Result:
    import torch
    from torch import nn

    from occamgp import nets

    X, y, new_X, new_y = _tasks(kind, seed)
    torch.manual_seed(seed)
    trunk = nn.Sequential(
        nn.Linear(_INPUTS, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh()
    )
    heads, start = {task: nn.Linear(_WIDTH, 1) for task in _TASKS}, time.perf_counter()
    found = nets.learn_architecture(trunk, _batches(X, y, slice(0, _ROWS)), heads=heads)
    return {
        "loss": _loss(found.model, new_X, new_y).item(),
        "seconds": time.perf_counter() - start,
        "shared": " / ".join("".join(each) or "none" for each in found.shared.values()),
        "widths": list(found.widths.values()),
    }


def narrowing(data: str, name: str) -> Result:
    """The test loss of a wide network from `nets.train`, and of the one that is learned from it."""
    import torch
    from torch.nn import functional

    from occamgp import nets

    task = digits(data, 2000, 0, side=14) if name == "digits" else table(data, name)
    torch.manual_seed(0)
    model = mlp(task.X[0].numel(), 128, 128, 10 if name == "digits" else 1, activation="ReLU")
    smaller = nets.learn_architecture(model, batches := loader(task.X, task.y)).model
    nets.train(model, batches)

    def loss(network: Any) -> float:
        if name == "digits":
            return functional.cross_entropy(network(task.new_X), task.new_y).item()
        return functional.mse_loss(network(task.new_X)[:, 0], task.new_y).item()

    sizes = [sum(each.numel() for each in network.parameters()) for network in (smaller, model)]
    return {"weights": sizes, "losses": [loss(smaller), loss(model)]}


def report(bench: Bench) -> None:
    def sharing(kind: str) -> list[str]:
        runs = [
            [bench.measure(f"net_architecture.{how}", kind=kind, seed=s) for s in SEEDS[:2]]
            for how in ("ours", "search")
        ]
        loss, seconds = (
            [mean(run[key] for run in own) for own in runs] for key in ("loss", "seconds")
        )
        found = "; ".join(run["shared"] for run in runs[0])
        return [
            kind,
            found,
            f"{loss[0]:.4f} / {loss[1]:.4f}",
            f"{seconds[0]:.0f} / {seconds[1]:.0f}",
        ]

    def widths(name: str) -> list[str]:
        run = bench.measure("net_architecture.narrowing", data=bench.data, name=name)
        return [
            name,
            "{:,} / {:,}".format(*run["weights"]),
            "{:.4f} / {:.4f}".format(*run["losses"]),
        ]

    print_table(
        ["tasks", "who shares each layer", "test loss, ours / search's", "seconds"],
        map(sharing, _KINDS),
    )
    print_table(
        ["data", "weights, learned / wide", "test loss"],
        map(widths, ("concrete", "kin8nm", "digits")),
    )
