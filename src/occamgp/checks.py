"""Checks on simple arguments, whose errors name the argument and what it must be."""

import difflib
import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from occamgp.errors import InputError
from occamgp.parameters import Vector


def one_of(option: str, value: Any, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(map(repr, choices))
    raise InputError(f"Unknown {option} {value!r}; choose from {listed}.{hint}")


def positive(option: str, value: Any, unit: str) -> float:
    if isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{option} must be a positive, finite number ({unit}); got {value!r}.")
    return float(value)


def switch(option: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{option} must be True or False; got {value!r}.")
    return bool(value)


def probabilities(option: str, value: Any) -> Vector:
    """One number, or a list of them."""
    found = np.asarray(value)
    if (
        found.dtype.kind != "f"
        or found.ndim > 1
        or not (found.size and np.all((found > 0) & (found < 1)))
    ):
        raise InputError(f"{option} must lie strictly between 0 and 1; got {value!r}.")
    return found.astype(np.float64)


def share(option: str, value: Any) -> float:
    if probabilities(option, value).ndim:
        raise InputError(f"{option} must be one number between 0 and 1; got {value!r}.")
    return float(value)


def count(option: str, value: Any, *, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{option} must be a whole number from {least} up; got {value!r}.")
    return int(value)


def interval_ends(level: Any) -> Vector:
    """The probabilities below the two ends of a central interval."""
    half = share("level", level) / 2
    return np.array([0.5 - half, 0.5 + half])


def seed_from(random_state: Any) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(4), "little")
    return count("random_state", random_state, least=0)


def position(what: str, given: Any, names: Sequence[str]) -> int:
    if not isinstance(given, Integral):
        return names.index(one_of(what, given, names))
    if not 0 <= int(given) < len(names):
        raise InputError(f"There is no {what} {given}; positions run from 0 to {len(names) - 1}.")
    return int(given)
