"""Which prior a trained network's weights look like."""

import math
from typing import Any

import numpy as np
import polars as pl
import torch
from scipy.optimize import minimize
from torch import Tensor, nn

from occamgp.errors import InputError
from occamgp.nets.calling import checked
from occamgp.nets.priors import (
    CORRELATED,
    GAUSSIAN,
    KINDS,
    STUDENT_T,
    Prior,
    filter_shape,
    log_density,
)

_FEWEST, _MOST = 16, 200_000  # weights of a tensor
# A kind's own option, its least value, and the limits on the logarithm of the excess over that.
_SHAPES = {
    STUDENT_T: ("degrees_of_freedom", 2.0, (-3, 5)),
    CORRELATED: ("lengthscale", 0.0, (-3, 5)),
}


def _fitted(kind: str, weights: Tensor, filters: tuple[int, ...]) -> tuple[Prior, float]:
    """The likeliest prior of this kind for weights (1, n), and its log density per weight."""
    spread = float(weights.square().mean().sqrt())

    def prior_at(logs: Any) -> Prior:
        own = {_SHAPES[kind][0]: _SHAPES[kind][1] + math.exp(logs[1])} if kind in _SHAPES else {}
        return Prior(kind, std=spread * math.exp(logs[0]), **own)

    def loss(logs: Any) -> float:
        return -float(log_density(prior_at(logs), filters)(weights)) / weights.numel()

    limits = [(-12, 4), *([_SHAPES[kind][2]] if kind in _SHAPES else [])]
    best = minimize(loss, np.zeros(len(limits)), method="L-BFGS-B", bounds=limits)
    return prior_at(best.x), -float(best.fun)


def _row(name: str, parameter: Tensor, filters: tuple[int, ...]) -> dict[str, Any]:
    groups = parameter.detach().cpu().double().reshape(-1, math.prod(filters))
    some = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))
    weights = groups[some[: _MOST // groups.shape[1]]].view(1, -1)
    fits = {k: _fitted(k, weights, filters) for k in KINDS if filters or k != CORRELATED}
    charge = math.log(count := weights.numel()) / (2 * count)  # Schwarz's, for one more parameter
    best = max(fits, key=lambda kind: fits[kind][1] - charge * (kind in _SHAPES))
    row = {"parameter": name, "weights": parameter.numel(), "resembles": best}
    row["std"] = fits[best][0].std
    row |= {k: fits[k][1] - fits[GAUSSIAN][1] if k in fits else None for k in KINDS[1:]}
    return row | {
        option: getattr(fits[kind][0], option) if kind in fits else None
        for kind, (option, *_) in _SHAPES.items()
    }


def diagnose_weights(model: nn.Module) -> pl.DataFrame:
    """Fit each prior to each weight matrix or stack of filters, by maximum likelihood.

    A row says which the `parameter` `resembles`, with that one's `std`. The columns named after
    the priors are their gains over the Gaussian, in nats per weight. Biases are left out, as are
    tensors that are all zero or have under 16 weights.

    It also gives the number of `weights`, and the fitted `degrees_of_freedom` and `lengthscale`.
    """
    model, rows = checked(model), []
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity; give the model before it diverged.")
        if parameter.ndim > 1 and parameter.numel() >= _FEWEST and parameter.any():
            module = model.get_submodule(name.rpartition(".")[0])
            rows.append(_row(name, parameter, filter_shape(module, name)))
    if not rows:
        raise InputError(f"No matrix or filters have {_FEWEST} weights; give a larger model.")
    numbers = dict.fromkeys([CORRELATED, "lengthscale"], pl.Float64)
    return pl.DataFrame(rows, schema_overrides=numbers)
