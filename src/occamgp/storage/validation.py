"""Checks on what is read. The compiled loops check no bounds, so a file's tensors must fit."""

from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra.posterior import ExactPosterior, InducingPosterior, MeansOnly, Posterior
from occamgp.deep.architectures import Architecture
from occamgp.deep.stack import Stack
from occamgp.errors import InputError
from occamgp.fitted.gp_model import GPModel
from occamgp.fitted.invariant_model import InvariantModel
from occamgp.fitted.model import TableModel
from occamgp.fitted.target import TargetModel
from occamgp.invariance.orbits import Orbits
from occamgp.storage.own_code import differs


def _expect(part: Any, shape: tuple[int, ...]) -> None:
    if part.shape != shape or part.dtype not in (torch.float64, np.float64):
        raise TypeError(f"expected float64 values of the shape {shape}")


def _check_posterior(posterior: Posterior) -> None:
    rows, inducing = len(posterior.inputs), len(getattr(posterior, "inducing", ()))
    columns, square = len(posterior.centre), (inducing, inducing)
    shapes: dict[str, tuple[int, ...]] = {"centre": (columns,), "inputs": (rows, columns)}
    shapes |= {"inducing": (inducing, columns), "factor": square, "inner_factor": square}
    shapes["root"] = rows, rows
    if isinstance(posterior, MeansOnly):
        shapes["weights"] = rows, posterior.weights.shape[1]
    for name in (each.name for each in fields(posterior)):
        if isinstance(part := getattr(posterior, name), Tensor):
            _expect(part, shapes.get(name, (rows,)))


@torch.no_grad()
def covariances(target: TargetModel) -> Tensor:
    """A few, by which to notice that a user's kernel class has changed."""
    return target.gp.kernel.forward(*[target.posterior.inputs[:8]] * 2).double()


def check_target(target: TargetModel, expected: Tensor) -> None:
    width, posterior = len(target.features.categorical_inputs), target.posterior
    for each in (posterior, *posterior.functions, *(c.posterior for c in target.components)):
        _check_posterior(each)
        if width != each.inputs.shape[1]:
            raise TypeError("the features do not match the posterior")
    if not torch.allclose(
        covariances(target), expected, 1e-10, 1e-10 * float(expected.abs().max())
    ):
        raise differs("kernel")


def check_rows(model: TableModel) -> None:
    if (kept := model.training) is not None:
        rows = (
            model.rows if isinstance(model, GPModel) and model.labels is None else len(kept.encoded)
        )
        _expect(kept.encoded, (rows, len(model.layout.columns)))
        _expect(kept.targets, (rows, len(model.target_names)))
        for values in kept.conditions.columns.values():
            _expect(values, (rows,))


def check_orbits(orbits: Orbits) -> None:
    chain = orbits.chain
    if (len(orbits.ranges), orbits.noise.shape[1]) != (len(chain.ranges), chain.noise_size):
        raise InputError("The transform given to load has other limits than the model's had.")


def some_orbits(model: InvariantModel) -> Tensor:
    """A few, by which to notice that a user's transform has changed."""
    return model.complete.solved.orbits.points(model.invariances.found.subset.images[:4])


def check_invariant(model: InvariantModel, expected: Tensor) -> None:
    kept, count = model.complete.solved.posterior, len(model.complete.solved.weights)
    if isinstance(kept, InducingPosterior):
        _expect(kept.factor, (count, count))
        _expect(kept.inner_factor, (count, count))
    elif not isinstance(kept, ExactPosterior) or kept.noise.shape != (count,):
        raise TypeError("the posterior's noise does not match")
    if not len(kept.inputs) == len(kept.support) == count:
        raise TypeError("the posterior's parts do not match")
    if not torch.allclose(some_orbits(model), expected, 0, 1e-3 * float(expected.abs().max())):
        raise InputError(
            "The transform given to load does not do what the model's did; give the same one, "
            "or fit again."
        )


def stack_from(architecture: Architecture, state: dict[str, Tensor]) -> Stack:
    # Before building, so that a wrong size cannot ask for more memory than the file has.
    largest = max(map(torch.numel, state.values()))
    if max(architecture.inducing_points, architecture.layers) > largest:
        raise TypeError("the architecture does not match its tensors")
    (stack := architecture.built()).load_state_dict(state)
    return stack
