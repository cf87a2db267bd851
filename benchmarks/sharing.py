"""Two ranks of one thread each against one such process, and what passes between them."""

import json
import os
import subprocess
import sys
import time
from typing import Any

from benchmarks.functions import drawn
from benchmarks.harness import Bench, Result, fastest, print_table, split

_POINTS, _NEIGHBOURS = 512, 127
_FITS = {
    "auto": "protein",
    "sgpr": "elevators",
    "cglb": "elevators",
    "neighbours": "protein",
    "svgp": "protein",
}


def _steps(data: str) -> dict[str, Any]:
    """One step of each kind on protein, and one of a stream of 8 blocks."""
    import torch

    from benchmarks.finite import finite_gp
    from occamgp import kernels
    from occamgp.algebra import bounds, vecchia
    from occamgp.algebra.finite import FiniteGP
    from occamgp.algebra.nystrom import select_points
    from occamgp.algebra.streamed import Streamed
    from occamgp.model.dataset import unmerged
    from occamgp.policy import Policy

    def model_of(X: Any, y: Any) -> FiniteGP:
        kernel = kernels.Matern32(lengthscale=[1.0] * X.shape[1]).double()
        return finite_gp(unmerged(X, y, torch.device("cpu")), kernel, 0.1)

    model, long = model_of(*split(data, "protein")[:2]), model_of(*drawn("smooth", 8, 2**17, 1))
    rows = select_points(model, _POINTS)
    index = vecchia.find_neighbours(model.tiles, model.points, _NEIGHBOURS)
    blocks = [long.data.take(slice(start, start + 2**14)) for start in range(0, 2**17, 2**14)]
    like, inducing = long.of(blocks[0]), long.data.inputs[:_POINTS]
    return {
        "SGPR's bound and gradient": lambda: bounds.sgpr_objective(model, rows),
        "a product with K": lambda: model.multiply(model.targets[:, None]),
        "neighbours' likelihood and gradient": lambda: vecchia.likelihood(model, index),
        "SGPR's, streamed": lambda: Streamed(
            blocks, like, inducing, Policy().leg_blocks
        ).objective(),
    }


def _on_each_rank(data: str) -> None:
    import torch

    from occamgp import GPRegressor
    from occamgp.runtime import ranks, threads

    found: Result = {}
    with threads.team(), ranks.together(torch.device("cpu")):
        together = ranks.current()
        for name, step in _steps(data).items():
            before = together.exchanged if together else 0
            seconds = fastest(step, 2)
            sent = (together.exchanged - before) / 3 if together else 0
            found[name] = {"seconds": seconds, "sent": f"{sent / 1e6:.2g}"}
    for method, table in _FITS.items():
        X, y = split(data, table)[:2]
        gp = GPRegressor(kernel="auto" if method == "auto" else "matern32", method=method)
        gp.fit(X[:300], y[:300], distributed=True)
        start = time.perf_counter()
        gp.fit(X, y, distributed=True)
        seconds, lower = time.perf_counter() - start, f"{gp.evidence_.lower / len(y):.3f}"
        found[f"a whole fit: `{method}` on {table}"] = {"seconds": seconds, "lower": lower}
    if together is None or together.rank == 0:
        print(json.dumps(found))
    ranks.disband()


def launch(data: str, size: int) -> Result:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(size)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [*launcher, "--master-addr", "127.0.0.1", "-m", "benchmarks.sharing", data]
    done = subprocess.run(command, env=one_thread, stdout=subprocess.PIPE, text=True, check=True)
    return {"steps": json.loads(done.stdout.splitlines()[-1])}


def report(bench: Bench) -> None:
    one, two = (bench.measure("sharing.launch", data=bench.data, size=n)["steps"] for n in (1, 2))
    print_table(
        ["", "seconds: one / two", "speed", "MB exchanged", "lower bound per row: one / two"],
        (
            [
                name,
                f"{one[name]['seconds']:.2f} / {run['seconds']:.2f}",
                f"{one[name]['seconds'] / run['seconds']:.2f}x",
                run.get("sent", ""),
                f"{one[name]['lower']} / {run['lower']}" if "lower" in run else "",
            ]
            for name, run in two.items()
        ),
    )


if __name__ == "__main__":
    _on_each_rank(sys.argv[1])
