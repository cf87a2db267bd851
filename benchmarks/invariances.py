"""Invariant GPs beside plain ones, on upright and rotated digits and on photographs."""

import math
import time
from itertools import product
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Result, print_table, scores
from benchmarks.images import Images, rotated, stored

SEEDS, ROWS = (0, 1, 2), 10000
_EVERYTHING = ["affine", "deformation", "brightness", "contrast"]


def warm_up(device: str) -> None:
    from occamgp import InvariantGPClassifier

    X = np.random.default_rng(0).random((40, 12, 12))
    InvariantGPClassifier(inducing_points=20, device=device).fit(X, np.arange(40) % 2).predict(X)


def fit_and_test(images: Images, **options: Any) -> Result:
    from occamgp import InvariantGPClassifier

    warm_up(options["device"])
    start = time.perf_counter()
    gp = InvariantGPClassifier(**options).fit(images.X, images.y)
    fitted = time.perf_counter()
    error = 1 - gp.score(images.new_X, images.new_y)
    return {
        "error": error,
        "fit": fitted - start,
        "predict": time.perf_counter() - fitted,
        "ranges": gp.invariances_,
        "symmetry": gp.symmetry_,
        "gain": gp.evidence_gain_,
        "inducing": len(gp.model_.complete.solved.weights),
        "summary": gp.summary(details=True),
    }


def learn_ranges(X: Any, y: Any, **options: Any) -> Any:
    """What `occamgp invariances` does: a fit's first part, without the solve."""
    from occamgp import InvariantGPClassifier

    return InvariantGPClassifier(**options).fit(X, y, ranges_only=True).model_.invariances


def on_stored(data: str, name: str, **options: Any) -> Result:
    return fit_and_test(stored(data, name), **options)


def on_rotated(
    data: str, degrees: float, seed: int, digits: str = "0123456789", **options: Any
) -> Result:
    images = rotated(data, degrees, ROWS, seed, tuple(map(int, digits)))
    return fit_and_test(images, random_state=seed, **options)


def odd_or_even(data: str, degrees: float, **options: Any) -> Result:
    X, y, new_X, new_y = rotated(data, degrees, ROWS, 0)
    return fit_and_test(Images(X, y % 2, new_X, new_y % 2), **options)


def as_numbers(data: str, count: int, **options: Any) -> Result:
    """Regression on the value of digits that are turned by up to 90 degrees."""
    from occamgp import InvariantGPRegressor

    X, y, new_X, new_y = rotated(data, 90, count, 0)
    mean, std = InvariantGPRegressor(**options).fit(X, y).predict(new_X[:2000], return_std=True)
    return scores(mean, std**2, new_y[:2000]) | {"std": float(std.mean())}


def at_true_range(data: str, degrees: float, seed: int, device: str) -> Result:
    """The gain on the same subset, with the rotation held at the truth and all else learned."""
    from occamgp.transforms import Affine

    X, y, *_ = rotated(data, degrees, ROWS, seed)
    held = Affine(rotation=math.radians(degrees), fixed="rotation")
    return {
        "gain": learn_ranges(X, y, transforms=held, random_state=seed, device=device).found.gain
    }


def _degrees(run: Result) -> str:
    return f"{math.degrees(run['ranges'].get('rotation', 0)):.0f}"


def _print_runs(runs: dict[str, Result]) -> None:
    for name, run in runs.items():
        print(name, run["summary"], sep="\n", end="\n\n")
    print_table(
        ["", "rotation", "test error", "M", "seconds to fit / predict", "GB"],
        (
            [
                name,
                _degrees(run),
                f"{run['error']:.2%}",
                run["inducing"],
                f"{run['fit']:.0f} / {run['predict']:.1f}",
                f"{run['gigabytes']:.1f}",
            ]
            for name, run in runs.items()
        ),
    )


def report_mnist(bench: Bench) -> None:
    given = {"data": bench.data, "name": "mnist", "device": bench.device}
    _print_runs(
        {
            str(each): bench.measure("invariances.on_stored", **given, transforms=each)
            for each in ("affine", None)
        }
    )


def report_rotated(bench: Bench) -> None:
    lines = []
    for degrees in (0, 45, 90, 180):

        def runs(function: str, degrees: int = degrees, **options: Any) -> list[Result]:
            given = {"data": bench.data, "degrees": degrees, "device": bench.device}
            return [bench.measure(function, **given, seed=seed, **options) for seed in SEEDS]

        ours, plain = (runs("invariances.on_rotated", transforms=t) for t in ("affine", None))
        true = runs("invariances.at_true_range")
        cells = [
            map(_degrees, ours),
            (f"{a['gain'] - b['gain']:+,.0f}" for a, b in zip(ours, true, strict=True)),
            (f"{run['error']:.2%}" for run in ours),
            (f"{run['error']:.2%}" for run in plain),
            (f"{np.median([run['fit'] for run in each]):.0f}" for each in (ours, plain)),
        ]
        lines.append([degrees, *(", ".join(cell) for cell in cells)])
    header = ["true range", "learned", "nats over the true range", "error", "plain GP's error"]
    print_table([*header, "seconds, and the plain GP's"], lines)


def report_others(bench: Bench) -> None:
    """The control, the other trainer, photographs, and regression."""
    control = {"degrees": 15, "seed": 0, "digits": "69"}
    digits, stochastic = {"degrees": 180, "seed": 0}, {"method": "stochastic"}
    cifar, logistic = {"name": "cifar10_subset"}, {"likelihood": "polya_gamma"}
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "6 or 9": ("on_rotated", control),
        "6 or 9, plain": ("on_rotated", control | {"transforms": None}),
        "stochastic, upright": ("on_rotated", digits | {"degrees": 0} | stochastic),
        "stochastic, 180": ("on_rotated", digits | stochastic),
        "odd or even, 180": ("odd_or_even", {"degrees": 180} | logistic),
        "odd or even, 180, plain": ("odd_or_even", {"degrees": 180, "transforms": None} | logistic),
        "cifar": ("on_stored", cifar),
        "cifar, everything": ("on_stored", cifar | {"transforms": _EVERYTHING, "symmetry": "auto"}),
        "cifar, plain": ("on_stored", cifar | {"transforms": None}),
    }
    _print_runs(
        {
            name: bench.measure(
                f"invariances.{function}", data=bench.data, device=bench.device, **own
            )
            for name, (function, own) in cases.items()
        }
    )
    given, lines = {"data": bench.data, "device": bench.device}, []
    for count, transforms in product((1000, ROWS), ("affine", None)):
        run = bench.measure("invariances.as_numbers", **given, count=count, transforms=transforms)
        numbers = (f"{run[name]:.2f}" for name in ("rmse", "std", "nlpd"))
        lines.append([f"{count:,}, {transforms}", *numbers, f"{run['coverage']:.1%}"])
    print_table(["digits as numbers", "RMSE", "mean std", "NLPD", "coverage"], lines)
