"""The prior of a GP's hyperparameters: normal, in the logarithms of those that are positive."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from occamgp.parameters import ParameterRange, Vector

_UNKNOWN_SCALE = 10.0  # times its start, or 1: the spread of a parameter that has no limits


@dataclass(frozen=True, eq=False)
class Hyperprior:
    """Each is its `centre`, plus its `spread` times a normal of its own, plus a shared one.

    Attributes:
        centre, spread: (P,). An infinite spread leaves that parameter out.
        levels: (P, G) the standard deviations of shifts that groups of them share.
        powers: (P,) as in `ParameterRange`.
    """

    centre: Vector
    spread: Vector
    levels: Vector
    powers: Vector

    @classmethod
    def of(cls, ranges: Sequence[ParameterRange]) -> Self:
        def spread(each: ParameterRange) -> Vector:
            width, vague = each.high - each.low, _UNKNOWN_SCALE * np.maximum(1, np.abs(each.usual))
            found = (
                np.where(np.isfinite(width), width / 4, vague)
                if each.spread is None
                else each.spread
            )
            return np.where(width > 0, found, np.inf)

        spreads = np.concatenate(list(map(spread, ranges)))
        owners = np.repeat(np.arange(len(ranges)), [len(each.usual) for each in ranges])
        shared = [i for i, each in enumerate(ranges) if each.level]
        levels = (owners[:, None] == shared) * [ranges[i].level for i in shared]
        if related := [i for i, each in enumerate(ranges) if each.relevance]:
            columns = np.concatenate([np.asarray(ranges[i].columns) for i in related])
            by_input = np.zeros((len(spreads), columns.max() + 1))
            rows = np.flatnonzero(np.isin(owners, related))
            by_input[rows, columns] = [ranges[i].relevance / ranges[i].power for i in owners[rows]]
            levels = np.hstack([levels, by_input])
        if any(scales := [each.scale for each in ranges]):
            levels = np.column_stack([levels, np.array(scales)[owners]])
        centres = [each.usual if each.centre is None else each.centre for each in ranges]
        levels, powers = levels * np.isfinite(spreads)[:, None], [each.power for each in ranges]
        return cls(np.concatenate(centres), spreads, levels, np.array(powers)[owners])

    def of_some(self, which: NDArray[np.bool_]) -> "Hyperprior":
        return Hyperprior(
            self.centre[which], self.spread[which], self.levels[which], self.powers[which]
        )

    @property
    def deviations(self) -> Vector:
        """(P,) of each by itself."""
        return np.asarray(np.sqrt(self.spread**2 + np.square(self.levels).sum(axis=1)))

    @cached_property
    def _shrinkage(self) -> Vector:
        """(P, G) S for which the precision is diag(1 / spread^2) - S S', by Woodbury's identity."""
        weighted = self.levels / self.spread[:, None] ** 2
        inner = np.eye(weighted.shape[1]) + self.levels.T @ weighted
        if np.count_nonzero(inner) == len(inner):  # the inverse-free method must not factorise
            return np.asarray(weighted / np.sqrt(inner.diagonal()))
        return np.linalg.solve(np.linalg.cholesky(inner), weighted.T).T

    def gradient(self, points: Vector) -> Vector:
        """Of the log density, at points (..., P)."""
        steps = points - self.centre
        return np.asarray(steps @ self._shrinkage @ self._shrinkage.T - steps / self.spread**2)

    def log_ratio(self, points: Vector) -> Any:
        """The log density at points (..., P), less that at the centre."""
        return 0.5 * np.sum((points - self.centre) * self.gradient(points), axis=-1)

    def precision(self) -> Vector:
        return np.diag(self.spread**-2.0) - self._shrinkage @ self._shrinkage.T

    def covariance(self) -> Vector:
        return np.diag(self.spread**2) + self.levels @ self.levels.T

    def log_mass(self, low: Vector, high: Vector) -> float:
        """Between these limits, which are far out for any parameters that share a level."""
        inside = np.diff(ndtr((np.array([low, high]) - self.centre) / self.deviations), axis=0)
        return float(np.log(inside.clip(min=1e-300)).sum())
