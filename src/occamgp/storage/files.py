"""Saving and opening a model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from occamgp import evidence
from occamgp.errors import InputError
from occamgp.invariance.model import InvariantModel
from occamgp.kernels import Kernel
from occamgp.likelihoods import Likelihood
from occamgp.likelihoods.named import name_of
from occamgp.storage import (
    classification,
    container,
    deep,
    invariant,
    kernels,
    likelihoods,
    regression,
)
from occamgp.storage.model import AnyModel, Regression
from occamgp.storage.parts import Templates, Tensors, prefixed, restore_layout, under

_RESTORE: dict[str, Any] = {
    "GPRegressor": regression.restore,
    "GPClassifier": classification.restore,
}


def save(path: Path, model: AnyModel, options: dict[str, Any]) -> None:
    """`options` are the estimator's own arguments."""
    tensors: Tensors = {}
    if isinstance(start := options["kernel"], Kernel):
        options = options | {"kernel": kernels.describe(start)}
        tensors |= prefixed("start", start.state_dict())
    if isinstance(given := options["likelihood"], Likelihood):
        options = options | {"likelihood": None if likelihoods.is_own(given) else name_of(given)}
    description = {"options": options, "layout": asdict(model.layout), "rows": model.rows}
    if isinstance(model, Regression):
        described = [regression.describe_target(target) for target in model.targets]
        description |= {"model": "GPRegressor", "noise_columns": model.noise_columns}
    else:
        described = [classification.describe_target(target) for target in model.targets]
        description["model"] = "GPClassifier"
    for number, (_, own) in enumerate(described):
        tensors |= prefixed(f"target{number}", own)
    if model.training is not None:
        arrays = vars(model.training)
        tensors |= prefixed("training", {k: torch.from_numpy(v) for k, v in arrays.items()})
    container.write(path, description | {"targets": [each for each, _ in described]}, tensors)


def load(
    path: Path, templates: Templates
) -> tuple[AnyModel | InvariantModel | deep.DeepModel, dict[str, Any]]:
    """The model, on the CPU, and the estimator's arguments."""
    stored, tensors = container.read(path)
    try:
        if stored["model"] in invariant.KINDS:
            return invariant.restore(stored, tensors, templates.transforms)
        options = stored["options"]
        if stored["model"] in deep.KINDS:
            return deep.restore(stored, tensors), options
        if isinstance(start := options["kernel"], dict):
            options["kernel"] = kernels.restore(start, under("start", tensors), templates.kernel)
        if options.get("likelihood", "") is None:
            options["likelihood"] = templates.likelihood
        restore = _RESTORE[stored["model"]]
        return restore(stored, tensors, restore_layout(stored), templates), options
    except InputError:
        raise
    except (KeyError, TypeError, IndexError, ValueError):
        raise container.damaged(path) from None


def load_evidence(path: Path) -> evidence.Evidence:
    """Just the total evidence, for which a class of the user's own is not needed."""
    stored, _ = container.read(path)
    try:
        return evidence.total([evidence.from_json(each["evidence"]) for each in stored["targets"]])
    except (KeyError, TypeError):
        raise container.damaged(path) from None
