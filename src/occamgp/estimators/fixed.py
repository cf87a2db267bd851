"""The evidence of a model that is not fitted."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from occamgp import checks
from occamgp.algebra.finite import FiniteGP
from occamgp.errors import InputError
from occamgp.estimators import options
from occamgp.evidence import Evidence, of_targets
from occamgp.inference.certificate import certified
from occamgp.kernels import Kernel
from occamgp.likelihoods.gaussian import Gaussian
from occamgp.model.dataset import Groups
from occamgp.model.gp import GP
from occamgp.model.means import ZeroMean
from occamgp.policy import Policy
from occamgp.runtime import threads
from occamgp.selection.fixed import evidence_at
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
    certify: bool = False,
    risk: float = 1e-6,
) -> Evidence:
    """The log marginal likelihood of y (N,) at inputs X (N, D) under a zero-mean GP.

    Nothing is fitted, centred or scaled. `noise_variance`, one or one per row, is in y's units
    squared. With `certify` it also has probable ends, which hold except with probability `risk`.
    The other options are those of `GPRegressor`.

    X and y are numbers without gaps. At a fit's own values it repeats an exact `evidence_` to
    rounding, and any other within the standard errors and the tolerance.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(
            f"kernel must be a Kernel with its values set, such as "
            f"kernels.Matern32(lengthscale=1.0, variance=1.0); got {kernel!r}."
        )
    method, place = options.method_from(method), options.device_for(device, X)
    run = options.run_from(tolerance, time_limit, random_state, Policy(), place)
    certify, risk = checks.switch("certify", certify), checks.share("risk", risk)
    inputs, targets = finite_rows(X, y, "X")
    noises = as_noise(noise_variance, np.ones((len(targets), 1), bool))[:, 0]
    checks.positive("noise_variance", float(noises.min()), "in y's units, squared")
    noise = float(np.median(noises))
    with threads.team():
        kernel = copy.deepcopy(kernel).to(device=place, dtype=torch.float64)
        data = Groups(inputs, run.seed, place, relative_noise=noises / noise).merge(targets)
        found = evidence_at(gp := GP(ZeroMean(), kernel, Gaussian(noise)), data, method, run)
        if certify:
            found = certified(found, FiniteGP(gp, data), run.share(1), risk)
    return of_targets(found, targets, inputs=inputs)
