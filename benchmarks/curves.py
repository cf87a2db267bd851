"""Test error and NLPD against wall time."""

from benchmarks.harness import Bench, Result

TABLES = ("pol", "elevators")
_TIME_LIMITS = (1, 4, 16, 64)
_CHECKPOINTS = [12, 50, 200]


def _ours(bench: Bench, table: str, method: str) -> list[Result]:
    points = []
    for limit in _TIME_LIMITS:
        options = {"method": method, "time_limit": limit}
        points.append(bench.measure("contenders.ours", data=bench.data, table=table, **options))
        if points[-1]["stop_reason"] != "time_limit":
            break
    return points


def _curves(bench: Bench, table: str) -> dict[str, list[Result]]:
    curves = {}
    for method in ("auto", "neighbours", "cglb", "sgpr", "exact"):
        curves[f"occamgp {method}"] = _ours(bench, table, method)
    for method in ("sgpr", "svgp", "cg"):
        options = {"table": table, "method": method, "checkpoints": _CHECKPOINTS}
        found = bench.measure("gpytorch_models.curve", data=bench.data, **options)
        curves[f"GPyTorch {method.upper()}"] = found["points"]
    # A run of its own, as that for the table of speeds may have been stopped early.
    peer = bench.measure("contenders.gpboost", data=bench.data, table=table, repeat=1)
    curves["GPBoost Vecchia"] = [peer]
    curves["boosted trees"] = [bench.measure("contenders.trees", data=bench.data, table=table)]
    return curves


def report(bench: Bench) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7.5), layout="constrained")
    for table, axes in zip(TABLES, figure.subplots(len(TABLES), 2), strict=True):
        for number, (name, points) in enumerate(_curves(bench, table).items()):
            last = {key: points[-1].get(key) for key in ("seconds", "rmse", "nlpd", "stop_reason")}
            print(table, name, last, flush=True)
            style = "o-" if name.startswith("occamgp") else "s--" if len(points) > 1 else "D"
            for axis, score in zip(axes, ("rmse", "nlpd"), strict=True):
                shown = [point for point in points if score in point]
                times, values = ([point[key] for point in shown] for key in ("seconds", score))
                look = {"color": f"C{number}", "label": name, "zorder": 20 - number}
                axis.semilogx(times, values, style, markersize=5, **look)
                axis.set(title=table, xlabel="seconds to fit and predict", ylabel=score.upper())
                axis.grid(alpha=0.3, visible=True)
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(bench.figures / "time-curves.png", dpi=110)
