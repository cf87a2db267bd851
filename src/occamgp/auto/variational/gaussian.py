"""The variational bounds as a `Method` for Gaussian noise."""

import math

import numpy as np

from occamgp import parameters
from occamgp.auto.budget import INTERRUPTED
from occamgp.auto.candidate import Candidate
from occamgp.auto.methods.base import Conclusion, Method, Settings
from occamgp.auto.variational.bounds import INVERSE_FREE, Bound, Collapsed
from occamgp.auto.variational.relaxed import InverseFree
from occamgp.auto.variational.schedule import Schedule
from occamgp.gp.data import Data
from occamgp.gp.model import Model

_ONE_BATCH = 32_768  # rows. M points make the noise too small by about M over this.


def bound_for(name: str, data: Data, settings: Settings) -> Bound:
    return (InverseFree if name == INVERSE_FREE else Collapsed)(data, settings)


class Variational(Method):
    """It goes on with `schedule` if given one, and else starts with `count` inducing points.

    Unless it is `thorough`, the batch starts large and grows only with the points.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        schedule: Schedule | None = None,
        count: int = 0,
        *,
        thorough: bool = True,
    ) -> None:
        super().__init__(settings)
        self._name, self._schedule, self._count = name, schedule, count
        self._thorough = thorough

    def _scheduled(self, candidate: Candidate, data: Data, *, train: bool) -> Schedule:
        bound = bound_for(self._name, data, self.settings)
        rows = 0 if self._thorough else _ONE_BATCH
        return Schedule(bound, candidate, train=train, count=self._count, rows=rows)

    def train(self, candidate: Candidate, data: Data) -> None:
        self._schedule = self._schedule or self._scheduled(candidate, data, train=True)
        self.cut_short = True
        self._schedule.grow_points()
        if self._thorough:
            self._schedule.grow_batch()
        self.cut_short = self._schedule.cut_short

    def conclude(self, model: Model) -> Conclusion:
        if (schedule := self._schedule) is None:
            kernel = model.tiles.kernel
            own = parameters.flatten(parameters.trainable(kernel))
            point = np.concatenate([own, model.noise_shape, [math.log(model.noise_variance)]])
            schedule = self._scheduled(
                Candidate(kernel, point, (point, point)), model.data, train=False
            )
            if self.budget.refusal != INTERRUPTED:
                schedule.run()
        best = schedule.salvage()
        (posterior,) = best.posteriors
        return Conclusion(
            best.evidence, posterior, len(posterior.inputs), jitter=best.jitter, left=schedule.left
        )
