"""A weight-sharing layer, on tasks that are convolutions with random filters."""

import time
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Result, print_table
from benchmarks.networks import SEEDS

_LENGTH, _WIDTH, _TASKS, _ROWS = 70, 3, 400, 20


def _draw(weights: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.9), layout="constrained")
    for axes, (title, weight) in zip(figure.subplots(1, 3), weights.items(), strict=True):
        limit = float(weight.abs().max())
        axes.imshow(weight, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axes.set(title=title, xlabel="input", ylabel="output")
    figure.savefig(path, dpi=110)


def learn(seed: int, figures: str) -> Result:
    import torch

    from occamgp import nets

    torch.manual_seed(seed)
    outputs = _LENGTH - _WIDTH + 1
    bands = torch.stack([torch.eye(_LENGTH)[shift : shift + outputs] for shift in range(_WIDTH)])

    def task(rows: int) -> tuple[Any, Any, Any]:
        weight = torch.tensordot(torch.randn(_WIDTH), bands, 1)
        inputs = torch.randn(rows, _LENGTH)
        return inputs, inputs @ weight.T, weight

    layer, tasks = nets.SharedLinear(_LENGTH, outputs, _WIDTH), [task(_ROWS) for _ in range(_TASKS)]
    before, start = layer.weight.detach(), time.perf_counter()
    nets.learn_sharing(layer, [each[:2] for each in tasks])
    seconds = time.perf_counter() - start
    basis = torch.linalg.qr(layer.patterns.flatten(1).T).Q
    cosine = torch.linalg.svdvals(bands.flatten(1) @ basis / outputs**0.5).min()

    inputs, targets, true = task(1)
    nets.train(layer, [(inputs, targets)], epochs=300, learning_rate=0.1)
    weights = {"before": before, "fitted to one new row": layer.weight.detach(), "true": true}
    if seed == SEEDS[0]:
        _draw(weights, Path(figures) / "weight-sharing.png")
    errors = [w - true for w in (layer.weight.detach(), targets.T @ torch.linalg.pinv(inputs.T))]
    shared, dense = (float(each.norm() / true.norm()) for each in errors)
    return {"cosine": float(cosine), "shared": shared, "dense": dense, "seconds": seconds}


def report(bench: Bench) -> None:
    runs = [bench.measure("net_sharing.learn", seed=s, figures=str(bench.figures)) for s in SEEDS]
    formats = {"cosine": ".4f", "shared": ".1%", "dense": ".1%", "seconds": ".0f"}
    print_table(
        ["seed", "least cosine", "error, shared", "error, dense", "seconds"],
        (
            [s, *(format(r[k], f) for k, f in formats.items())]
            for s, r in zip(SEEDS, runs, strict=True)
        ),
    )
