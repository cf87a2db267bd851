"""Where a whole fit's time goes, and how far that is from the machine's matrix product."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Bench, Result, print_table, split
from benchmarks.loops import entry
from benchmarks.tables import LARGE

_KINDS = (
    "products with K",
    "neighbours' blocks",
    "finding them",
    "preconditioner",
    "inducing points",
)


def heavy_calls(dims: int) -> list[tuple[str, Any, str, Callable[..., float] | None]]:
    """(kind, owner, name, the operations of a call) for each; searches count as no operations."""
    from occamgp.algebra import nystrom, supernodes, whitened
    from occamgp.numerics.sparse import SparseTriangle
    from occamgp.tiles import base, compiled, finders

    def blocks(
        _: Any, x: Any, noise: Any, y: Any, index: Any, wanted: Any = None, *__: Any
    ) -> float:
        size = index.shape[1]
        return len(index) * (size**3 / 3 + size**2 / 2 * (entry(dims) + 3 * dims * bool(wanted)))

    def shared(nodes: list[supernodes.Supernode], kept: int) -> float:
        each = ((len(node.rows), node.members) for node in nodes)
        return sum(n**3 / 3 + n**2 * (entry(dims) / 2 + kept * members) for n, members in each)

    def square(factor: int) -> Callable[..., float]:
        return lambda rows, *_, **__: factor * len(rows.model) * len(rows.projection.inducing) ** 2

    products, conditionals, finding, steering, points = _KINDS
    return [
        (
            products,
            base.Tiles,
            "product",
            lambda _, x, v: len(x) ** 2 / 2 * (entry(dims) + 4 * v.shape[1]),
        ),
        (
            products,
            compiled.CompiledTiles,
            "product_derivatives",
            lambda _, x, *__: len(x) ** 2 / 2 * (entry(dims) + 6 * dims),
        ),
        (conditionals, base.Tiles, "condition", blocks),
        (finding, finders.Finder, "__call__", None),
        (steering, SparseTriangle, "gram_product", None),
        (conditionals, supernodes, "logdet", lambda _, nodes: shared(nodes, 0)),
        (conditionals, supernodes.SupernodalFactor, "__init__", lambda *own: shared(own[2], 1)),
        (steering, supernodes.SupernodalFactor, "precondition", None),
        (points, whitened.Whitened, "statistics", square(2)),
        (points, whitened.Whitened, "slopes", square(4)),
        (points, nystrom.Nystrom, "regress", None),
        (
            points,
            nystrom,
            "greedy_pivots",
            lambda _, diagonal, count, *__: len(diagonal) * count**2,
        ),
    ]


def profile(data: str, table: str) -> Result:
    from occamgp import GPRegressor

    X, y, new_X, _ = split(data, table)
    GPRegressor(kernel="matern32", method="neighbours").fit(X[:210], y[:210]).predict(X[:9])
    seconds, inside, operations = Counter[str](), threading.Lock(), [0.0]

    def timed(kind: str, function: Any, count: Callable[..., float] | None) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            if not inside.acquire(blocking=False):  # it is part of another
                return function(*arguments, **options)
            start = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                seconds[kind] += time.perf_counter() - start
                operations.append(count(*arguments, **options) if count else 0.0)
                inside.release()

        return call

    for kind, owner, name, count in heavy_calls(X.shape[1]):
        setattr(owner, name, timed(kind, getattr(owner, name), count))
    start = time.perf_counter()
    GPRegressor(kernel="matern32").fit(X, y).predict(new_X, return_std=True)
    return {"seconds": time.perf_counter() - start, "kinds": seconds, "operations": sum(operations)}


def report(bench: Bench) -> None:
    peak = bench.measure("loops.peak")["flops"]
    print(f"Matrix product: {peak / 1e9:.0f} Gflop/s\n")

    def line(table: str) -> list[str]:
        run = bench.measure("shares.profile", data=bench.data, table=table)
        shares = [run["kinds"].get(kind, 0.0) / run["seconds"] for kind in _KINDS]
        shares += [1 - sum(shares), run["operations"] / peak / run["seconds"]]
        return [table, *(f"{share:.0%}" for share in shares)]

    print_table(["table", *_KINDS, "the rest", "of peak"], map(line, LARGE[:5]))
