"""A caller's images, signals or rows, checked and laid out as planes (N, C, H, W)."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.errors import InputError, warn
from occamgp.invariance.embedding import precision_for
from occamgp.runtime.threads import chunks

# The base kernel sees a few dozen coordinates of an image, which more pixels would not change.
_MOST_PIXELS, _SHORTEST_SHRUNK = 48 * 48, 32
_LARGEST = 1e15  # whose square single precision can hold
_FORMS = "images (N, H, W) or (N, H, W, C), or signals or rows (N, L)"
# How many times wider or narrower the values of many new images, and of few, may spread unwarned.
_OTHER_UNITS, _FEW = (2.5, 30.0), 16


def as_array(X: Any) -> NDArray[Any]:
    """Numbers (N, ...) in their own type, which for bytes saves much memory."""
    if isinstance(X, Tensor):
        X = X.detach().cpu()
        X = (X.float() if X.dtype == torch.bfloat16 else X).numpy()
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.float64), np.nan)
    try:
        array = np.asarray(X)
        array = array.astype(np.float64) if array.dtype.kind == "O" and array.ndim else array
    except (TypeError, ValueError):
        sizes = _sizes(X)
        raise InputError(
            f"X must hold numbers, as {_FORMS}, all of one size{sizes}; resize or convert them."
        ) from None
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3, 4) or 0 in array.shape[1:]:
        given = f"{array.dtype} of shape {array.shape}" if array.ndim else type(X).__name__
        raise InputError(f"X must hold real numbers, as {_FORMS}; got {given}.")
    if array.dtype.itemsize > 1:
        for rows in chunks(len(array), 4096):
            part = array[rows].reshape(len(array[rows]), -1).astype(np.float64)
            for row in np.flatnonzero(~(np.abs(part) <= _LARGEST).all(axis=1))[:1]:
                raise InputError(
                    f"X[{rows.start + row}] holds NaN, an infinity or a number beyond "
                    f"{_LARGEST:g}; leave it out, or fill in or rescale its values."
                )
    return array


def column_names(X: Any) -> list[str] | None:
    """Those of a frame, unless they only count its columns."""
    names = list(getattr(X, "columns", ()))
    return None if names == list(range(len(names))) else list(map(str, names))


def _sizes(X: Any) -> str:
    try:
        shapes = [np.shape(each) for each in X]
        other = next(i for i, shape in enumerate(shapes) if shape != shapes[0])
    except (TypeError, ValueError, StopIteration):
        return ""
    return f", but X[0] has shape {shapes[0]} and X[{other}] has {shapes[other]}"


def spread_in(array: NDArray[Any]) -> float:
    """The range of the values that most of the inputs stay within."""
    some = array[:: 1 + len(array) // 256].reshape(-1, math.prod(array.shape[1:]))
    if not len(some):
        return 0.0
    return float(
        np.quantile(some.max(axis=1) * 1.0, 0.9) - np.quantile(some.min(axis=1) * 1.0, 0.1)
    )


@dataclass(frozen=True)
class Form:
    """`shape` is that of one input. `spread` is about the range of the values that were fitted.

    `names` are those of a frame's columns.
    """

    shape: tuple[int, ...]
    spread: float = 0.0
    names: list[str] | None = None

    @staticmethod
    def has_channels_first(array: NDArray[Any]) -> bool:
        return array.ndim == 4 and array.shape[1] in (1, 3, 4) and array.shape[3] > 4

    @staticmethod
    def of(array: NDArray[Any], names: list[str] | None = None) -> "Form":
        if Form.has_channels_first(array):
            raise InputError(
                f"X has shape {array.shape}, which looks like (N, C, H, W); put the channels last, "
                "as with np.moveaxis(X, 1, -1) or X.permute(0, 2, 3, 1)."
            )
        return Form(array.shape[1:], spread_in(array), names)

    @property
    def is_flat(self) -> bool:
        return len(self.shape) == 1

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return (1, self.shape[0]) if self.is_flat else (self.shape[0], self.shape[1])

    @property
    def working_size(self) -> tuple[int, int]:
        height, width = self.size
        factor = max(math.sqrt(_MOST_PIXELS / (height * width)), _SHORTEST_SHRUNK / min(self.size))
        return (round(height * factor), round(width * factor)) if factor < 1 else self.size

    @property
    def noun(self) -> str:
        return "row" if self.is_flat else "image"

    def planes(self, array: NDArray[Any]) -> Tensor:
        """(N, C, H, W) at the working size, as a copy. Bytes stay bytes unless they are shrunk."""
        channels, shrunk = math.prod(self.shape[2:]), self.working_size != self.size
        kind = torch.float64 if self.is_flat else precision_for(math.prod(self.shape))
        kind = torch.uint8 if array.dtype == np.uint8 and not shrunk else kind
        found = torch.empty(len(array), channels, *self.working_size, dtype=kind)
        for rows in chunks(len(array), 1 + 2**22 // math.prod(self.shape)):
            part = torch.from_numpy(array[rows].astype(found.numpy().dtype, order="C"))
            part = part.view(-1, *self.size, channels).permute(0, 3, 1, 2)
            if shrunk:
                resize = torch.nn.functional.interpolate
                part = resize(part, self.working_size, mode="bilinear", antialias=True)
            found[rows] = part
        return found

    def _in_order(self, X: Any) -> Any:
        """A frame's columns go by name if the training data had names, and else by position."""
        if (given := column_names(X)) == self.names:
            return X
        if given is None or self.names is None:
            warn(
                f"Only the {'new' if given else 'training'} X has column names, so its columns "
                "are matched by position."
            )
            return X
        counts, labels = Counter(given), dict(zip(given, X.columns, strict=True))
        for name in (name for name in self.names if counts[name] != 1):
            raise InputError(
                f"X has {counts[name] or 'no'} columns named {name!r}; give each column that the "
                "model was fitted on once."
            )
        return X[[labels[name] for name in self.names]]

    def new_planes(self, X: Any) -> Tensor:
        """As `planes`, for inputs that must be like those that were fitted."""
        array = as_array(self._in_order(X))
        if self.shape not in (array.shape[1:], (*array.shape[1:], 1)) and (
            array.shape[1:] != (*self.shape, 1)
        ):
            if array.shape == self.shape:
                raise InputError(f"X is a single {self.noun}, not a batch of them; use X[None].")
            raise InputError(
                f"The model was fitted to {self.noun}s of shape {self.shape}, but X has shape "
                f"{array.shape}; give (N, {', '.join(map(str, self.shape))})."
            )
        spreads = spread_in(array), self.spread
        if not self.is_flat and 0 < _OTHER_UNITS[len(array) < _FEW] * min(spreads) < max(spreads):
            warn(
                f"The values in X span {spreads[0]:.3g}, and those that were fitted about "
                f"{spreads[1]:.3g}; scale both alike."
            )
        return self.planes(array)
