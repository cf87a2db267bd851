"""Draws from a linear model's prior, each moved to the mode of its own noisy copy of the data.

That makes it a draw from the posterior (Matthews et al. 2017; Osband et al. 2018). The weights are
whitened here, so their prior is standard normal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from occamgp.errors import InputError
from occamgp.runtime.threads import chunks
from occamgp.tables.table import Floats

_FEWEST_ROWS = 256  # of a block
_MOST_STEPS = 200_000
_ACCURACY = 1e-4  # of descent, in the posterior's standard deviations
_NOISELESS_ACCURACY = 1e-9  # of the first residuals


@dataclass(frozen=True, eq=False)
class Members:
    """`features` (N, P); each member's `starts` (P, k) and noisy `targets` (N, k)."""

    features: Floats
    starts: Floats
    targets: Floats
    noise_variance: float


def in_closed_form(members: Members) -> tuple[Floats, Floats]:
    """Each row's predictions (N, k) from the rows before it, and the last weights (P, k).

    It takes QR factors in place of Cholesky's, as tiny noise would spoil a Gram matrix.
    """
    (count, size), deviation = members.features.shape, members.noise_variance**0.5
    weights, predictions = members.starts.copy(), np.empty_like(members.targets)
    root: Floats | None = None  # of the precision; None while that is the prior's
    for rows in chunks(count, max(size, _FEWEST_ROWS)):
        block = members.features[rows]
        whitened = block.T if root is None else solve_triangular(root, block.T, trans="T")
        basis, factor = np.linalg.qr(np.vstack([whitened, deviation * np.eye(len(block))]))
        surprises = solve_triangular(factor, members.targets[rows] - block @ weights, trans="T")
        predictions[rows] = members.targets[rows] - factor.diagonal()[:, None] * surprises
        move = basis[:size] @ surprises
        weights += move if root is None else solve_triangular(root, move)
        if rows.stop < count:
            before = np.eye(size) if root is None else root
            root = np.asarray(np.linalg.qr(np.vstack([block / deviation, before]), mode="r"))
    return predictions, weights


class GradientSolver:
    """Gradient descent with Nesterov's momentum on |t - F w|^2 + noise |w - start|^2."""

    def __init__(self, members: Members) -> None:
        self._members, self.weights = members, members.starts
        self._curvature = np.linalg.norm(members.features, 2) ** 2 + members.noise_variance
        self._first_misfit = np.abs(members.targets - members.features @ members.starts).max()

    def _has_converged(self, residuals: Floats, slopes: Floats) -> bool:
        if noise := self._members.noise_variance:
            return bool(np.linalg.norm(slopes, axis=0).max() <= _ACCURACY * noise)
        return bool(np.abs(residuals).max() <= _NOISELESS_ACCURACY * self._first_misfit)

    def fit(self, count: int) -> Floats:
        """To the first `count` rows, from where the weights stand."""
        members, ahead, run = self._members, self.weights, 0
        features, targets = members.features[:count], members.targets[:count]
        for _ in range(_MOST_STEPS):
            residuals = features @ ahead - targets
            slopes = features.T @ residuals + members.noise_variance * (ahead - members.starts)
            if self._has_converged(residuals, slopes):
                self.weights = ahead
                return ahead
            move = ahead - slopes / self._curvature - self.weights
            run = 0 if np.vdot(slopes, move) > 0 else run + 1  # uphill, so the momentum restarts
            self.weights = self.weights + move
            ahead = self.weights + run / (run + 3) * move
        raise InputError(
            f"Gradient descent has not converged in {_MOST_STEPS:,} steps, as the features are "
            "nearly dependent and the noise is small; use solver='closed_form'."
        )

    def predictions(self) -> Floats:
        """(N, k) each row's, from the rows before it."""
        features = self._members.features
        return np.array(
            [row @ (self.fit(i) if i else self.weights) for i, row in enumerate(features)]
        )
