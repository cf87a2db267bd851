"""A `Pilot` that goes by a Kalman filter."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from occamgp.algebra import leave_one_out, state_space
from occamgp.algebra.finite import FiniteGP
from occamgp.algebra.systems import System
from occamgp.inference import costs
from occamgp.inference.state_space import StateSpace
from occamgp.kernels import (
    Kernel,
)
from occamgp.model.dataset import Dataset
from occamgp.selection.occam import occam_penalty
from occamgp.selection.pilot import Pilot


class SeriesPilot(Pilot):
    """Of a kernel that has states in time, and so exact at any length."""

    @cached_property
    def system(self) -> System:
        return System(self.candidate.template.covariance, self.task.data.inputs.numpy())

    @cached_property
    def _inference(self) -> StateSpace:
        return StateSpace(self.task.data, self.run, self.system).on_training_rows(self.candidate.gp)

    @property
    def _is_exact(self) -> bool:
        return True

    @property
    def training_data(self) -> Dataset:
        return self._inference.data

    def optimise(self, most: int = 100) -> None:
        self._inference.optimise(self.candidate, most)

    def trained(self) -> Pilot:
        self.optimise(self.run.policy.glance)
        return self

    def whitener(self) -> Callable[[Tensor], Tensor]:
        if len(self.task.data) <= self.run.policy.pilot_exactly_up_to:
            return super().whitener()
        given = self.system, self.candidate.point[None], self.model.noise.numpy()[None]

        def whiten(targets: Tensor) -> Tensor:
            errors, variances = state_space.innovations(*given, targets.numpy()[:, None])
            return torch.from_numpy(errors[0, :, 0] / np.sqrt(variances[0]))

        return whiten

    def evidence(self) -> float:
        return self.candidate.value * self.task.data.rows / self.trained_rows

    @property
    def errors_cost(self) -> float:
        return 4 * costs.filtering(self.system)

    def _merged_errors(self) -> leave_one_out.Errors:
        return leave_one_out.in_time(self.model, self.system)

    @property
    def trained_rows(self) -> int:
        return self._inference.data.rows

    @property
    def worth(self) -> float:
        return self.candidate.value - occam_penalty(self.candidate, self.trained_rows)

    def value_under(self, kernel: Kernel) -> float:
        """The training rows' evidence with this kernel in place of its own, up to a constant."""
        model = FiniteGP(replace(self.candidate.gp, kernel=kernel), self.training_data)
        system = System(model.gp.covariance, model.data.inputs.numpy())
        given = system.theta[None], model.noise.numpy()[None], model.targets.numpy()[:, None]
        errors, variances = state_space.innovations(system, *given)
        return -0.5 * float(np.sum(errors[..., 0] ** 2 / variances + np.log(variances)))
