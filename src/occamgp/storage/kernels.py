"""Kernels as trees. A user's own class is stored by name, and never imported."""

import copy
from typing import Any

import torch

from occamgp.kernels import Kernel, Linear, Season, Stationary
from occamgp.kernels.base import Columns, Combination, Product, Sum
from occamgp.kernels.parametrised import Parametrised
from occamgp.kernels.text import NAME_OF, STORED
from occamgp.storage.own_code import differs, lacks_code

_COMBINATIONS: dict[str, type[Combination]] = {"sum": Sum, "product": Product}
_OF_SEASONS = "harmonics", "clock", "weekends"


def describe(kernel: Kernel) -> dict[str, Any]:
    for name, kind in _COMBINATIONS.items():
        if isinstance(kernel, kind):
            return {"type": name, "parts": [describe(part) for part in kernel.children_in_order()]}
    if isinstance(kernel, Columns):
        return {"type": "columns", "columns": kernel.columns, "parts": [describe(kernel.kernel)]}
    found: dict[str, Any] = {"type": "custom", "class": type(kernel).__name__}
    if isinstance(kernel, Parametrised) and type(kernel) in NAME_OF:
        left_out = sorted(kernel.left_out)
        found = {"type": NAME_OF[type(kernel)], "fixed": kernel.fixed_names(), "left_out": left_out}
    if isinstance(kernel, Stationary):
        found["geometry"] = kernel.geometry
    if type(kernel) is Season:
        found["options"] = {name: getattr(kernel, name) for name in _OF_SEASONS}
    return found | {"values": {_key(name): value for name, value in kernel.state_dict().items()}}


def _key(name: str) -> str:
    return "origin" if name == "_origin" else name


def restore(tree: dict[str, Any], template: Any) -> Kernel:
    """Any class of the user's own is taken from the same place in the `template`."""
    if (kind := tree["type"]) == "columns":
        inner = template.kernel if isinstance(template, Columns) else None
        return Columns(restore(tree["parts"][0], inner), tree["columns"])
    if kind in _COMBINATIONS:
        given: list[Any] = template.children_in_order() if isinstance(template, Combination) else []
        given += [None] * len(tree["parts"])
        return _COMBINATIONS[kind](map(restore, tree["parts"], given))
    kernel = _own(tree["class"], template) if kind == "custom" else _built_in(tree)
    if isinstance(kernel, Stationary):
        kernel.geometry = tree["geometry"]
        if kernel.geometry.plane:
            kernel.tilt(kernel.geometry.plane)
    if type(kernel) is Linear:
        kernel.limits = tree["values"].get("limits")
    slots = {_key(name): slot for name, slot in kernel.state_dict(keep_vars=True).items()}
    if slots.keys() != tree["values"].keys():
        raise differs("kernel")
    for name, slot in slots.items():
        slot.data = tree["values"][name]  # shapes may differ: a fit gives each input a lengthscale
    return kernel


def _built_in(tree: dict[str, Any]) -> Kernel:
    options = {name: tree["options"][name] for name in _OF_SEASONS if "options" in tree}
    kernel = STORED[tree["type"]](fixed=tree["fixed"], **options)
    kernel.left_out = set(tree["left_out"])
    return kernel


def _own(name: str, template: Any) -> Kernel:
    if not isinstance(template, Kernel) or type(template).__name__ != name:
        raise lacks_code("kernel", f"kernel class {name!r}")
    return copy.deepcopy(template).to(device="cpu", dtype=torch.float64)
