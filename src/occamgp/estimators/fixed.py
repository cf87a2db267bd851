"""The evidence of a model that is not fitted."""

import copy
from typing import Any

import torch

from occamgp import rows
from occamgp.auto.fixed import evidence_at
from occamgp.auto.inference import METHODS
from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.evidence import Evidence
from occamgp.gp.model import merge_rows
from occamgp.kernels import Kernel
from occamgp.tables.arrays import as_inputs, as_targets


def log_evidence(
    X: Any,
    y: Any,
    *,
    kernel: Kernel,
    noise_variance: float,
    method: str = "auto",
    tolerance: float = 0.05,
    time_limit: float | None = None,
    device: str | torch.device = "auto",
    random_state: int | None = 0,
) -> Evidence:
    """The log marginal likelihood of y (N,) at inputs X (N, D) under a zero-mean GP.

    Nothing is fitted, centred or scaled. `noise_variance` is in y's units, squared. The other
    options are those of `GPRegressor`.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(
            f"kernel must be a Kernel with its values set, such as "
            f"kernels.Matern32(lengthscale=1.0, variance=1.0); got {kernel!r}."
        )
    noise = options.positive("noise_variance", noise_variance, "in y's units, squared")
    method = options.one_of("method", method, METHODS)
    settings = options.settings_from(tolerance, time_limit, random_state)
    place = options.device_for(device, X)
    inputs = as_inputs(X)
    targets = as_targets(y, len(inputs))
    with rows.team():
        kernel = copy.deepcopy(kernel).to(device=place, dtype=torch.float64)
        data = merge_rows(inputs, targets, settings.seed, place)
        return options.labelled(evidence_at(data, kernel, noise, method, settings), targets)
