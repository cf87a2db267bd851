"""The parts that the files of every kind of model have (docs/reference.md)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp import evidence
from occamgp.gp import posterior
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.storage import kernels, likelihoods
from occamgp.storage.model import Account, Target, Training
from occamgp.tables.features import Features
from occamgp.tables.layout import Column, Layout
from occamgp.transforms import Transform

Tensors = dict[str, Tensor]
Description = dict[str, Any]


@dataclass(frozen=True)
class Templates:
    """The user's own classes, of which a file holds no code."""

    kernel: Kernel | None = None
    likelihood: Likelihood | None = None
    transforms: Sequence[Transform] = ()


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def arrays_under(prefix: str, tensors: Tensors) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in under(prefix, tensors).items()}


def add_fields(name: str, value: Any, description: Description, tensors: Tensors) -> None:
    """A dataclass's arrays go among the tensors, and its other fields into the description."""
    description[name] = {}
    for field in fields(value):
        part = getattr(value, field.name)
        if isinstance(part, Tensor | np.ndarray):
            tensors[f"{name}.{field.name}"] = torch.as_tensor(part)
        else:
            description[name][field.name] = vars(part) if is_dataclass(part) else part


def restore_layout(stored: Description) -> Layout:
    layout = stored["layout"]
    return Layout(**layout | {"columns": [Column(**each) for each in layout["columns"]]})


def restore_posterior(kind: str, stored: Description, tensors: Tensors) -> posterior.Posterior:
    found = posterior.BY_KIND[kind](**stored, **tensors)
    found.check_shapes()
    return found


@torch.no_grad()
def _fingerprint(kernel: Kernel, inputs: Tensor) -> Tensor:
    """A few covariances, by which to notice that a user's kernel class has changed."""
    return kernel.forward(inputs[:8], inputs[:8]).double()


def describe_target(target: Target, inputs: Tensor) -> tuple[Description, Tensors]:
    """`inputs` are those of its posterior."""
    description = {
        "name": target.name,
        "kernel": kernels.describe(target.kernel),
        "evidence": evidence.as_json(target.evidence),
        "account": asdict(target.account),
    }
    tensors = prefixed("kernel", target.kernel.state_dict())
    tensors["fingerprint"] = _fingerprint(target.kernel, inputs)
    add_fields("features", target.features, description, tensors)
    if target.likelihood is not None:
        description["likelihood"], own = likelihoods.describe(target.likelihood)
        tensors |= prefixed("likelihood", own)
    return description, tensors


def restore_target(
    stored: Description, tensors: Tensors, inputs: Tensor, templates: Templates
) -> dict[str, Any]:
    """The fields of `Target`."""
    kernel = kernels.restore(stored["kernel"], under("kernel", tensors), templates.kernel)
    features = Features(**arrays_under("features", tensors))
    if len(features.flagged) + features.flagged.sum() != inputs.shape[1]:
        raise TypeError("the features do not match the posterior")
    expected = tensors["fingerprint"]
    rounding = 1e-10 * float(expected.abs().max())
    if not torch.allclose(_fingerprint(kernel, inputs), expected, 1e-10, rounding):
        raise kernels.mismatch()
    likelihood = stored.get("likelihood") and likelihoods.restore(
        stored["likelihood"], under("likelihood", tensors), templates.likelihood
    )
    return {
        "name": stored["name"],
        "features": features,
        "kernel": kernel,
        "likelihood": likelihood,
        "evidence": evidence.from_json(stored["evidence"]),
        "account": Account(**stored["account"]),
    }


def restore_training(stored: Description, tensors: Tensors, rows: int) -> Training:
    found = Training(**arrays_under("training", tensors))
    for array, columns in (
        (found.encoded, stored["layout"]["columns"]),
        (found.targets, stored["targets"]),
    ):
        if array.shape != (rows, len(columns)) or array.dtype != np.float64:
            raise TypeError("the training rows do not match the model")
    return found
