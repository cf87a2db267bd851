"""What every method does: train, conclude and grow."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from occamgp.auto.budget import Budget
from occamgp.auto.candidate import Candidate
from occamgp.evidence import Evidence
from occamgp.gp.data import Data
from occamgp.gp.model import Model
from occamgp.gp.posterior import Posterior
from occamgp.optimise import Evaluation, Optimum


@dataclass(frozen=True)
class Settings:
    """`tolerance` is in nats per row, and `room` is as in `Data`."""

    tolerance: float
    seed: int
    budget: Budget
    room: float = math.inf

    def allowed(self, data: Data) -> float:
        """The nats by which the lower bound may sit below the estimate."""
        return self.tolerance * data.rows

    def gain(self, data: Data) -> float:
        """The nats that a step on a bound must promise to be worth taking."""
        return max(0.02, min(self.tolerance, 0.5) * len(data) / 100)


@dataclass(frozen=True)
class Conclusion:
    """Attributes:
    jitter: Relative to the diagonal of the inducing points' covariance.
    left: Where nothing estimates the evidence, the nats that more inducing points seem to offer.
    """

    evidence: Evidence
    posterior: Posterior
    inducing: int = 0
    neighbours: int = 0
    cg_steps: int = 0
    jitter: float = 0.0
    left: float | None = None

    @property
    def gap(self) -> float:
        """How far the lower bound may be below the evidence, going by the estimate if any."""
        if self.left is not None:
            return self.left
        evidence = self.evidence
        top = evidence.estimate + evidence.stderr
        top = evidence.upper if math.isnan(top) else min(top, evidence.upper)
        return top - evidence.lower


class Method(ABC):
    """`cut_short` says that training ended before it converged."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.budget = settings, settings.budget
        self.cut_short = False

    def _climb(
        self,
        candidate: Candidate,
        data: Data,
        objective: Callable[[Model], Evaluation],
        **options: Any,
    ) -> Optimum | None:
        optimum = candidate.climb(data, objective, self.budget, **options)
        self.cut_short = optimum is None or not optimum.converged
        return optimum

    @abstractmethod
    def train(self, candidate: Candidate, data: Data) -> None:
        """Move the candidate to the optimum of this method's bound, at its present size."""

    @abstractmethod
    def conclude(self, model: Model) -> Conclusion:
        """The evidence and posterior. With no budget left, still valid but looser."""

    def growth_cost(self, model: Model) -> float:
        """The work of concluding at the next size; infinite if there is none."""
        return math.inf

    def grow(self, excess: float) -> None:
        """Move to the next size, for a bound that is `excess` times too far from the estimate."""
        raise NotImplementedError
