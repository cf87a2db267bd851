"""A regression model's layout in a model file (docs/reference.md)."""

from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from occamgp import evidence
from occamgp.gp import posterior, warps
from occamgp.gp.noise import NoiseForm
from occamgp.kernels import Kernel
from occamgp.storage import container, kernels
from occamgp.storage.model import Account, Noise, Regression, TargetModel, Training
from occamgp.tables.features import Features
from occamgp.tables.layout import Column, Layout

Tensors = dict[str, Tensor]


@torch.no_grad()
def _fingerprint(kernel: Kernel, inputs: Tensor) -> Tensor:
    """A few covariances, by which to notice that a user's kernel class has changed."""
    return kernel.forward(inputs[:8], inputs[:8]).double()


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    start = f"{prefix}."
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def _arrays_under(prefix: str, tensors: Tensors) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in _under(prefix, tensors).items()}


def _describe(target: TargetModel) -> tuple[dict[str, Any], Tensors]:
    description: dict[str, Any] = {
        "name": target.name,
        "kernel": kernels.describe(target.kernel),
        "mean": target.mean,
        "warp": None if target.warp is None else [target.warp.kind, asdict(target.warp)],
        "posterior_kind": target.posterior.kind,
        "evidence": evidence.as_json(target.evidence),
        "account": asdict(target.account),
    }
    tensors = _prefixed("kernel", target.kernel.state_dict())
    tensors["fingerprint"] = _fingerprint(target.kernel, target.posterior.inputs)
    for name in ("features", "noise", "posterior"):
        value, description[name] = getattr(target, name), {}
        for field in fields(value):
            part = getattr(value, field.name)
            if isinstance(part, Tensor | np.ndarray):
                tensors[f"{name}.{field.name}"] = torch.as_tensor(part)
            else:
                description[name][field.name] = (
                    asdict(part) if isinstance(part, NoiseForm) else part
                )
    return description, tensors


def _restore(stored: dict[str, Any], tensors: Tensors, template: Kernel | None) -> TargetModel:
    kernel = kernels.restore(stored["kernel"], _under("kernel", tensors), template)
    found = posterior.BY_KIND[stored["posterior_kind"]](
        **stored["posterior"], **_under("posterior", tensors)
    )
    found.check_shapes()
    features = Features(**_arrays_under("features", tensors))
    if len(features.flagged) + features.flagged.sum() != len(found.centre):
        raise TypeError("the features do not match the posterior")
    expected = tensors["fingerprint"]
    rounding = 1e-10 * float(expected.abs().max())
    if not torch.allclose(_fingerprint(kernel, found.inputs), expected, 1e-10, rounding):
        raise kernels.mismatch()
    form = stored["noise"]["form"]
    form = NoiseForm(tuple(form["gaps"]), tuple(form["curves"]), form["floor"])
    return TargetModel(
        name=stored["name"],
        features=features,
        kernel=kernel,
        noise=Noise(**stored["noise"] | {"form": form}, **_arrays_under("noise", tensors)),
        mean=stored["mean"],
        warp=stored["warp"] and warps.BY_KIND[stored["warp"][0]](**stored["warp"][1]),
        posterior=found,
        evidence=evidence.from_json(stored["evidence"]),
        account=Account(**stored["account"]),
    )


def _training(stored: dict[str, Any], arrays: dict[str, Any]) -> Training | None:
    if not arrays:
        return None
    found = Training(**arrays)
    for array, columns in (
        (found.encoded, stored["layout"]["columns"]),
        (found.targets, stored["targets"]),
    ):
        if array.shape != (stored["rows"], len(columns)) or array.dtype != np.float64:
            raise TypeError("the training rows do not match the model")
    return found


def save(path: Path, model: Regression, options: dict[str, Any]) -> None:
    """`options` are the estimator's own arguments."""
    tensors: Tensors = {}
    if isinstance(start := options["kernel"], Kernel):
        options = options | {"kernel": kernels.describe(start)}
        tensors |= _prefixed("start", start.state_dict())
    described = [_describe(target) for target in model.targets]
    for number, (_, own) in enumerate(described):
        tensors |= _prefixed(f"target{number}", own)
    if model.training is not None:
        arrays = vars(model.training)
        tensors |= _prefixed("training", {k: torch.from_numpy(v) for k, v in arrays.items()})
    description = {
        "model": "GPRegressor",
        "options": options,
        "layout": asdict(model.layout),
        "rows": model.rows,
        "noise_columns": model.noise_columns,
        "targets": [each for each, _ in described],
    }
    container.write(path, description, tensors)


def load(path: Path, template: Kernel | None) -> tuple[Regression, dict[str, Any]]:
    """The model, on the CPU, and the estimator's arguments."""
    stored, tensors = container.read(path)
    try:
        options, layout = stored["options"], stored["layout"]
        if isinstance(start := options["kernel"], dict):
            options["kernel"] = kernels.restore(start, _under("start", tensors), template)
        model = Regression(
            layout=Layout(**layout | {"columns": [Column(**each) for each in layout["columns"]]}),
            targets=[
                _restore(target, _under(f"target{number}", tensors), template)
                for number, target in enumerate(stored["targets"])
            ],
            rows=stored["rows"],
            noise_columns=stored["noise_columns"],
            training=_training(stored, _arrays_under("training", tensors)),
        )
    except (KeyError, TypeError, IndexError):
        raise container.damaged(path) from None
    return model, options


def load_evidence(path: Path) -> evidence.Evidence:
    """Just the total evidence, for which a kernel class of the user's own is not needed."""
    stored, _ = container.read(path)
    try:
        return evidence.total([evidence.from_json(each["evidence"]) for each in stored["targets"]])
    except (KeyError, TypeError):
        raise container.damaged(path) from None
