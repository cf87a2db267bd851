"""Deep GPs on tables: accuracy, speed beside GPyTorch, the choice of depth, and global points."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Array, Bench, Result, print_table, scores

# Two layers and 100 inducing points: Salimbeni's Bayesian Benchmarks, and for kin8nm his demo.
PUBLISHED = {
    "kin8nm": 1.291,
    "concrete": -3.175,
    "energy": -0.721,
    "yacht": -0.458,
    "power": -2.790,
    "protein_raw": -2.846,
}
SPLITS, GOAL = (0, 1, 2), 1.29
SMALL, DEPTHS = ("concrete", "energy", "yacht", "wine"), ("step", "plain 1", "plain 3", "kin8nm")
OUR_STEPS, PEER_STEPS = (200, 300, 450, 700, 1000, 1500), (1000, 1500, 2250, 3500)
PEER_SETTINGS = ((512, 0.03), (256, 0.05), (1000, 0.01))  # batch and rate; the last is the paper's


def _rows(data: str, table: str, generator: np.random.Generator) -> Array:
    if table == "step":
        x = generator.uniform(-1, 1, 333)
        return np.column_stack([x, np.sign(x) + 0.05 * generator.standard_normal(len(x))])
    if table.startswith("plain"):  # a draw from a GP with so many inputs
        X = generator.uniform(-1, 1, (555, int(table.split()[1])))
        squares = np.square(X[:, None] - X).mean(axis=2)
        factor = np.linalg.cholesky(np.exp(-squares / 0.32) + 0.01 * np.eye(len(X)))
        return np.column_stack([X, factor @ generator.standard_normal(len(X))])
    return np.loadtxt(Path(data) / "regression" / f"{table}.csv.gz", delimiter=",", skiprows=1)


def ninety_ten(data: str, table: str, seed: int) -> tuple[Array, Array, Array, Array]:
    """X, y, new X and new y, in their own units."""
    generator = np.random.default_rng(seed)
    rows = generator.permutation(_rows(data, table, generator))
    train, test = np.split(rows, [int(0.9 * len(rows))])
    return train[:, :-1], train[:, -1], test[:, :-1], test[:, -1]


def _standardised(data: str, table: str, seed: int) -> tuple[list[Array], float]:
    """With the logarithm of y's deviation, by which densities return to its units."""
    X, y, new_X, new_y = ninety_ten(data, table, seed)
    pairs = (X, X), (y, y), (new_X, X), (new_y, y)
    return [(a - b.mean(axis=0)) / b.std(axis=0) for a, b in pairs], float(np.log(y.std()))


def fitted(data: str, table: str, seed: int, **options: Any) -> Result:
    from occamgp import DeepGPRegressor

    X, y, new_X, new_y = ninety_ten(data, table, seed)
    DeepGPRegressor(steps=2).fit(X[:200], y[:200])  # imports, and loads the compiled code
    start = time.perf_counter()
    gp = DeepGPRegressor(**options).fit(X, y)
    return {
        "seconds": time.perf_counter() - start,
        "steps": gp.model_.course.steps,
        "layers": gp.layers_,
        "bounds": [each.elbo / len(y) for each in gp.depths_.values()],
        "bound": gp.evidence_.elbo / len(y),
        "stderr": gp.evidence_.elbo_stderr / len(y),
        "likelihood": float(gp.log_density(new_X, new_y).mean()),
    }


def shallow(data: str, table: str, seed: int) -> Result:
    from occamgp import GPRegressor

    X, y, new_X, new_y = ninety_ten(data, table, seed)
    GPRegressor().fit(X[:200], y[:200])
    start = time.perf_counter()
    gp = GPRegressor().fit(X, y)
    seconds, (mean, std) = time.perf_counter() - start, gp.predict(new_X, return_std=True)
    return {"seconds": seconds, "likelihood": -scores(mean, std**2, new_y)["nlpd"]}


def network(data: str, table: str, seed: int, inducing_points: int | None) -> Result:
    import torch

    from occamgp.deep import BayesianLinear, Stack

    (X, y, new_X, new_y), shift = _standardised(data, table, seed)
    sizes = (X.shape[1], 50), (50, 50), (50, 1)
    first, second, last = (BayesianLinear(*s, inducing_points=inducing_points) for s in sizes)
    stack = Stack(first, torch.nn.ReLU(), second, torch.nn.ReLU(), last).fit(X, y, steps=3000)
    return {
        "bound": stack.evidence_.elbo / len(y) - shift,
        "stderr": stack.evidence_.elbo_stderr / len(y),
        "likelihood": float(stack.predict(new_X).log_prob(torch.tensor(new_y)).mean()) - shift,
    }


def peer(data: str, seed: int, steps: int, batch: int, rate: float) -> Result:
    """It ends as soon as it reaches the goal on the test rows."""
    from benchmarks.gpytorch_deep import trained

    parts, shift = _standardised(data, "kin8nm", seed)
    list(trained(*parts, batch=batch, rate=rate, steps=2))
    for taken, seconds, found in trained(*parts, batch=batch, rate=rate, steps=steps):
        result = {"steps": taken, "seconds": seconds, "likelihood": found - shift}
        if result["likelihood"] >= GOAL:
            break
    return result


def _spread(results: list[Result]) -> str:
    values = [each["likelihood"] for each in results]
    return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.3f}"


def report(bench: Bench) -> None:
    def row(table: str) -> list[object]:
        one, two, plain = (
            [bench.measure(name, data=bench.data, table=table, seed=s, **own) for s in SPLITS]
            for name, own in (
                ("deep.fitted", {"layers": 1}),
                ("deep.fitted", {}),
                ("deep.shallow", {}),
            )
        )
        seconds = (f"{np.median([r['seconds'] for r in each]):.0f}" for each in (two, plain))
        return [table, _spread(one), _spread(two), PUBLISHED[table], _spread(plain), *seconds]

    header = [
        "table",
        "1 layer",
        "2 layers",
        "published",
        "`GPRegressor`",
        "seconds",
        "its seconds",
    ]
    print_table(header, map(row, PUBLISHED))


def report_peer(bench: Bench) -> None:
    def first_to_reach(name: str, ladder: tuple[int, ...], **given: Any) -> list[object]:
        for steps in ladder:
            found = bench.measure(name, data=bench.data, seed=0, steps=steps, **given)
            if found["likelihood"] >= GOAL:
                break
        return [f"{found['steps']:,}", f"{found['likelihood']:.3f}", f"{found['seconds']:.1f}"]

    rows = [["occamgp", *first_to_reach("deep.fitted", OUR_STEPS, table="kin8nm")]]
    rows.append(["occamgp, no settings", *first_to_reach("deep.fitted", ("auto",), table="kin8nm")])
    for batch, rate in PEER_SETTINGS:
        found = first_to_reach("deep.peer", PEER_STEPS, batch=batch, rate=rate)
        rows.append([f"GPyTorch, batch {batch}, rate {rate}", *found])
    print_table(["", "steps", "test log likelihood", "seconds"], rows)


def report_depth(bench: Bench) -> None:
    def row(table: str) -> list[object]:
        found = [
            bench.measure("deep.fitted", data=bench.data, table=table, seed=seed, layers="auto")
            for seed in (SPLITS[:1] if table in PUBLISHED else SPLITS)
        ]
        bounds = ", ".join(f"{each:.3f}" for each in found[0]["bounds"])
        return [table, ", ".join(str(each["layers"]) for each in found), bounds]

    print_table(["data", "layers chosen", "first split's bounds by depth"], map(row, DEPTHS))


def report_global(bench: Bench) -> None:
    def row(table: str) -> list[object]:
        given = {"data": bench.data, "table": table, "seed": 0}
        found = [
            *(
                bench.measure("deep.fitted", **given, steps=2000, global_inducing=g)
                for g in (False, True)
            ),
            *(bench.measure("deep.network", **given, inducing_points=m) for m in (None, 100)),
        ]
        return [
            table,
            *(f"{r['bound']:.3f} ± {r['stderr']:.3f} ({r['likelihood']:.2f})" for r in found),
        ]

    header = ["table", "deep GP, own points", "global", "network, factorised", "global"]
    print_table(header, map(row, SMALL))
