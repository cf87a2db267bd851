"""Fit a table with no settings, test it on held-out rows, and write table.html."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from occamgp import GPRegressor

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X, X_new, y, y_new = train_test_split(X, y, random_state=0)

gp = GPRegressor().fit(X, y)
print(gp.summary())

low, high = gp.predict_interval(X_new, level=0.95)
inside = np.mean((low <= y_new) & (y_new <= high))
print(f"\nHeld out: R² {gp.score(X_new, y_new):.2f}, and {inside:.0%} inside their 95% interval")
gp.report("table.html")
