"""The methods of `nets.learn_invariances` on turned digits."""

import math
import time
from statistics import mean

from benchmarks.harness import Bench, Result, print_table
from benchmarks.networks import SEEDS, cnn, digits, loader, mlp

_ROWS, _SIDE = 2000, 14
_METHODS = {
    "plain": None,
    "laplace": {"method": "laplace"},
    "last_layer": {"method": "last_layer"},
    "last_layer, one-hot": {"method": "last_layer", "likelihood": "one_hot"},
    "augerino": {"method": "augerino"},
    "augerino, reward 0.3": {"method": "augerino", "reward": 0.3},
    "implicit": {"method": "implicit"},
}


def learn(
    data: str, name: str, degrees: int, seed: int, device: str, network: str = "mlp"
) -> Result:
    import torch

    from occamgp import nets

    task, given = digits(data, _ROWS, seed, degrees=degrees, side=_SIDE), _METHODS[name]
    torch.manual_seed(seed)
    model, kept = mlp(_SIDE**2, 200, 10, activation="ReLU").to(device), _ROWS
    if network == "cnn":  # on half the rows, and briefly
        model, kept = cnn(_SIDE, (8,), 32).to(device), _ROWS // 2
        given = given and given | {"copies": 8, "epochs": 60}
    if name == "implicit":
        kept = _ROWS * 4 // 5
        given = given | {"validation": loader(task.X[kept:], task.y[kept:])}
    torch.optim.Adam([torch.zeros(1)])  # its first use imports for seconds
    batches, start = loader(task.X[:kept], task.y[:kept]), time.perf_counter()
    if given is None:
        nets.train(model, batches)
    else:
        model = nets.learn_invariances(model, batches, **given)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        found = torch.cat([model(part.to(device)).argmax(1) for part in task.new_X.split(500)])
    return {
        "ranges": getattr(model, "invariances_", None),
        "error": float((found.cpu() != task.new_y).float().mean()),
        "seconds": seconds,
    }


def report(bench: Bench) -> None:
    def row(name: str) -> list[str]:
        cells, given = [], {"data": bench.data, "name": name, "device": bench.device}
        for degrees in (0, 90, 180):
            runs = [
                bench.measure("net_invariances.learn", **given, degrees=degrees, seed=seed)
                for seed in SEEDS
            ]
            angles = [math.degrees(run["ranges"]["rotation"]) for run in runs if run["ranges"]]
            cells.append(", ".join(f"{angle:.0f}" for angle in angles) or "-")
            cells.append(f"{mean(run['error'] for run in runs):.1%}")
        timed = bench.measure("net_invariances.learn", **given, degrees=90, seed=SEEDS[0])
        return [name, *cells, f"{timed['seconds']:.0f}", "yes" if name == "implicit" else "no"]

    columns = [each for true in (0, 90, 180) for each in (f"{true}: found", "error")]
    print_table(["method", *columns, "seconds", "validation"], map(row, _METHODS))

    def with_cnn(name: str, degrees: int) -> list[object]:
        given = {"data": bench.data, "name": name, "device": bench.device, "degrees": degrees}
        run = bench.measure("net_invariances.learn", **given, seed=SEEDS[0], network="cnn")
        ranges = [run["ranges"][key] for key in ("rotation", "shear")] if run["ranges"] else []
        found = " / ".join(f"{math.degrees(each):.0f}" for each in ranges) or "-"
        return [found, f"{run['error']:.1%}"]

    lines = ([name, *with_cnn(name, 0), *with_cnn(name, 90)] for name in list(_METHODS)[:3])
    print_table(["CNN", "0: rotation / shear", "error", "90: rotation / shear", "error"], lines)
