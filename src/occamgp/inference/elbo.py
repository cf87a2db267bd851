"""A variational bound, as one object that is optimised on a batch and evaluated on all rows."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from occamgp.algebra.nystrom import select_points
from occamgp.algebra.observed import Observed, Sites, observed_by
from occamgp.algebra.posterior import Posterior
from occamgp.evidence import Evidence
from occamgp.inference import costs
from occamgp.inference.batches import FEWEST_ROWS, Batch, with_extremes_early
from occamgp.inference.candidate import Candidate
from occamgp.kernels import Kernel
from occamgp.model.dataset import Dataset
from occamgp.numerics.optimise import Optimum
from occamgp.runtime.run import Run
from occamgp.tiles import tiles_for


@dataclass(frozen=True, eq=False)
class ElboState:
    """A bound on all the rows, and the posterior that gives it.

    Attributes:
        value: The bound as training sees it.
        slack: The nats lost to the variance that the inducing points leave; infinite if unknown.
        converged: Whether q(u) did.
    """

    value: float
    evidence: Evidence
    posterior: Posterior
    jitter: float
    slack: float
    converged: bool = True


class Elbo(ABC):
    """Of so many `functions`, on these data.

    Attributes:
        allowed: The nats that are not worth having.
        optimises_q: Whether optimising also finds the posterior, as fixed values then need it.
    """

    optimises_q = False

    def __init__(self, data: Dataset, run: Run, functions: int) -> None:
        self.data, self.functions = with_extremes_early(data), functions
        self.budget, self.policy, self._seed = run.budget, run.policy, run.seed
        self.allowed, self.gain = run.allowed(data.rows), run.gain(len(data))
        self.gain *= min(1.0, max(0.2, len(data) / FEWEST_ROWS))  # on few rows, steps come cheap
        if data.classes:  # where one class is rare, there is little to gain in all
            shares = torch.bincount(data.targets.long()) / len(data)
            share = min(1.0, -2 * float(shares @ shares.log()))
            self.allowed, self.gain = share * self.allowed, max(0.004, share * self.gain)

    @property
    def copies(self) -> int:
        """How many times as many M x M matrices it holds as Titsias's bound does."""
        return 1

    def select(self, candidate: Candidate, count: int, rows: int) -> Tensor:
        """Up to `count` inducing points among the first `rows`."""
        self.budget.spend(self._unit(candidate, count, rows))
        return select_points(observed_by(candidate.gp, self.data.sample(rows)), count)

    def _unit(self, candidate: Candidate, count: int, rows: int) -> float:
        return costs.whitening(
            tiles_for(candidate.gp.covariance, self.data.centre), self.data, rows, count
        )

    @abstractmethod
    def costs(self, candidate: Candidate, count: int, rows: int) -> tuple[float, float]:
        """The usual work of optimising on these `rows`, and of `evaluate`."""

    @abstractmethod
    def optimise(self, candidate: Candidate, batch: Batch, **options: Any) -> Optimum | None:
        """As `Candidate.maximise`."""

    def value(self, candidate: Candidate, batch: Batch) -> float:
        """Where `optimise` would start; minus infinity if it could not."""
        found = self.optimise(
            replace(candidate), batch, stage="trying starts", gain=self.gain, most=1
        )
        return -math.inf if found is None else found.value

    @abstractmethod
    def evaluate(self, candidate: Candidate, inducing: Tensor) -> ElboState: ...


@dataclass(frozen=True, eq=False)
class Remembered:
    """A posterior from which the next can start, on any rows."""

    kernel: Kernel
    offsets: Tensor
    posterior: Posterior

    @classmethod
    def of(cls, observed: Observed, posterior: Posterior) -> "Remembered":
        return cls(observed.tiles.kernel, observed.offsets, posterior)

    def marginals(self, data: Dataset) -> tuple[Tensor, Tensor]:
        tiles = tiles_for(self.kernel, self.posterior.centre)
        mean, variance = self.posterior.marginals(tiles, tiles.points(data.inputs))
        return mean + self.offsets, variance

    def sites(self, observed: Observed) -> Sites:
        return observed.sites_at(*self.marginals(observed.data))
