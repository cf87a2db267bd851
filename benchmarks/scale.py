"""Time and memory against the number of rows, in memory and streamed from a file."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.functions import NEW_ROWS, drawn
from benchmarks.harness import Bench, Result, print_table

_SIZES = 30_000, 100_000, 1_000_000
_FUNCTIONS = "rough 4", "smooth 8", "rough 2", "smooth 4"
_PEER_ROWS, _PEER_SECONDS = (30_000, 100_000), 1200
_FILE_ROWS, _PART, _LIMIT = 20_000_000, 250_000, "1.2GB"


def _ours(bench: Bench, table: str) -> Result:
    return bench.measure("contenders.defaults", data=bench.data, table=table)


def _line(name: str, run: Result) -> list[str]:
    rows, found = run["rows"], run["evidence"]
    ends = found["lower"], found["estimate"]
    return [
        f"{name} ({rows:,})",
        f"{run['kernel']}, {found['method']}",
        f"{run['rmse']:.4f}",
        f"{run['coverage']:.1%}",
        " / ".join("none" if math.isnan(each) else f"{each / rows:.3f}" for each in ends),
        f"{run['gigabytes']:.1f}",
        f"{run['seconds']:.1f}",
        f"{1e6 * run['seconds'] / rows:,.0f}",
    ]


def report(bench: Bench) -> None:
    runs = ((name, _ours(bench, f"{name} {rows}")) for name in _FUNCTIONS for rows in _SIZES)
    header = [
        "function, inputs (rows)",
        "chosen",
        "RMSE",
        "95% coverage",
        "lower / estimate per row",
    ]
    print_table(
        [*header, "GB", "seconds", "microseconds per row"],
        (_line(*each) for each in runs),
    )


def report_peer(bench: Bench) -> None:
    def line(name: str, rows: int) -> list[str]:
        ours, label = _ours(bench, table := f"{name} {rows}"), f"{name} ({rows:,})"
        peer = bench.measure("contenders.gpboost", data=bench.data, table=table, stop=_PEER_SECONDS)
        if "stopped" in peer:
            seconds = f"{ours['seconds']:.1f} / stopped at {peer['stopped']}"
            return [label, "", "", seconds, f"over {peer['stopped'] / ours['seconds']:.0f}x"]
        both = (("rmse", ".4f"), ("nlpd", ".3f"), ("seconds", ".1f"))
        cells = [f"{ours[key]:{form}} / {peer[key]:{form}}" for key, form in both]
        return [label, *cells, f"{peer['seconds'] / ours['seconds']:.1f}x"]

    header = ["occamgp / GPBoost", "RMSE", "NLPD", "seconds", "speed"]
    print_table(header, (line(name, n) for name in _FUNCTIONS[:2] for n in _PEER_ROWS))


def _write_file(path: str, rows: int) -> None:
    import polars as pl

    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        for number, start in enumerate(range(0, rows, _PART)):
            X, y = drawn("smooth", 8, min(_PART, rows - start), rows + number)
            pl.DataFrame(X).with_columns(y=y).write_parquet(Path(folder, f"{number:06}.parquet"))
        pl.scan_parquet(folder).sink_parquet(path)


def _command(*words: object) -> tuple[str, list[str]]:
    """Its output; and its seconds, imports included, and peak memory."""
    start, command = time.perf_counter(), [sys.executable, "-m", "occamgp", *map(str, words)]
    with subprocess.Popen([*command, "--quiet"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return printed, [f"{time.perf_counter() - start:.0f}", f"{gigabytes:.2f}"]


def streamed(rows: int) -> Result:
    import polars as pl

    with tempfile.TemporaryDirectory() as folder:
        table, new, model, out = (
            Path(folder, n) for n in ("t.parquet", "n.parquet", "m", "o.parquet")
        )
        # Apart, as a child starts with its parent's peak memory.
        for path, count in ((table, rows), (new, 100 * NEW_ROWS)):
            subprocess.run([sys.executable, "-m", "benchmarks.scale", path, str(count)], check=True)
        options = "--target", "y", "--memory-limit", _LIMIT, "--output", model, "--json"
        printed, fit = _command("fit", table, *options)
        _, predict = _command("predict", model, new, "--output", out)
        found, facts = pl.read_parquet(out), json.loads(printed)
        rmse = np.sqrt(((found["y"] - found["y_mean"]) ** 2).mean())
        cells = [f"{table.stat().st_size / 1e9:.1f}", f"{facts['kernel']}, {facts['method']}"]
    lower = f"{facts['evidence']['lower'] / rows:.3f}"
    return {"line": [f"{rows:,}", *cells, f"{rmse:.4f}", lower, *map(" / ".join, (fit, predict))]}


def report_streaming(bench: Bench) -> None:
    header = ["rows", "file, GB", "chosen", "RMSE", "lower per row", "fit: seconds / GB"]
    line = bench.measure("scale.streamed", rows=_FILE_ROWS)["line"]
    print_table([*header, "predicting a million: seconds / GB"], [line])


if __name__ == "__main__":
    _write_file(sys.argv[1], int(sys.argv[2]))
