"""A transformation is a differentiable function of its ranges and of noise that ignores them."""

import inspect
import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from occamgp.errors import InputError

_STEPS = 8  # in a limit, where a transformation names no step of its own


class Range(NamedTuple):
    """A half-range. `step` is a change that the images begin to show; `given` may be None.

    `least` is above 0 only for a setting that shapes another range, such as a width.
    """

    name: str
    limit: float
    step: float
    given: float | None
    fixed: bool
    least: float = 0.0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class Transform:
    """Subclasses set `limits`, the widest half-range of each amount, and define `forward`.

    Each amount is drawn uniformly between minus and plus its half-range.

    Args:
        ranges: Half-ranges by name, for fitting to start from. 0 turns one off.
        fixed: The names of those that fitting must not change, or True for all. A fixed range that
            is not given is off.
    """

    limits: ClassVar[dict[str, float]] = {}
    _steps: ClassVar[dict[str, float]] = {}
    _least: ClassVar[dict[str, float]] = {}
    _given: dict[str, float] = {}  # noqa: RUF012  (replaced, never changed)
    _fixed: tuple[str, ...] = ()

    def __init__(self, *, fixed: bool | str | Iterable[str] = (), **ranges: float) -> None:
        if isinstance(fixed, bool):
            fixed = list(self.limits) if fixed else []
        self._fixed = (fixed,) if isinstance(fixed, str) else tuple(fixed)
        for name in [*ranges, *self._fixed]:
            if name not in self.limits:
                known = ", ".join(map(repr, self.limits))
                raise InputError(f"{type(self).__name__} has no range {name!r}; it has {known}.")
        for name, value in ranges.items():
            least, limit = self._least.get(name, 0.0), self.limits[name]
            if not (_is_number(value) and least <= value <= limit):
                unit = " radians" * (name in ("rotation", "shear"))
                raise InputError(
                    f"{name} must be a number from {least:g} to {limit:.6g}{unit}; got {value!r}."
                )
        self._given = {name: float(value) for name, value in ranges.items()}

    def forward(self, images: Tensor, *arguments: Any, **amounts: Any) -> Tensor:
        """Images (B, C, H, W), changed by amounts (B, 1, 1, 1) that come by name."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(images, ...).")

    def search_ranges(self) -> list[Range]:
        found = []
        for name, limit in self.limits.items():
            given, least = self._given.get(name), self._least.get(name, 0.0)
            step, fixed = self._steps.get(name, limit / _STEPS), name in self._fixed or given == 0
            found.append(Range(name, float(limit), step, given, fixed, least))
        return found

    def range_arguments(self) -> dict[str, Any]:
        """The half-ranges that it was given, and the names of those that are `fixed`."""
        return {"ranges": self._given, "fixed": self._fixed}

    def set_range_arguments(self, ranges: dict[str, float], fixed: Iterable[str]) -> None:
        self._given, self._fixed = ranges, tuple(fixed)

    def noise_size(self) -> int:
        return len(self.limits)

    def _amounts(self, ranges: Tensor, noise: Tensor) -> dict[str, Tensor]:
        columns = (ranges * noise).T[:, :, None, None, None]
        return dict(zip(self.limits, columns, strict=True))

    def transformed(self, images: Tensor, ranges: Tensor, noise: Tensor) -> Tensor:
        """`noise` is uniform in (-1, 1): a line for each image, or one line for them all."""
        amounts = self._amounts(ranges, noise.expand(len(images), -1))
        changed = self.forward(images.clone(), **amounts)  # a copy, should it work in place
        if not isinstance(changed, Tensor) or changed.shape != images.shape:
            raise InputError(
                f"{type(self).__name__}.forward must return a tensor of the images' own shape, "
                f"here {tuple(images.shape)}."
            )
        return changed.to(images.dtype)

    def __repr__(self) -> str:
        parts = [f"{name}={value:.4g}" for name, value in self._given.items()]
        if self._fixed:
            parts.append(f"fixed={set(self._fixed) == set(self.limits) or list(self._fixed)}")
        return f"{type(self).__name__}({', '.join(parts)})"


class BuiltIn(Transform):
    """Takes amounts (1, 1, 1, 1) too, which is much quicker, and never changes its input."""

    def transformed(self, images: Tensor, ranges: Tensor, noise: Tensor) -> Tensor:
        return self.forward(images, **self._amounts(ranges, noise))


def _takes(part: Transform, names: list[str]) -> bool:
    try:
        inspect.signature(part.forward).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return type(part).forward is not Transform.forward


class Chain:
    """Transformations in turn, with all their ranges in one vector and their noise in one line."""

    def __init__(self, parts: Sequence[Transform]) -> None:
        self.parts = list(parts)
        for part in self.parts:
            name, limits = type(part).__name__, part.limits
            usable = isinstance(limits, dict) and all(map(_is_number, limits.values()))
            if not (usable and limits and min(limits.values()) > 0):
                raise InputError(
                    f"{name}.limits must be a dict from the name of each amount to its widest "
                    "half-range, a positive number."
                )
            if not _takes(part, list(limits)):
                raise InputError(f"{name} must define forward(self, images, {', '.join(limits)}).")
        self.ranges = [each for part in self.parts for each in part.search_ranges()]
        self.names = [each.name for each in self.ranges]
        for name in (name for name in self.names if self.names.count(name) > 1):
            raise InputError(f"Two of the transforms have a range {name!r}; leave one out.")
        self.noise_size = sum(part.noise_size() for part in self.parts)

    def noise_ranges(self) -> list[int | None]:
        """For each entry of the noise, the range that it multiplies; None within a random field."""
        found: list[int | None] = []
        for part in self.parts:
            own = part.noise_size() == len(part.limits)
            found += map(self.names.index, part.limits) if own else [None] * part.noise_size()
        return found

    def apply(self, images: Tensor, ranges: Tensor, noise: Tensor) -> Tensor:
        """Images (B, C, H, W) under ranges (K,) and noise (B or 1, `noise_size`)."""
        if not self.parts:
            return images
        own_ranges = torch.split(ranges.to(images), [len(part.limits) for part in self.parts])
        own_noise = torch.split(noise.to(images), [part.noise_size() for part in self.parts], 1)
        for part, widths, draws in zip(self.parts, own_ranges, own_noise, strict=True):
            images = part.transformed(images, widths, draws)
        return images
