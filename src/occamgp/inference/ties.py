"""What keeps many hyperparameters from overfitting: ties between them, and a penalty.

Both shape training only. The evidence reported is always that at the fitted values.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from occamgp.algebra.finite import FiniteGP
from occamgp.model.priors import Hyperprior
from occamgp.numerics.optimise import Evaluation
from occamgp.parameters import Vector

_LARGEST_CURVATURE = 600  # parameters; beyond that it costs more than the steps that it saves
_UNLIKE = 2.0  # by which the prior of a lengthscale that was picked from many is wider
_CURVE_PENALTY = 2.5  # nats per e-fold of a curve's squared size: half of five free parameters


@dataclass(frozen=True, eq=False)
class Ties:
    """Parameters with equal `labels` (P,) move together, each at its own `offset` (P,).

    A unit of a free parameter moves each by its entry of `steps`.
    """

    labels: NDArray[np.intp]
    offset: Vector
    steps: Vector | float = 1.0

    @cached_property
    def _group(self) -> NDArray[np.intp]:
        return np.unique(self.labels, return_inverse=True)[1]

    def expand(self, free: Vector) -> Vector:
        return self.offset + self.steps * free[..., self._group]

    def reduce(self, point: Vector) -> Vector:
        return np.bincount(self._group, (point - self.offset) / self.steps) / np.bincount(
            self._group
        )

    def reduce_bounds(self, low: Vector, high: Vector) -> tuple[Vector, Vector]:
        lowest, highest = (np.full(self._group.max() + 1, end) for end in (-np.inf, np.inf))
        np.maximum.at(lowest, self._group, (low - self.offset) / self.steps)
        np.minimum.at(highest, self._group, (high - self.offset) / self.steps)
        return lowest, highest

    def reduce_prior(self, prior: Hyperprior) -> Hyperprior:
        """Where some inputs share a lengthscale, the others are unlike them, and share no level."""
        if self._group.max() + 1 == len(self.labels):
            order, steps = np.argsort(self._group), self.steps * np.ones(len(self.labels))
            levels = (prior.levels / steps[:, None])[order]
            spread = (prior.spread / steps)[order]
            return Hyperprior(self.reduce(prior.centre), spread, levels, prior.powers[order])
        spread = np.where(prior.levels.any(axis=1), _UNLIKE, 1.0) * prior.deviations / self.steps
        spread = np.bincount(self._group, spread) / np.bincount(self._group)
        none = np.zeros((len(spread), 0))
        return Hyperprior(self.reduce(prior.centre), spread, none, np.zeros(len(spread)))

    def reduce_evaluation(self, whole: Evaluation) -> Evaluation:
        count, curvature = len(self.labels), whole.curvature
        summing = csr_array((self.steps * np.ones(count), (self._group, np.arange(count))))
        if curvature is None or count > _LARGEST_CURVATURE:
            return Evaluation(whole.value, summing @ whole.gradient)
        return Evaluation(
            whole.value, summing @ whole.gradient, lambda: summing @ (summing @ curvature()).T
        )


def curve_penalty(curves: Vector, counts: tuple[int, ...], rows: int) -> tuple[float, Vector]:
    """For noise curves with so many coefficients each: the nats, and their slopes over them."""
    owner, information = np.repeat(np.arange(len(counts)), counts), rows / 2
    squared = information * np.bincount(owner, curves**2)
    stiffness = 2 * _CURVE_PENALTY * information / (1 + squared[owner])
    return _CURVE_PENALTY * float(np.log1p(squared).sum()), stiffness


def penalised(evaluation: Evaluation, point: Vector, model: FiniteGP, rows: int = 0) -> Evaluation:
    """Less the Occam factor of each input's noise curve, so that only a clear one leaves zero.

    That is about (k / 2) log(1 + |b|^2 / its sampling variance) for k coefficients b. Exact copies
    of a row also lose their say, or a curve would dive to the floor wherever there are some.
    `rows` is how many were evaluated, if the model holds only a sample of them.
    """
    data, form = model.data, model.gp.noise.form
    if not any(counts := form.curves):
        return evaluation
    span, stiffness = slice(-1 - sum(counts), -1), np.zeros(len(point))
    penalty, stiffness[span] = curve_penalty(point[span], counts, rows or data.rows)
    value = evaluation.value - penalty
    gradient, curvature = evaluation.gradient - stiffness * point, evaluation.curvature

    copies = 0.5 * (data.counts - 1) * (data.scatter == 0)
    value += float(copies @ (model.levels / form.floor).log())
    gradient[-model.noise_slopes.shape[1] :] += model.by_noise(copies)
    return Evaluation(
        value, gradient, None if curvature is None else lambda: curvature() + np.diag(stiffness)
    )
