"""Laplace evidences beside those of laplace-torch, and as a ranking of architectures."""

import sys
import warnings
from statistics import median

import numpy as np

from benchmarks.harness import Bench, Result, fastest, print_table, with_interval
from benchmarks.networks import SEEDS, cnn, digits, loader, mlp

# The peer gives a bias a Kronecker block of its own, so those networks have none.
_CASES = {
    "MLP, kron": (4000, 28, lambda: mlp(784, 200, 100, 10, bias=False)),
    "MLP, diag": (4000, 28, lambda: mlp(784, 200, 100, 10)),
    "MLP, full": (1000, 14, lambda: mlp(196, 15, 10)),
    "CNN, kron": (4000, 28, lambda: cnn(28, (16, 32), 64, bias=False)),
    "CNN, diag": (4000, 28, lambda: cnn(28, (16, 32), 64)),
    "CNN, full": (1000, 14, lambda: cnn(14, (8, 16))),
}
_BACKENDS = {"kron": ("AsdlGGN", "CurvlinopsGGN"), "diag": ("AsdlGGN",), "full": ("AsdlGGN",)}
_PRECISION = 2.0


def evidence(data: str, case: str, seed: int, backend: str) -> Result:
    """Of a network that has had one epoch of training, by occamgp or by a backend of the peer."""
    import torch

    (rows, side, make), curvature, found = _CASES[case], case.split()[1], []
    task = digits(data, rows, seed, side=side)
    torch.manual_seed(seed)
    model, batches = make(), loader(task.X, task.y, shuffle=False)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for inputs, targets in batches:
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimiser.step()
        optimiser.zero_grad()

    def ours() -> None:
        from occamgp import nets

        given = {"curvature": curvature, "prior_precision": _PRECISION}
        found.append(nets.laplace_evidence(model, batches, **given).estimate)

    def peer() -> None:
        sys.modules["torchvision"] = None  # it needs none here, and a CPU torch may not load it
        import laplace

        warnings.simplefilter("ignore")
        given = {"prior_precision": _PRECISION, "backend": getattr(laplace.curvature, backend)}
        fitted = laplace.Laplace(model, "classification", "all", curvature, **given)
        fitted.fit(batches)
        found.append(float(fitted.log_marginal_likelihood()))

    seconds = fastest(ours if backend == "ours" else peer, repeats=2)
    weights = sum(each.numel() for each in model.parameters())
    return {"seconds": seconds, "evidence": found[-1], "weights": weights}


def report(bench: Bench) -> None:
    def row(case: str) -> list[str]:
        names = ("ours", *_BACKENDS[case.split()[1]])
        given = {"data": bench.data, "case": case}
        runs = [
            [bench.measure("net_evidence.evidence", **given, seed=seed, backend=n) for n in names]
            for seed in SEEDS
        ]
        apart = max(abs(peer["evidence"] / run[0]["evidence"] - 1) for run in runs for peer in run)
        ours = [run[0]["seconds"] for run in runs]
        peers = [min(peer["seconds"] for peer in run[1:]) for run in runs]
        return [
            case,
            f"{runs[0][0]['weights']:,}",
            f"{apart:.0e}",
            f"{median(ours):.2f} / {median(peers):.2f}",
            ", ".join(f"{theirs / own:.1f}x" for own, theirs in zip(ours, peers, strict=True)),
        ]

    header = ["network, curvature", "weights", "relative difference", "seconds, ours / peer's"]
    print_table([*header, "speed"], map(row, _CASES))


_SIDE, _ROWS, _EPOCHS = 14, 2000, 100
ARCHITECTURES = {
    "linear": lambda: mlp(196, 10),
    **{
        f"{activation} {'-'.join(map(str, widths))}": lambda w=widths, a=activation: mlp(
            196, *w, 10, activation=a
        )
        for activation in ("ReLU", "Tanh")
        for widths in ((4,), (16,), (64,), (256,), (16, 16), (64, 64))
    },
    **{
        f"conv {'-'.join(map(str, channels))}" + "".join(f", dense {n}" for n in hidden): (
            lambda c=channels, h=hidden: cnn(_SIDE, c, *h)
        )
        for channels, hidden in (
            ((2,), ()),
            ((4,), ()),
            ((16,), ()),
            ((8,), (32,)),
            ((2, 4), ()),
            ((4, 8), ()),
            ((8, 16), ()),
            ((16, 32), ()),
            ((8, 16), (32,)),
            ((4, 8, 16), ()),
            ((8, 16, 32), ()),
        )
    },
}


def architecture(data: str, name: str, seed: int) -> Result:
    import torch

    from occamgp import nets

    task = digits(data, _ROWS, seed, side=_SIDE)
    torch.manual_seed(seed)
    model = ARCHITECTURES[name]()
    fitted = nets.train(model, loader(task.X, task.y), epochs=_EPOCHS)
    with torch.no_grad():
        own = torch.nn.functional.cross_entropy(model(task.new_X), task.new_y)
    linearised = torch.nn.functional.nll_loss(fitted.predict_proba(task.new_X).log(), task.new_y)
    return {
        "evidence": fitted.evidence_.estimate,
        "network": -float(own),
        "linearised": -float(linearised),
        "weights": sum(each.numel() for each in model.parameters()),
    }


def _correlation(runs: list[Result], score: str, by: str) -> str:
    return with_interval(*(np.array([run[key] for run in runs]) for key in (by, score)))


def _draw(runs: list[list[Result]], path: object) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for family in ("linear", "Tanh", "ReLU", "conv"):
        chosen = [
            run
            for seed in runs
            for name, run in zip(ARCHITECTURES, seed, strict=True)
            if name.startswith(family)
        ]
        points = ([run[key] for run in chosen] for key in ("evidence", "linearised"))
        axes.scatter(*points, s=16, label=family)
    axes.set(xlabel="Laplace evidence (nats)", ylabel="test log likelihood per image")
    axes.legend()
    figure.savefig(path, dpi=110)


def report_architectures(bench: Bench) -> None:
    runs = [
        [
            bench.measure("net_evidence.architecture", data=bench.data, name=name, seed=seed)
            for name in ARCHITECTURES
        ]
        for seed in SEEDS
    ]
    pairs = ("linearised", "evidence"), ("network", "evidence"), ("linearised", "weights")
    lines = []
    for seed, each in zip(SEEDS, runs, strict=True):
        named = dict(zip(ARCHITECTURES, each, strict=True))
        best = [max(named, key=lambda n, k=key: named[n][k]) for key in ("evidence", "linearised")]
        lines.append([seed, *(_correlation(each, *pair) for pair in pairs), *best])
    header = ["seed", "evidence and linearised", "evidence and network", "weights and linearised"]
    print_table([*header, "best evidence", "best on test"], lines)
    _draw(runs, bench.figures / "architectures.png")
