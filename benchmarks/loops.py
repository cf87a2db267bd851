"""The hot loops, beside their peers and beside the machine's matrix product."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.harness import Array, Bench, Result, fastest, print_table, split

_ROWS, _INDUCING = 16_000, 1024


def _generated(dims: int) -> tuple[Array, Array]:
    table = np.random.default_rng(0).normal(size=(_ROWS, dims + 1))
    return np.ascontiguousarray(table[:, :-1]), table[:, -1:].copy()


def _model(X: Array, y: Array) -> Any:
    """At the peers' starting values, with the rows in their given order."""
    import torch

    from occamgp import kernels
    from occamgp.algebra.finite import FiniteGP
    from occamgp.likelihoods.gaussian import Gaussian
    from occamgp.model.dataset import Groups
    from occamgp.model.gp import GP
    from occamgp.model.means import ZeroMean

    inputs, targets = torch.from_numpy(X), torch.from_numpy(y).reshape(-1)
    unmerged = Groups(np.arange(len(y), dtype=float)[:, None], 0, inputs.device).merge(y.ravel())
    data = replace(unmerged, inputs=inputs, targets=targets, centre=inputs.mean(0))
    lengthscale = np.full(X.shape[1], np.sqrt(X.shape[1]))
    kernel = kernels.Matern32(lengthscale=lengthscale, variance=np.log(2))
    return FiniteGP(GP(ZeroMean(), kernel, Gaussian(0.135)), data)


def entry(dims: int) -> int:
    return 3 * dims + 37  # the distance; then 1 for its root, 34 for exp and 2 for the profile


def peak() -> Result:
    matrix = np.random.default_rng(0).normal(size=(3000, 3000))
    return {"flops": 2 * 3000**3 / fastest(lambda: matrix @ matrix.T.copy(), 8)}


def our_product(dims: int) -> Result:
    from occamgp.runtime import threads

    model = _model(*_generated(dims))
    with threads.team():

        def product() -> Any:
            return model.tiles.product(model.points, model.targets[:, None])

        return {"seconds": fastest(product), "values": product()[:100, 0].tolist()}


def keops_product(dims: int) -> Result:
    from pykeops.numpy import LazyTensor

    X, v = _generated(dims)
    X = X * np.sqrt(3 / dims)
    distance = LazyTensor(X[:, None, :]).sqdist(LazyTensor(X[None, :, :])).sqrt()
    K = (1 + distance) * (-distance).exp()
    return {"seconds": fastest(lambda: K @ v, 3), "values": (np.log(2) * (K @ v)[:100, 0]).tolist()}


def our_conditionals(dims: int, count: int) -> Result:
    from occamgp.algebra.vecchia import find_neighbours, likelihood
    from occamgp.runtime import threads

    model = _model(*_generated(dims))
    with threads.team():
        index = find_neighbours(model.tiles, model.points, count)
        return {"seconds": fastest(lambda: likelihood(model, index, gradient=False))}


def our_sgpr(data: str, per_point: bool) -> Result:
    import torch

    from occamgp.algebra.bounds import sgpr_objective
    from occamgp.runtime import threads

    model = _model(*split(data, "pol")[:2])
    with threads.team():

        def evaluate() -> float:
            return sgpr_objective(model, torch.arange(_INDUCING), per_point=per_point).value

        return {"seconds": fastest(evaluate), "value": evaluate(), "rows": len(model)}


def gpytorch_sgpr(data: str) -> Result:
    import torch

    from benchmarks.gpytorch_models import build

    X, y = map(torch.from_numpy, split(data, "pol")[:2])
    model, objective = build("sgpr", X, y)
    model.kernel.inducing_points.requires_grad_(False)  # ours takes no gradient for them either

    def evaluate() -> float:
        value = objective(model(X), y)
        value.backward()
        return float(value.detach()) * len(y)

    return {"seconds": fastest(evaluate, 3), "value": evaluate()}


def report(bench: Bench) -> None:
    best = bench.measure("loops.peak")["flops"]
    print(f"Matrix product: {best / 1e9:.0f} Gflop/s\n")

    def row(
        name: str, ours: Result, flops: float, peer: Result | None, agreement: str
    ) -> list[str]:
        beside = ["", ""]
        if peer is not None:
            beside = [f"{peer['seconds']:.2f}", f"{peer['seconds'] / ours['seconds']:.1f}x"]
        share = f"{flops / ours['seconds'] / best:.0%}"
        return [name, f"{ours['seconds']:.3f}", share, *beside, agreement]

    table = []
    for dims in (3, 8, 26):
        ours, peer = (bench.measure(f"loops.{who}_product", dims=dims) for who in ("our", "keops"))
        error = np.abs(np.subtract(ours["values"], peer["values"])).max()
        flops = _ROWS**2 / 2 * (entry(dims) + 4)
        table.append(row(f"K v, {dims} inputs (KeOps)", ours, flops, peer, f"{error:.0e}"))
    peer = bench.measure("loops.gpytorch_sgpr", data=bench.data)
    for per_point, name, passes in ((False, "Titsias 2009", 5), (True, "per point", 6)):
        ours = bench.measure("loops.our_sgpr", data=bench.data, per_point=per_point)
        error = "" if per_point else f"{abs(ours['value'] / peer['value'] - 1):.0e} (relative)"
        flops = passes * ours["rows"] * _INDUCING**2
        table.append(row(f"SGPR, {name} (GPyTorch)", ours, flops, peer, error))
    for count in (31, 127):
        ours = bench.measure("loops.our_conditionals", dims=8, count=count)
        flops = _ROWS * ((count + 1) ** 3 / 3 + (count + 1) ** 2 / 2 * entry(8))
        table.append(row(f"{count}-neighbour blocks, 8 inputs", ours, flops, None, ""))
    print_table(
        ["loop (peer)", "seconds", "of peak", "peer's seconds", "speed", "difference"], table
    )
