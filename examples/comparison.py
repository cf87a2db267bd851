"""Three models of one smooth curve. Training error picks the wrong one, the evidence the right."""

import numpy as np

from occamgp import GPRegressor, compare, kernels

generator = np.random.default_rng(0)
X = generator.uniform(0, 10, (240, 1))
y = np.sin(X[:, 0] ** 1.5 / 3) + 0.2 * generator.normal(size=240)
X, X_new, y, y_new = X[:40], X[40:], y[:40], y[40:]

candidates = {
    "too flexible": kernels.Matern12(lengthscale=0.02, fixed="lengthscale"),
    "right": kernels.SquaredExponential(),
    "periodic": kernels.Periodic(period=4.0, fixed="period"),
}
models = {name: GPRegressor(kernel=kernel).fit(X, y) for name, kernel in candidates.items()}

print(f"{'model':<14}{'training RMSE':>14}{'held-out RMSE':>15}")
training = {}
for name, gp in models.items():
    training[name] = np.sqrt(np.mean((gp.predict(X) - y) ** 2))
    held_out = np.sqrt(np.mean((gp.predict(X_new) - y_new) ** 2))
    print(f"{name:<14}{training[name]:>14.3f}{held_out:>15.3f}")

ranking = compare(models)
print(f"\n{ranking}\n")
print(f"Training error picks: {min(training, key=training.get)}")
print(f"The evidence picks: {ranking.names[0]}")
