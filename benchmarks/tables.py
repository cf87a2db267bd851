"""Whole fits on real tables."""

from statistics import geometric_mean, median
from typing import Any

from benchmarks.harness import Bench, Result, print_table

SMALL = ("concrete", "airfoil", "energy")
LARGE = ("power", "pol", "elevators", "kin40k", "protein", "bike")
_PEER_SECONDS = 600


def _ours(bench: Bench, table: str, **options: Any) -> Result:
    return bench.measure("contenders.ours", data=bench.data, table=table, **options)


def gpboost(bench: Bench, table: str) -> Result:
    return bench.measure("contenders.gpboost", data=bench.data, table=table, stop=_PEER_SECONDS)


def small(bench: Bench) -> None:
    def row(table: str) -> list[str]:
        # Fits this short are noisy, so each is timed three times, turn about.
        runs = [
            [
                bench.measure(f"contenders.{name}", data=bench.data, table=table, repeat=repeat)
                for name in ("ours", "scikit_learn")
            ]
            for repeat in range(3)
        ]
        ours, peer = runs[0]
        steps = bench.measure("dense_check.optimisers", data=bench.data, table=table)
        seconds = [median(run[side]["seconds"] for run in runs) for side in (0, 1)]
        return [
            table,
            f"{ours['evidence']['lower']:.1f} / {peer['evidence']:.1f}",
            *(f"{ours[score]:.3f} / {peer[score]:.3f}" for score in ("rmse", "nlpd")),
            f"{seconds[0]:.2f} / {seconds[1]:.2f}",
            f"{seconds[1] / seconds[0]:.1f}x",
            f"{steps['ours']} / {steps['lbfgs']}",
        ]

    print_table(
        [
            "ours / scikit-learn",
            "evidence",
            "RMSE",
            "NLPD",
            "seconds",
            "speed",
            "evaluations, ours / L-BFGS-B",
        ],
        map(row, SMALL),
    )


def large(bench: Bench) -> None:
    lines, speeds = [], []
    for table in LARGE[:5]:
        # One busy moment can double a short fit, so it is timed on both sides of the peer's.
        first, peer = _ours(bench, table), gpboost(bench, table)
        runs = [first, *(_ours(bench, table, repeat=repeat) for repeat in (1, 2))]
        ours = first | {"seconds": median(run["seconds"] for run in runs)}
        speeds.append((peer.get("stopped") or peer["seconds"]) / ours["seconds"])
        cells = [
            f"{ours[key]:{form}} / " + (f"{peer[key]:{form}}" if key in peer else "stopped")
            for key, form in (("rmse", ".3f"), ("nlpd", ".2f"), ("seconds", ".1f"))
        ]
        lines.append([f"{table} ({ours['rows']:,})", *cells, f"{speeds[-1]:.0f}"])
    lines.append(["geometric mean", "", "", "", f"{geometric_mean(speeds):.0f}"])
    print_table(["occamgp / GPBoost", "RMSE", "NLPD", "seconds", "times quicker"], lines)


def dense(bench: Bench) -> None:
    def check(function: str, table: str) -> Result:
        arguments = {"data": bench.data, "table": table, "fitted": _ours(bench, table)}
        return bench.measure(f"dense_check.{function}", **arguments)

    def row(table: str) -> list[str]:
        found, truth = _ours(bench, table)["evidence"], check("evidence", table)
        return [
            table,
            *(f"{value:,.1f}" for value in (found["lower"], truth["evidence"], found["upper"])),
            f"{found['estimate']:,.1f} ± {found['stderr']:.2f}",
            f"{(found['estimate'] - truth['evidence']) / found['stderr']:+.1f}",
            " / ".join(f"{ratio:.3f}" for ratio in truth["std_ratio"]),
        ]

    header = ["table", "lower", "dense", "upper", "estimate", "error in stderr"]
    print_table([*header, "std over exact: least / mean / most"], map(row, LARGE))
    best, reached = check("optimum", "power"), check("evidence", "power")["evidence"]
    lost = (max(best["from_fitted"], best["from_usual"]) - reached) / _ours(bench, "power")["rows"]
    print(
        f"power: the dense optimum is {best['from_fitted']:.1f} from the fitted values and "
        f"{best['from_usual']:.1f} from the usual start; the fit is {lost:.4f} nats per row below."
    )
