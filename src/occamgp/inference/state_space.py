"""Exact inference in time linear in the rows, for kernels along one input."""

from functools import partial

import numpy as np
import torch

from occamgp.algebra import state_space
from occamgp.algebra.finite import widened
from occamgp.algebra.posterior import StateSpacePosterior
from occamgp.algebra.systems import System, terms_in_time
from occamgp.errors import InputError
from occamgp.evidence import Evidence
from occamgp.inference import costs
from occamgp.inference.base import Inference, Inferred
from occamgp.inference.candidate import Candidate
from occamgp.model.dataset import Dataset
from occamgp.model.gp import GP
from occamgp.runtime.run import Run

NEEDS_STATES = (
    "Method 'state_space' needs a sum of walk, slope, season and Matern kernels of one input, with "
    "only linear and intercepts beside them; name such a kernel, or use method 'auto'."
)


class StateSpace(Inference):
    """A `system` that is given serves every GP that differs from its own only in `theta`."""

    name = "state_space"

    def __init__(self, data: Dataset, run: Run, system: System | None = None) -> None:
        super().__init__(data, run)
        self._system = system

    @classmethod
    def check(cls, gp: GP, data: Dataset, run: Run) -> None:
        if data.inputs.device.type != "cpu":
            raise InputError("Method 'state_space' runs on the CPU; use device 'cpu'.")
        if not terms_in_time(gp.covariance, data.inputs.shape[1]):
            raise InputError(NEEDS_STATES)

    def system(self, gp: GP) -> System:
        self._system = self._system or System(gp.covariance, self.data.inputs.numpy())
        return self._system

    def on_training_rows(self, gp: GP) -> "StateSpace":
        """The latest rows show what is brief, and a random sample what is slow."""
        if len(self.data) <= 1.5 * (most := self.policy.series_rows):
            return self
        latest = np.argpartition(self.system(gp).times, -most // 2)[-most // 2 :]
        rows = torch.from_numpy(np.union1d(latest, np.arange(most // 2)))
        return StateSpace(self.data.take(rows), self.run)

    def optimise(self, candidate: Candidate, most: int = 100) -> None:
        some = self.on_training_rows(candidate.gp)
        system, data = some.system(candidate.gp), some.data
        optimum = candidate.optimise(
            data,
            partial(state_space.objective, system=system),
            self.budget,
            stage="optimising the evidence in time",
            cost=6 * costs.filtering(system),
            gain=max(0.05, 1e-4 * len(data)),
            most=most,
            curvatures=most
            if len(data) * system.size**2 < self.policy.series_information
            else int(candidate.curvature is None),
            radius=2.0,
        )
        self.cut_short = optimum is None or not optimum.converged

    def infer(self, gp: GP) -> Inferred:
        model, data, system = self.model(gp), self.data, self.system(gp)
        self.budget.spend(3 * costs.filtering(system))
        found = state_space.smoother_of(model, system).run(spread=False)
        value = model.evidence(found.quadratic, found.logdet)
        posterior = StateSpacePosterior(
            centre=data.centre,
            inputs=data.inputs,
            weights=torch.from_numpy(found.solved[:, 0]),
            noise=model.noise,
            targets=data.targets,
        )
        evidence = Evidence(lower=value, upper=value, estimate=value, stderr=0.0, method=self.name)
        rounding = found.largest * float((1 / model.noise + 2 * posterior.weights.square()).sum())
        return Inferred(gp=gp, evidence=widened(evidence, rounding, data.rows), posterior=posterior)

    def is_enough(self, inferred: Inferred) -> bool:
        return True
