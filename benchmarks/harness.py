"""Runs each measurement alone, in a fresh process, and keeps its result."""

import importlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.functions import generated

Array = NDArray[np.float64]
Result = dict[str, Any]


def split_rows(count: int) -> list[NDArray[np.int64]]:
    """A seeded two thirds of the row numbers for training, and the rest."""
    return np.split(np.random.default_rng(0).permutation(count), [int(count * 2 / 3)])


def split(data: str, table: str) -> tuple[Array, Array, Array, Array]:
    """X, y, new X, new y: split by `split_rows`, and standardised by the training rows.

    A name such as "rough 4 1000" is that of a generated table.
    """
    if table.count(" ") == 2:
        return generated(*table.split())
    rows = np.loadtxt(Path(data) / "regression" / f"{table}.csv.gz", delimiter=",", skiprows=1)
    train, test = split_rows(len(rows))
    rows, cut = rows[np.append(train, test)], len(train)
    varies = rows[:cut].std(axis=0) > 0
    rows = (rows - rows[:cut].mean(axis=0))[:, varies] / rows[:cut].std(axis=0)[varies]
    parts = rows[:cut, :-1], rows[:cut, -1], rows[cut:, :-1], rows[cut:, -1]
    return tuple(np.ascontiguousarray(part) for part in parts)


def scores(mean: Array, variance: Array | None, truth: Array) -> Result:
    squared = (mean - truth) ** 2
    result = {"rmse": float(np.sqrt(squared.mean()))}
    if variance is not None:
        result["nlpd"] = float(0.5 * np.mean(np.log(2 * np.pi * variance) + squared / variance))
        result["coverage"] = float(np.mean(squared <= 1.959964**2 * variance))
    return result


def correlation(a: Array, b: Array) -> tuple[float, float, float]:
    """Spearman's, and the ends of a 95% interval from resampling the pairs."""
    from scipy.stats import bootstrap, pearsonr, rankdata

    def spearman(a: Array, b: Array, axis: int = -1) -> Array:
        return pearsonr(rankdata(a, axis=axis), rankdata(b, axis=axis), axis=axis)[0]

    ends = bootstrap((a, b), spearman, paired=True, n_resamples=2000, rng=0).confidence_interval
    return float(spearman(a, b)), *ends


def with_interval(a: Array, b: Array) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*correlation(a, b))


def fastest(work: Callable[[], object], repeats: int = 5) -> float:
    """The best of several timings, after one run to warm up."""
    work()
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return min(timings)


def stop_after(seconds: float | None) -> None:
    """End this process then, even inside compiled code."""
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print("| " + " | ".join(header) + " |\n|---|" + "---:|" * (len(header) - 1), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


class Bench:
    def __init__(
        self, data: Path, results: Path, figures: Path, *, reuse: bool, device: str = "cpu"
    ) -> None:
        self.data, self.results, self.figures, self.device = str(data), results, figures, device
        for folder in (results, figures):
            folder.mkdir(parents=True, exist_ok=True)
        self._reuse = reuse
        self._measured: set[Path] = set()

    def measure(
        self, function: str, *, stop: float | None = None, repeat: int = 0, **arguments: Any
    ) -> Result:
        """Call "module.function" of this package. {"stopped": seconds} if it ran past `stop`."""
        label = " ".join(
            [
                function,
                *(str(v) for k, v in arguments.items() if k not in ("data", "figures", "fitted")),
            ]
        )
        path = self.results / (re.sub(r"[^\w.]+", "-", label) + f"-{repeat}.json")
        if path not in self._measured and not (self._reuse and path.exists()):
            # These variables can hold OpenBLAS, and so every contender, to slower kernels.
            unset = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
            environment = {name: value for name, value in os.environ.items() if name not in unset}
            call = json.dumps(arguments if stop is None else arguments | {"stop": stop})
            command = [sys.executable, "-m", __name__, function, call, path]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode == -signal.SIGALRM:
                path.write_text(json.dumps({"stopped": stop}))
            elif done.returncode:
                raise RuntimeError(f"{label} failed:\n{done.stderr}")
            self._measured.add(path)
        return json.loads(path.read_text())


def _child(function: str, call: str, path: str) -> None:
    module, name = function.split(".")
    result = getattr(importlib.import_module(f"benchmarks.{module}"), name)(**json.loads(call))
    unit = 1 if sys.platform == "darwin" else 1024
    result["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    Path(path).write_text(json.dumps(result))


if __name__ == "__main__":
    _child(*sys.argv[1:])
