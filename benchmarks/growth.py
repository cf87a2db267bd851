"""The inducing points that SGPR needs as the rows grow."""

import bisect

import numpy as np

from benchmarks.harness import Bench, Result

SIZES = [500 * 2**power for power in range(8)]
_MOST = 1024


def needed(dims: int) -> Result:
    """The fewest greedy points at which the proven bounds are one nat apart."""
    from benchmarks.finite import finite_gp, merged
    from occamgp import kernels
    from occamgp.algebra.nystrom import Nystrom, select_points
    from occamgp.runtime import threads

    def fewest(size: int) -> int:
        generator = np.random.default_rng(size)
        X = generator.normal(size=(size, dims))
        y = np.sin(X.sum(axis=1) / np.sqrt(dims)) + 0.3 * generator.normal(size=size)
        kernel = kernels.SquaredExponential(lengthscale=np.sqrt(dims))
        model = finite_gp(merged(X, y), kernel, 0.09)
        points = select_points(model, _MOST, typical=0.0)

        def close(count: int) -> bool:
            low_rank = Nystrom(model, points[:count])
            above = low_rank.quadratic(model.targets) + low_rank.logdet_above()
            return (above - low_rank.quadratic_below() - low_rank.logdet_below()) / 2 <= 1

        count = bisect.bisect_left(range(len(points) + 1), True, lo=1, key=close)
        if count > len(points):
            raise RuntimeError(f"{len(points)} points do not close the bounds for {size} rows")
        return count

    with threads.team():
        return {"counts": [fewest(size) for size in SIZES]}


def report(bench: Bench) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axis = figure.subplots()
    for dims in (3, 2, 1):
        counts = bench.measure("growth.needed", dims=dims)["counts"]
        (line,) = axis.loglog(SIZES, counts, "o-", label=f"{dims} input{'s' * (dims > 1)}")
        rate = np.log(SIZES) ** dims
        axis.loglog(SIZES, counts[-1] * rate / rate[-1], ":", color=line.get_color())
        print(f"{dims} inputs: {counts}")
    axis.plot([], [], "k:", label="slope of (log N)$^D$")
    axis.set(xlabel="rows, N", ylabel="inducing points, M")
    axis.set_title("M for proven bounds one nat apart (squared exponential)")
    axis.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(bench.figures / "inducing-growth.png", dpi=110)
