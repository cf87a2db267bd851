"""The evidence of a model that is not fitted."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from occamgp import checks, rows
from occamgp.auto.fixed import evidence_at
from occamgp.auto.inference import METHODS
from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.evidence import Evidence, of_targets
from occamgp.gp.data import Groups
from occamgp.kernels import Kernel
from occamgp.tables.arrays import as_noise, finite_rows


def log_evidence(
    X: Any,
    y: Any,
    *,
    kernel: Kernel,
    noise_variance: ArrayLike,
    method: str = "auto",
    tolerance: float = 0.05,
    time_limit: float | None = None,
    device: str | torch.device = "auto",
    random_state: int | None = 0,
) -> Evidence:
    """The log marginal likelihood of y (N,) at inputs X (N, D) under a zero-mean GP.

    Nothing is fitted, centred or scaled. `noise_variance`, one or one per row, is in y's units
    squared. The other options are those of `GPRegressor`.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(
            f"kernel must be a Kernel with its values set, such as "
            f"kernels.Matern32(lengthscale=1.0, variance=1.0); got {kernel!r}."
        )
    method = checks.one_of("method", method, METHODS)
    settings = options.settings_from(tolerance, time_limit, random_state)
    place = options.device_for(device, X)
    inputs, targets = finite_rows(X, y, "X")
    noises = as_noise(noise_variance, np.ones((len(targets), 1), bool))[:, 0]
    checks.positive("noise_variance", float(noises.min()), "in y's units, squared")
    noise = float(np.median(noises))
    with rows.team():
        kernel = copy.deepcopy(kernel).to(device=place, dtype=torch.float64)
        data = Groups(inputs, settings.seed, place, relative_noise=noises / noise).merge(targets)
        return of_targets(evidence_at(data, kernel, noise, method, settings), targets)
