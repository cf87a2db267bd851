"""Is a network's posterior better when it is cold, and under which prior?"""

import time
import warnings
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Result, print_table
from benchmarks.networks import digits, loader, mlp


def _cnn() -> Any:
    from torch import nn

    first, second = nn.Conv2d(1, 8, 4, stride=2), nn.Conv2d(8, 16, 3)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), *mlp(256, 10))


_TAILS = ("gaussian", "laplace", "student_t")
NETWORKS = {
    "mlp": (lambda: mlp(196, 50, 50, 10, activation="ReLU"), _TAILS),
    "cnn": (_cnn, (*_TAILS, "correlated")),
}
TEMPERATURES, IMAGES = (0.01, 0.1, 0.3, 1.0), 2048


def swept(data: str, name: str, figures: str) -> Result:
    import torch

    from occamgp import nets

    (X, y, new_X, new_y), (make, priors) = digits(data, IMAGES, 0, side=14), NETWORKS[name]
    X, new_X = ((each - X.mean()) / X.std() for each in (X, new_X))
    torch.manual_seed(0)
    model, batches, start = make(), loader(X, y), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):  # the table has them
        sweep = nets.sweep_temperatures(
            model, batches, [(new_X, new_y)], temperatures=TEMPERATURES, priors=priors
        )
    seconds = time.perf_counter() - start
    sweep.figure.savefig(Path(figures) / f"temperatures_{name}.png", dpi=90)
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for inputs, labels in (batch for _ in range(100) for batch in batches):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
    error = float((model(new_X).argmax(dim=1) != new_y).float().mean())
    weights = nets.diagnose_weights(model).to_dicts()
    return {"rows": sweep.table.to_dicts(), "seconds": seconds, "weights": weights, "error": error}


def report(bench: Bench) -> None:
    def cell(run: Result) -> str:
        scores = f"{run['nll']:.3f} / {run['error']:.1%} / {run['calibration']:.1%}"
        return scores + " (off)" * bool(run["warnings"])

    rows, notes = [], []
    for name, (_, priors) in NETWORKS.items():
        found = bench.measure(
            "temperatures.swept", data=bench.data, name=name, figures=str(bench.figures)
        )
        for prior in priors:
            rows.append(
                [f"{name}, {prior}", *(cell(r) for r in found["rows"] if r["prior"] == prior)]
            )
        kinds = ", ".join(f"{each['parameter']} {each['resembles']}" for each in found["weights"])
        notes.append(
            f"{name}: {found['seconds']:.0f} s. SGD's error is {found['error']:.1%}; {kinds}."
        )
    print_table(["NLL / error / calibration", *(f"T = {each:g}" for each in TEMPERATURES)], rows)
    print(*notes, sep="\n")
