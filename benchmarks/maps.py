"""The satellite field of Heaton and others (2019), with that competition's scores."""

import dataclasses
import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.stats import norm

from benchmarks.harness import Array, Bench, Result, print_table

_PLACE = ["lon", "lat"]


def _satellite(data: str) -> list[pl.DataFrame]:
    folder = Path(data) / "spatial"
    return [pl.read_csv(folder / f"satellite_{part}.csv.gz") for part in ("train", "test")]


def _scores(mean: Array, std: Array, truth: Array) -> Result:
    error = truth - mean
    z, missed = error / std, np.maximum(np.abs(error) - 1.96 * std, 0)
    crps = std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    return {
        "MAE": np.abs(error).mean(),
        "RMSE": np.sqrt(np.mean(error**2)),
        "CRPS": crps.mean(),
        "interval score": np.mean(3.92 * std + 40 * missed),
        "coverage": np.mean(missed == 0),
    }


def _timed(contender: Any, data: str) -> tuple[Result, Any]:
    train, test = _satellite(data)
    contender(train[::50], test[:9])  # loads any compiled code
    start = time.perf_counter()
    mean, std, model = contender(train, test)
    seconds = time.perf_counter() - start
    return _scores(mean, std, test["temp"].to_numpy()) | {"seconds": seconds}, model


def ours(data: str) -> Result:
    from occamgp import GPRegressor

    def run(train: pl.DataFrame, test: pl.DataFrame) -> tuple[Array, Array, Any]:
        gp = GPRegressor().fit(train[_PLACE], train["temp"])
        return *gp.predict(test[_PLACE], return_std=True), gp

    result, gp = _timed(run, data)
    return result | {"evidence": dataclasses.asdict(gp.evidence_)}


def gpboost(data: str) -> Result:
    from gpboost import GPModel

    def run(train: pl.DataFrame, test: pl.DataFrame) -> tuple[Array, Array, None]:
        known, new = (np.ascontiguousarray(each[_PLACE].to_numpy()) for each in (train, test))
        model = GPModel(
            gp_coords=known, cov_function="matern_ard", cov_fct_shape=1.5, gp_approx="vecchia"
        )
        model.fit(y=train["temp"].to_numpy(), X=np.ones((len(known), 1)))
        found = model.predict(gp_coords_pred=new, X_pred=np.ones((len(new), 1)), predict_var=True)
        return found["mu"], np.sqrt(found["var"]), None

    return _timed(run, data)[0]


def report(bench: Bench) -> None:
    runs = {
        name: bench.measure(f"maps.{function}", data=bench.data)
        for name, function in (("occamgp", "ours"), ("GPBoost", "gpboost"))
    }
    keys = ["MAE", "RMSE", "CRPS", "interval score", "coverage"]
    print_table(
        ["", *keys, "GB", "seconds"],
        (
            [
                name,
                *(f"{run[key]:.3f}" for key in keys),
                f"{run['gigabytes']:.1f}",
                f"{run['seconds']:.0f}",
            ]
            for name, run in runs.items()
        ),
    )
