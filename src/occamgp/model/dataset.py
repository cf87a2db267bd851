"""Training rows, with equal inputs merged.

Rows at one input with targets y_i and noise variances s v_i say the same of the function as one
row with their precision-weighted mean and noise s / sum(1 / v_i). The rest of their evidence
depends only on s and on their scatter about that mean.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from occamgp.conditions import WEIGHT, Conditions
from occamgp.kernels.geometry import Geometry
from occamgp.parameters import Vector

_PER_ROW = ("inputs", "noise_features", "targets", "counts", "precisions", "scatter", "log_volume")
_MOST_KEPT = 2**21  # numbers


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Distinct inputs in random order.

    Attributes:
        inputs, noise_features: (N, D), and (N, Q) for a `NoiseForm`.
        targets: (N,) the weighted mean target at each input.
        counts, precisions: (N,) how many rows each stands for, and their sum of 1 / v.
        scatter: (N,) their sum of (y - mean)^2 / v.
        log_volume: (N,) their sum of log v, plus the log precision.
        centre: (D,) a point amid the inputs.
        rows: The number of rows before merging.
        offsets: (N,) the mean's, unless they are zero or have been taken off the targets.
        conditions: Those that a likelihood other than the Gaussian may see.
        classes: Whether the targets are the numbers of classes.
        room: The bytes that a memory limit leaves for the algebra on them.
    """

    inputs: Tensor
    noise_features: Tensor
    targets: Tensor
    counts: Tensor
    precisions: Tensor
    scatter: Tensor
    log_volume: Tensor
    centre: Tensor
    rows: int
    offsets: Tensor | None = None
    conditions: Conditions = field(default_factory=Conditions)
    classes: bool = False
    room: float = math.inf

    def __len__(self) -> int:
        return len(self.inputs)

    def coordinates(self, geometry: Geometry) -> Tensor:
        """The last are kept unless they are large, as each step of an optimiser asks for them."""
        kept: tuple[Geometry, Tensor] | None = self.__dict__.get("_coordinates")
        if kept is None or kept[0] != geometry:
            kept = geometry, geometry.coordinates(self.inputs)
            self.__dict__["_coordinates"] = kept if self.inputs.numel() <= _MOST_KEPT else None
        return kept[1]

    def sample(self, size: int) -> "Dataset":
        """A random `size` of the distinct inputs, with all their rows."""
        return self.take(slice(size))

    def take(self, which: slice | Tensor) -> "Dataset":
        parts = {name: getattr(self, name)[which] for name in _PER_ROW}
        parts["offsets"] = None if self.offsets is None else self.offsets[which]
        parts["conditions"] = self.conditions[
            which if isinstance(which, slice) else which.cpu().numpy()
        ]
        weighted = WEIGHT in self.conditions.columns
        rows = len(parts["counts"]) if weighted else round(float(parts["counts"].sum()))
        return replace(self, rows=rows, **parts)

    def weighted(self, weights: Tensor) -> "Dataset":
        """As if each input's rows were there `weights` (N,) times."""
        parts = {
            name: getattr(self, name) * weights for name in ("counts", "precisions", "scatter")
        }
        log_volume = weights * (self.log_volume - self.precisions.log()) + parts["precisions"].log()
        return replace(
            self, rows=round(float(parts["counts"].sum())), log_volume=log_volume, **parts
        )


def unmerged(
    inputs: Vector,
    targets: Vector,
    device: torch.device,
    offsets: Vector | None = None,
    conditions: Conditions | None = None,
) -> Dataset:
    """Rows as they are and in this order, for a likelihood under which they do not merge."""
    x, y = (torch.from_numpy(each).to(device) for each in (inputs, targets))
    ones, zeros, conditions = torch.ones_like(y), torch.zeros_like(y), conditions or Conditions()
    return Dataset(
        inputs=x,
        noise_features=x[:, :0],
        targets=y,
        counts=y.new_tensor(conditions.get(WEIGHT, len(y))),
        conditions=conditions,
        precisions=ones,
        scatter=zeros,
        log_volume=zeros,
        centre=x.new_tensor(np.median(inputs[:4096], axis=0)),
        rows=len(y),
        offsets=None if offsets is None else y.new_tensor(offsets),
    )


def sorted_rows(keys: Vector) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """The rows' lexicographic order, and in that order which differ from the one before."""
    order = np.argsort(keys[:, 0], kind="stable")
    is_first = np.append(True, np.diff(keys[order, 0]) != 0)
    # Only the rows that tie in the first column need the others.
    tied = np.flatnonzero(~is_first | np.append(~is_first[1:], False))
    order[tied] = order[tied][np.lexsort(keys[order[tied]].T[::-1])]
    keys = keys[order[tied]]
    is_first[tied[1:]] = (keys[1:] != keys[:-1]).any(axis=1)
    return order, is_first


class Groups:
    """The rows that share an input. What it merges does not depend on the order of the rows.

    `relative_noise` (N,) is v, and of the `noise_features` (N, Q) the first `gaps` count as inputs.
    `group` (N,) is each row's place among the merged ones.
    """

    def __init__(
        self,
        inputs: Vector,
        seed: int,
        device: torch.device,
        *,
        relative_noise: Vector | None = None,
        noise_features: Vector | None = None,
        gaps: int = 0,
    ) -> None:
        features = np.empty((len(inputs), 0)) if noise_features is None else noise_features
        keys = np.hstack([inputs, features[:, :gaps]]) if gaps else inputs
        order, is_first = sorted_rows(keys)
        shuffle = np.random.default_rng(seed).permutation(int(is_first.sum()))
        self.group = np.empty(len(inputs), dtype=np.intp)
        self.group[order] = np.argsort(shuffle)[np.cumsum(is_first) - 1]
        self._device = device
        self._relative = np.ones(len(inputs)) if relative_noise is None else relative_noise
        firsts = order[is_first][shuffle]
        self._inputs, self._features = self._tensor(inputs[firsts]), self._tensor(features[firsts])
        self._centre = self._tensor(np.median(inputs[firsts], axis=0))

    def _tensor(self, array: Vector) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array, np.float64)).to(self._device)

    def merge(self, targets: Vector) -> Dataset:
        """The data for one target (N,) per row."""
        order = np.lexsort([self._relative, targets]) if len(self._inputs) < len(targets) else ...
        group, targets, relative = self.group[order], targets[order], self._relative[order]

        def total(values: Vector) -> Vector:
            return np.bincount(group, weights=values).astype(np.float64)

        counts, precisions = total(np.ones(len(group))), total(1 / relative)
        # Measured from one of the group's own targets, so that equal ones leave no scatter.
        origins = np.empty(len(counts))
        origins[group] = targets
        means = origins + total((targets - origins[group]) / relative) / precisions
        return Dataset(
            inputs=self._inputs,
            noise_features=self._features,
            targets=self._tensor(means),
            counts=self._tensor(counts),
            precisions=self._tensor(precisions),
            scatter=self._tensor(total((targets - means[group]) ** 2 / relative)),
            log_volume=self._tensor(total(np.log(relative)) + np.log(precisions)),
            centre=self._centre,
            rows=len(targets),
        )
