"""`occamgp demo`."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from occamgp.estimators.regressor import GPRegressor, standard_deviations


def run_demo(*, quiet: bool) -> None:
    table = load_diabetes(scaled=False)
    X, new_X, y, new_y = train_test_split(table.data, table.target, random_state=0)
    print("Diabetes progression after one year (Efron, Hastie, Johnstone and Tibshirani, 2004)\n")
    gp = GPRegressor(verbose=not quiet)._fit(X, y, list(table.feature_names), "progression")
    print(gp.summary())
    mean, std = gp._moments(new_X, std=True, cov=False, latent=False)
    assert std is not None
    error, baseline = (np.sqrt(np.mean((new_y - guess) ** 2)) for guess in (mean, y.mean()))
    covered = np.mean(np.abs(new_y - mean) <= standard_deviations(0.95) * std)
    print(
        f"\nOn {len(new_y)} held-out patients the RMSE is {error:.1f} ({baseline:.1f} by guessing "
        f"the mean), and {covered:.0%} lie in their 95% interval.\n"
        "For your own table: occamgp fit table.csv --target COLUMN"
    )
