"""Laplace evidences beside those of laplace-torch, and as a ranking of architectures."""

import sys
import warnings
from statistics import median

from benchmarks.harness import Bench, Result, fastest, print_table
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
