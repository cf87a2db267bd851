"""Learning the ranges by gradient, against Optuna's search for them on a validation split."""

import math
import time
from typing import Any

from benchmarks.harness import Bench, Result, print_table
from benchmarks.images import rotated
from benchmarks.invariances import ROWS, fit_and_test, learn_ranges, warm_up

_DEGREES, _SEED, _TRIALS, _FEW = 90, 0, 30, 1000


def _ordinary_fits(X: Any, y: Any, device: str) -> Any:
    """Each trial is an ordinary fit with its ranges held, to as many images as our subset has."""
    from occamgp import InvariantGPClassifier
    from occamgp.transforms import Affine

    def error(ranges: dict[str, float], trial: Any) -> float:
        gp = InvariantGPClassifier(transforms=Affine(**ranges, fixed=True), device=device)
        return 1 - gp.fit(X[:_FEW], y[:_FEW]).score(X[_FEW : 2 * _FEW], y[_FEW : 2 * _FEW])

    return error


def _single_solves(X: Any, y: Any, device: str) -> Any:
    """The cheapest trial that there is: one solve of that size, in single precision.

    Optuna also seeks the lengthscale, and the noise is given the value that the evidence picks.
    """
    import torch

    from occamgp.invariance.embedding import embedding_for
    from occamgp.invariance.inputs import Form
    from occamgp.invariance.orbits import Orbits, fixed_noise
    from occamgp.tiles.orbits import cross
    from occamgp.transforms.base import Chain
    from occamgp.transforms.groups import NO_SYMMETRY
    from occamgp.transforms.spatial import Affine

    images, labels = Form.of(X).planes(X).to(device), torch.from_numpy(y).long().to(device)
    chain, embedding = Chain([Affine()]), embedding_for(images, columns=False)
    shared = {"group": NO_SYMMETRY, "chain": chain, "noise": fixed_noise(chain, [True] * 6, 16)}
    codes = torch.nn.functional.one_hot(labels[:_FEW]).double() - 0.1

    def error(ranges: dict[str, float], trial: Any) -> float:
        scaled = embedding.scaled(1 / torch.tensor(trial.suggest_float("l", 0.25, 2, log=True)))
        orbits = Orbits(**shared, ranges=torch.tensor(list(ranges.values())), embedding=scaled)
        known, new = orbits.points(images[: 2 * _FEW]).split(_FEW)
        covariance = cross(known, known, lower=True).double()
        covariance.diagonal().add_(1e-3 * covariance.diagonal().mean())
        weights = torch.cholesky_solve(codes, torch.linalg.cholesky(covariance))
        found = (cross(new, known).double() @ weights).argmax(dim=1)
        return float((found != labels[_FEW : 2 * _FEW]).double().mean())

    return error


def _searched(error: Any) -> dict[str, float]:
    import optuna

    from occamgp.transforms import Affine

    def objective(trial: Any) -> float:
        return error({k: trial.suggest_float(k, 0, v) for k, v in Affine.limits.items()}, trial)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=_SEED))
    study.optimize(objective, n_trials=_TRIALS)
    return {name: study.best_params[name] for name in Affine.limits}


def find_ranges(data: str, how: str, device: str) -> Result:
    """The seconds are those of finding the ranges. Every contender then gets the same fit."""
    from occamgp.runtime import threads
    from occamgp.transforms import Affine

    images = rotated(data, _DEGREES, ROWS, _SEED)
    warm_up(device)
    start = time.perf_counter()
    if how == "evidence":
        ranges = learn_ranges(images.X, images.y, device=device).ranges
    else:
        with threads.team():
            trials = _ordinary_fits if how == "ordinary fits" else _single_solves
            ranges = _searched(trials(images.X, images.y, device))
    seconds = time.perf_counter() - start
    held = Affine(**ranges, fixed=True)
    return fit_and_test(images, transforms=held, device=device) | {"seconds": seconds}


def report(bench: Bench) -> None:
    runs = {
        how: bench.measure(
            "range_search.find_ranges", data=bench.data, how=how, device=bench.device
        )
        for how in ("evidence", "single solves", "ordinary fits")
    }
    print_table(
        ["ranges from", "seconds", "times ours", "rotation", "test error"],
        (
            [
                how,
                f"{run['seconds']:.0f}",
                f"{run['seconds'] / runs['evidence']['seconds']:.1f}",
                f"{math.degrees(run['ranges']['rotation']):.0f}",
                f"{run['error']:.2%}",
            ]
            for how, run in runs.items()
        ),
    )
