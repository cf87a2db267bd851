"""Forecast generated daily sales from the date alone, and draw forecast.png."""

import numpy as np
import polars as pl

from occamgp import GPRegressor, plots

day = np.arange(182)
dates = pl.DataFrame({"date": np.datetime64("2025-01-06") + day})
weekly = np.array([0, -2, -1, 1, 6, 12, 4])[day % 7]
sales = pl.Series("sales", 50 + day / 10 + weekly + np.random.default_rng(0).normal(size=182))

gp = GPRegressor().fit(dates[:-21], sales[:-21])  # finds the trend and the week by itself
print(gp.summary())
print(gp.hyperparameters().select("part", "name", "value", "lower", "upper"))

errors = gp.predict(dates[-21:]) - sales[-21:].to_numpy()
print(f"RMSE over the last three weeks: {np.sqrt(np.mean(errors**2)):.2f}; the noise alone gives 1")
plots.effect(gp).figure.savefig("forecast.png", dpi=150)
