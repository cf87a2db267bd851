"""Kernels as JSON trees. A user's own class is stored by name and never imported."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from occamgp.errors import ModelFileError
from occamgp.kernels import Kernel, Stationary
from occamgp.kernels.base import Columns, Combination, Product, Sum
from occamgp.kernels.geometry import Compression, Geometry
from occamgp.kernels.parametrised import Parametrised
from occamgp.kernels.text import KINDS, NAME_OF

_COMBINATIONS: dict[str, type[Combination]] = {"sum": Sum, "product": Product}


def describe(kernel: Kernel) -> dict[str, Any]:
    """The kernel's structure; its values are in its `state_dict`."""
    geometry = {"geometry": asdict(kernel._geometry)} if isinstance(kernel, Stationary) else {}
    return _structure(kernel) | geometry


def _structure(kernel: Kernel) -> dict[str, Any]:
    if isinstance(kernel, Parametrised) and type(kernel) in NAME_OF:
        left_out = sorted(kernel._left_out)
        return {"type": NAME_OF[type(kernel)], "fixed": kernel._fixed(), "left_out": left_out}
    for name, kind in _COMBINATIONS.items():
        if isinstance(kernel, kind):
            return {"type": name, "parts": [describe(part) for part in kernel.children_in_order()]}
    if isinstance(kernel, Columns):
        return {"type": "columns", "columns": kernel.columns, "parts": [describe(kernel.kernel)]}
    return {"type": "custom", "class": type(kernel).__name__}


def _build(tree: dict[str, Any], template: Any) -> Kernel:
    kernel = _build_structure(tree, template)
    if isinstance(kernel, Stationary):
        stored = tree["geometry"]
        compressed = tuple(Compression(**each) for each in stored["compressed"])
        kernel._geometry = Geometry(tuple(stored["categorical"]), compressed)
    return kernel


def _build_structure(tree: dict[str, Any], template: Any) -> Kernel:
    kind = tree["type"]
    if kind in KINDS:
        kernel = KINDS[kind](fixed=tree["fixed"])  # type: ignore[call-arg]
        kernel._left_out = set(tree["left_out"])
        return kernel
    if kind == "columns":
        inner = template.kernel if isinstance(template, Columns) else None
        return Columns(_build(tree["parts"][0], inner), tree["columns"])
    if kind in _COMBINATIONS:
        given: list[Any] = template.children_in_order() if isinstance(template, Combination) else []
        given += [None] * len(tree["parts"])
        return _COMBINATIONS[kind](map(_build, tree["parts"], given))
    if not isinstance(template, Kernel) or type(template).__name__ != tree["class"]:
        raise ModelFileError(
            f"This model uses your own kernel class {tree['class']!r}, and model files hold no "
            "code. Open it in Python with load(path, kernel=...), giving the kernel as you gave "
            "it to the estimator."
        )
    return copy.deepcopy(template).to(device="cpu", dtype=torch.float64)


def restore(tree: dict[str, Any], values: dict[str, Tensor], template: Kernel | None) -> Kernel:
    """Rebuild a kernel, taking any class of the user's own from the same place in `template`."""
    kernel = _build(tree, template)
    slots = kernel.state_dict(keep_vars=True)
    if slots.keys() != values.keys():
        raise mismatch()
    for name, slot in slots.items():
        slot.data = values[name]  # shapes may differ: fitting gives each input a lengthscale
    return kernel


def mismatch() -> ModelFileError:
    return ModelFileError(
        "The kernel given to load() differs from the one that this model was fitted with; give it "
        "the same code and arguments."
    )
