"""`occamgp demo`."""

import numpy as np
import polars as pl
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from occamgp.estimators.regressor import GPRegressor


def run_demo(*, quiet: bool) -> None:
    table = load_diabetes(scaled=False)
    frame = pl.DataFrame(table.data, schema=list(table.feature_names), orient="row")
    X, new_X, y, new_y = train_test_split(frame, table.target, random_state=0)
    print("Diabetes progression after one year (Efron, Hastie, Johnstone and Tibshirani, 2004)\n")
    gp = GPRegressor(verbose=not quiet).fit(X, pl.Series("progression", y))
    print(gp.summary())
    mean, (low, high) = gp.predict(new_X), gp.predict_interval(new_X)
    error, baseline = (np.sqrt(np.mean((new_y - guess) ** 2)) for guess in (mean, y.mean()))
    covered = np.mean((low <= new_y) & (new_y <= high))
    print(
        f"\nOn {len(new_y)} held-out patients the RMSE is {error:.1f} ({baseline:.1f} by guessing "
        f"the mean), and {covered:.0%} lie in their 95% interval.\n"
        "For your own table: occamgp fit table.csv --target COLUMN"
    )
